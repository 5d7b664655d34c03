"""A new user's session in a real JupyterLab and headless Chromium, in a checkout, and in a wheel's copy.

`pytest -s` prints the slider's latency. Set LAP_NB_SCREENSHOTS to a folder to keep pictures of the page.
"""

import json
import shutil
import statistics
import time

import numpy as np
import pytest
from browsing import KERNEL, NOTEBOOK, PATIENCE, Lab, browser_page, server
from playwright.sync_api import expect

import lap_nb
from lap_nb.problem.descriptions import GRAPHS

AWKWARD = " <b>for</b> $5 or $6"
CELLS = [
    f"from lap_nb.problem.dataset import *\nDataset('d', (), (Video('v', {AWKWARD!r}, 'train', ()),))",
    "lap_nb.run(dataset='demo', demo_videos=3, method='procedure', recogniser='truth', out=folder / 'd')\n"
    "lap_nb.explore()",
]
REVIEW = "import lap_nb\nlap_nb.review_graphs('demo', out='graphs.json', demo_videos=3)"
WAITING_METHOD = """
import pathlib, time, torch, lap_nb
from lap_nb.core.messages import progress

class Waiting(lap_nb.Method):
    class Options(lap_nb.Options):
        until: str = ""

    def fit(self, data):
        for _ in progress(range(5000), "Waiting"):
            if pathlib.Path(self.options.until).exists():
                break
            time.sleep(0.2)

    def plan(self, starts, goals):
        return torch.zeros(len(starts), 3, dtype=torch.long)
"""


def begin_the_tour(lab):
    """Its first cells choose the `folder` for its runs. Their variables must not become run.ipynb's."""
    lab.run_cell(1)
    lab.run_cell(2)


def follow_the_tours_links(lab):
    lab.page.evaluate(f"{NOTEBOOK}.content.scrollToItem({NOTEBOOK}.content.widgets.length - 1)")
    lab.shown.locator("a[href*='docs/data.md']").last.click()
    expect(lab.page.locator(".jp-MarkdownViewer h1")).to_be_visible()
    lab.screenshot("docs")
    lab.do("application:close")


def interrupt_a_run_and_run_all_again(lab, tiny):
    (lab.checkout / "nbs/mine.py").write_text(WAITING_METHOD)
    lab.open("nbs/run.ipynb")
    data = {name: tiny[name] for name in ("dataset", "data", "cache")}
    lab.set_parameters(**data, method="mine.py:Waiting", until="go", out="runs/own")
    lab.start("notebook:run-all-cells")
    expect(lab.shown.locator(".jp-OutputArea-output", has_text="Waiting: ")).to_contain_text("/5000")
    lab.screenshot("progress")
    lab.do("notebook:interrupt-kernel")
    expect(lab.shown).to_contain_text("KeyboardInterrupt")
    lab.wait_until_accepted()
    (lab.checkout / "nbs/go").touch()
    lab.do("notebook:run-all-cells")
    assert (lab.checkout / "nbs/runs/own/metrics.json").is_file()


def train_and_save_a_clean_notebook(lab, tiny):
    lab.set_parameters(**tiny | {"cache": "cache"}, out="runs/a")  # The line with `until` is gone.
    lab.do("notebook:run-all-cells")
    lab.screenshot("trained")
    outputs = lab.saved_outputs("nbs/run.ipynb")
    assert [out for out in outputs if out.get("name") == "stderr" or out.output_type == "error"] == []
    saved = json.dumps(outputs)
    assert "Training the planner on" in saved and "widget" not in saved and "it/s" not in saved


def copy_with_faults(lab):
    """Beside run `a`: `b` got every window right, and has hundreds of awkward names; `c` is damaged."""
    runs = lab.checkout / "nbs/runs"
    for name in ("b", "c"):
        shutil.copytree(runs / "a", runs / name)
    (runs / "c/predictions.jsonl").unlink()
    records = [json.loads(line) for line in (runs / "a/predictions.jsonl").read_text().splitlines()]
    for name, plan in (("a", lambda truth: truth[::-1]), ("b", lambda truth: truth)):
        changed = [*records[:-2], *(r | {"plan": plan(r["truth"])} for r in records[-2:])]
        (runs / name / "predictions.jsonl").write_text("\n".join(map(json.dumps, changed)))
    actions = json.loads((runs / "b/actions.json").read_text())
    for action in actions["actions"]:
        action["name"] += AWKWARD
    actions["actions"] += [{"name": f"fold sheet {n}", "task": "", "description": "fold"} for n in range(400)]
    (runs / "b/actions.json").write_text(json.dumps(actions))


def slider_latency(page, key, shown):
    """Seconds, by the page's clock, from pressing `key` on the slider until the plans say `shown`."""
    page.evaluate(
        """shown => { window.latency = new Promise(resolve => {
            const panel = document.querySelector('.lap-plans-panel');
            document.addEventListener('keydown', event => new MutationObserver(() => {
                if (panel.textContent.includes(shown)) resolve(performance.now() - event.timeStamp);
            }).observe(panel, {childList: true, subtree: true}), {once: true, capture: true});
        }) }""",
        shown,
    )
    page.locator(".lap-threshold .noUi-handle").press(key)
    expect(page.locator(".lap-plans-panel")).to_contain_text(shown)
    return page.evaluate("window.latency") / 1000


def change_the_threshold(lab):
    page, latencies = lab.page, []
    for window in range(1, 4):  # A new window each time, so that the planner is really called.
        page.locator(".lap-next").click()
        expect(page.locator(".lap-window option:checked")).to_contain_text(f" {window}. ")
        latencies.append(slider_latency(page, "End", "with your changes"))
        expect(page.locator(".lap-goal-end-panel")).to_contain_text("✗ unknown")
        page.locator(".lap-reset").click()
        expect(page.locator(".lap-plans-panel")).to_contain_text("as saved")
    print(f"\nSlider to new plan: median {statistics.median(latencies):.3f} s, most {max(latencies):.3f} s")


def switch_runs_on_a_failure(lab):
    page, window = lab.page, lab.page.locator(".lap-window option:checked")
    page.locator(".lap-failures input").check()
    expect(page.locator(".lap-window select")).not_to_contain_text("✓")
    page.locator(".lap-window select").select_option(index=page.locator(".lap-window option").count() - 1)
    for run, shown in ((1, "✓ 7. "), (2, None), (0, "✗ 7. "), (1, "✓ 7. ")):
        page.locator(".lap-run select").select_option(index=run)
        if shown:
            expect(window).to_contain_text(shown)
        else:
            expect(page.locator(".lap-error-panel")).to_contain_text("predictions.jsonl: cannot be read")


def search_and_override(lab):
    page, plans = lab.page, lab.page.locator(".lap-plans-panel")
    page.locator(".lap-failures input").uncheck()
    page.locator(".lap-previous").click()
    expect(page.locator(".lap-window option:checked")).to_contain_text(" 6. ")
    expect(page.locator(".lap-goal option")).to_have_count(410)
    page.locator(".lap-goal_search input").press_sequentially("spread")
    expect(page.locator(".lap-goal option")).to_have_count(3)
    page.locator(".lap-goal option", has_text="spread jam").click()
    expect(plans).to_contain_text("The best plan has changed at step")
    expect(plans.locator("tr").nth(3).locator("td").last).to_contain_text("spread jam" + AWKWARD)
    page.locator(".lap-sampler select").select_option(label="DDIM")
    expect(page.locator(".lap-denoising-panel")).to_contain_text("pass 10 of 10")
    assert page.locator(".lap-panel b, .lap-panel mjx-container, .lap-panel .lap-error").count() == 0
    lab.screenshot("override")


def ask_other_questions(lab):
    page, plans = lab.page, lab.page.locator(".lap-plans-panel")
    page.locator(".lap-run select").select_option(index=4)
    expect(page.locator(".lap-graph-panel svg")).to_be_visible()
    page.wait_for_function("[...document.querySelectorAll('.lap-panel img')].filter(i => i.naturalWidth)[5]")
    page.locator(".lap-horizon select").select_option(label="auto")
    expect(plans).to_contain_text("4 steps")
    lab.screenshot("length")
    page.locator(".lap-window select").select_option(index=2)
    page.locator(".lap-question select").select_option(label="What comes next")
    expect(page.locator(".lap-start-end-panel")).to_contain_text("Done so far")
    lab.screenshot("next")
    page.locator(".lap-run select").select_option(index=0)
    expect(plans).to_contain_text("cannot say what comes next")
    expect(page.locator(".lap-question option:checked")).to_have_text("What comes next")


def first_graph(lab):
    return GRAPHS.read(lab.checkout / "nbs/graphs.json")[0]


def wait_for_graph(lab, **fields):
    deadline = time.monotonic() + PATIENCE
    while not ((lab.checkout / "nbs/graphs.json").exists() and fields.items() <= first_graph(lab).items()):
        assert time.monotonic() < deadline, first_graph(lab)
        time.sleep(0.1)


class Review:
    """The graph review in the notebook that `lab` has in front."""

    def __init__(self, lab):
        self.shown = lab.shown.locator(".lap-review")
        self.answer, self.status = self.shown.get_by_label("Answer"), self.shown.get_by_role("status")
        expect(self.status).to_contain_text("This action is")

    def button(self, name):
        return self.shown.get_by_role("button", name=name, exact=True)

    def retype(self, text):
        self.answer.select_text()
        self.answer.press_sequentially(text)

    def add(self, text):
        self.answer.press("End")
        self.answer.press_sequentially(text)


def review_with_a_busy_kernel(lab, address):
    review = Review(lab)
    review.shown.get_by_placeholder("object", exact=True).last.fill("$5 <b>tea</b> $6")
    expect(review.shown.locator("svg").filter(has_text="<b>tea</b>")).to_have_count(1)
    with lab.busy_kernel():
        review.retype("All of it.")
        review.button("Save").click()
        expect(review.status).to_contain_text("Waiting for the kernel")
        review.add(" A slip.")
        review.button("Discard edits").click()
        review.add(" Later.")
    expect(review.status).to_contain_text("This action is edited")
    expect(review.answer).to_have_value("All of it. Later.")
    assert (first_graph(lab)["answer"], first_graph(lab)["after"][-1][-1]) == (
        "All of it.",
        "$5 <b>tea</b> $6",
    )

    with lab.busy_kernel():
        review.button("Approve").click()
        review.button("Save").click()
    expect(review.status).to_contain_text("This action is approved")
    review.button("Withdraw approval").click()
    expect(review.status).to_contain_text("0 of 15 approved")

    lab.do("docmanager:save")
    with lab.busy_kernel():
        review.retype("Saved, and then left.")
        review.button("Save").click()
        review.add(" Half a thou")
        lab.page.goto("about:blank")
    wait_for_graph(lab, answer="Saved, and then left.")
    lab.go_to(address)
    expect(Review(lab).answer).to_have_value("Saved, and then left. Half a thou")


def review_after_a_restart(lab):
    lab.restart_kernel()
    lab.run_cell(0)
    review = Review(lab)
    expect(review.answer).to_have_value("Saved, and then left. Half a thou")
    review.button("Discard edits").click()
    expect(review.status).to_contain_text("0 unsaved")
    lab.do("docmanager:save")


def review_in_two_tabs(lab, address):
    other = Lab(lab.page.context.new_page(), address.replace("/lab/", "/lab/workspaces/other/"), lab.checkout)
    assert other.kernel == lab.page.evaluate(f"{KERNEL}.id")
    mine, theirs = Review(lab), Review(other)
    mine.answer.fill("Mine.")
    theirs.answer.fill("From another tab.")
    theirs.button("Save").click()
    expect(theirs.status).to_contain_text("1 unsaved")
    other.page.close()

    mine.button("Save").dblclick(delay=60)
    expect(mine.status).to_contain_text("they wrote 'From another tab.' where you have 'Mine.'")
    expect(mine.button("Save")).to_be_disabled()
    lab.screenshot("warning")
    assert first_graph(lab)["answer"] == "From another tab."
    mine.button("I have checked").click()
    mine.button("Approve").dblclick(delay=150)
    expect(mine.status).to_contain_text("This action is unreviewed. 1 of 15 approved; 0 unsaved")
    mine.shown.get_by_label("Action", exact=True).select_option(index=0)
    expect(mine.answer).to_have_value("Mine.")
    mine.button("Next unreviewed").click()
    expect(mine.status).to_contain_text("This action is unreviewed")
    mine.button("Approve").press("Enter")
    expect(mine.status).to_contain_text("2 of 15 approved")
    lab.page.keyboard.press("Enter")
    lab.wait_until_accepted()
    assert sum(entry["reviewed"] for entry in GRAPHS.read(lab.checkout / "nbs/graphs.json")) == 2


def read_chapters_without_running_them(lab):
    for chapter, drawing in (
        ("3_hsr/01_graphs", "draw_state(middle"),
        ("4_procedure/03_written", "written_graph(free)"),
    ):
        lab.open(f"nbs/{chapter}.ipynb")
        lab.wait_until_accepted()
        lab.scroll_to(lab.cell_with(drawing))
        picture = lab.shown.locator(".jp-CodeCell", has_text=drawing).locator(".jp-RenderedImage img")
        expect(picture).to_be_visible()
        assert picture.bounding_box()["width"] > 750
        assert not lab.page.evaluate(f"{NOTEBOOK}.context.model.dirty"), "Opening it marked it as changed"
        lab.screenshot(chapter.replace("/", "-"))
        lab.do("application:close")


def change_a_chapter(lab):
    lab.open("nbs/5_baselines/01_probe.ipynb")
    pictures = []
    for old, new in (("C = 0.05", "C = 0.05"), ("C = 0.05", "C = 0.001")):
        lab.edit_cell(old, new)
        lab.do("notebook:run-all-cells")
        outputs = lab.saved_outputs("nbs/5_baselines/01_probe.ipynb")
        assert not [out for out in outputs if out.output_type == "error"]
        pictures.append(outputs[-1]["data"]["image/png"])
    assert pictures[0] != pictures[1]
    lab.do("application:close")


def explore_after_a_restart(lab, long_steps):
    """The tour's last cell, alone in a new kernel, on a run whose steps are sentences."""
    lap_nb.run(**long_steps, method="procedure", out=lab.checkout / "nbs/runs/sentences")
    lab.restart_kernel()
    lab.run_cell(lab.cell_with("lap_nb.explore()"))
    page, graph = lab.page, lab.page.locator(".lap-graph-panel svg")
    lab.scroll_to(lab.cell_with("lap_nb.explore()"))
    page.locator(".lap-horizon select").select_option(label="8")
    page.locator(".lap-question select").select_option(label="What comes next")
    page.locator(".lap-next").click()
    expect(page.locator(".lap-start-end-panel")).to_contain_text("Done so far")
    lab.wait_until_accepted()
    expect(page.locator(".lap-plans-panel")).to_contain_text("Step 8")
    graph.scroll_into_view_if_needed()
    lab.screenshot("sentences")
    assert graph.evaluate(
        """svg => [...svg.querySelectorAll('text')].every(text => {
            const inner = text.getBoundingClientRect(), outer = svg.getBoundingClientRect();
            return inner.right <= outer.right && outer.right <= innerWidth && inner.bottom <= outer.bottom;
        })"""
    ), "The graph is cropped"
    assert page.locator(".lap-plans-panel").evaluate(
        """panel => [...panel.querySelectorAll('td')].every(cell =>
            [...cell.textContent.matchAll(/[a-z]+/g)].every(word => {
                const range = new Range();
                range.setStart(cell.firstChild, word.index);
                range.setEnd(cell.firstChild, word.index + word[0].length);
                return range.getClientRects().length === 1;
            }))"""
    ), "A word is broken over two lines"


@pytest.fixture
def long_steps(tiny, tmp_path):
    """Settings for a dataset of one recipe, whose ten steps are long sentences."""
    folder, rows = tmp_path / "recipe", ["video,action,start,end,split"]
    (folder / "features").mkdir(parents=True)
    for video, split in enumerate(["train"] * 4 + ["val", "test"]):
        noise = np.random.default_rng(video).normal(0, 0.05, (60, 10))
        np.save(folder / f"features/{video}.npy", np.eye(10).repeat(6, axis=0) + noise)
        for step in range(10):
            name = f"Microwave the uncovered ramekin for approximately {step} seconds and stir thoroughly"
            rows.append(f"{video},{name},{6 * step + 1},{6 * step + 4},{split}")
    (folder / "steps.csv").write_text("\n".join(rows))
    return {name: tiny[name] for name in ("dataset", "text_encoder", "cache")} | {"data": folder}


@pytest.fixture(params=["checkout", "wheel"])
def place(request, tmp_path, notebook_cache):
    """A page, and the address of the tour."""
    installed = request.getfixturevalue("installed") if request.param == "wheel" else None
    with browser_page() as page, server(tmp_path, installed) as address:
        yield page, address


def test_the_book_and_the_tour(place, long_steps, tmp_path):
    lab = Lab(*place, tmp_path)
    explore_after_a_restart(lab, long_steps)
    read_chapters_without_running_them(lab)
    change_a_chapter(lab)


def test_the_graph_review(place, tmp_path):
    page, address = place
    lab, address = Lab(page, address, tmp_path), address.replace("tour.ipynb", "review.ipynb")
    lab.open("nbs/review.ipynb", REVIEW)
    lab.run_cell(0)
    review_with_a_busy_kernel(lab, address)
    review_after_a_restart(lab)
    review_in_two_tabs(lab, address)


def test_a_session_in_jupyterlab(tiny, tmp_path):
    with browser_page() as page, server(tmp_path) as address:
        lab = Lab(page, address, tmp_path)
        begin_the_tour(lab)
        follow_the_tours_links(lab)
        interrupt_a_run_and_run_all_again(lab, tiny)
        train_and_save_a_clean_notebook(lab, tiny)
        copy_with_faults(lab)
        lab.open("nbs/mine.ipynb", *CELLS)
        lab.run_cell(0)
        expect(lab.shown.locator("td").first).to_have_text(AWKWARD.strip())
        lab.run_cell(1)
        change_the_threshold(lab)
        switch_runs_on_a_failure(lab)
        search_and_override(lab)
        ask_other_questions(lab)
    assert (tmp_path / "nbs/runs/tour-fast/d/metrics.json").is_file(), "The run has to outlast its kernel"
