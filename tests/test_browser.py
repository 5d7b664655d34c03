"""A new user's session in a real JupyterLab, in headless Chromium: one server, one page and one kernel.

`pytest -s` prints the slider's latency. Set LAP_NB_SCREENSHOTS to a folder to keep pictures of the page.
"""

import json
import shutil
import statistics

from browsing import NOTEBOOK, Lab, browser_page, server
from playwright.sync_api import expect

from lap_nb.problem.descriptions import GRAPHS

AWKWARD = " <b>for</b> $5 or $6"
CELLS = [
    f"from lap_nb.problem.dataset import *\nDataset('d', (), (Video('v', {AWKWARD!r}, 'train', ()),))",
    "lap_nb.run(dataset='demo', demo_videos=3, method='procedure', recogniser='truth', out=folder / 'd')\n"
    "lap_nb.explore()",
    "lap_nb.review_graphs('demo', out='graphs.json', demo_videos=3)",
]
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


def first_graph(lab):
    return GRAPHS.read(lab.checkout / "nbs/graphs.json")[0]


def use_review(lab):
    lab.do("notebook:clear-all-cell-outputs")
    lab.run_cell(2)
    review, answer = lab.shown, lab.shown.get_by_label("Answer")

    def button(name):
        return review.get_by_role("button", name=name, exact=True)

    review.get_by_placeholder("object", exact=True).last.fill("$5 <b>tea</b> $6")
    expect(review.locator("svg").filter(has_text="<b>tea</b>")).to_have_count(1)
    with lab.busy_kernel():
        answer.select_text()
        answer.press_sequentially("All of it.")
        button("Save").click()
    expect(review).to_contain_text("Saved to graphs.json")
    assert (first_graph(lab)["answer"], first_graph(lab)["after"][-1][-1]) == (
        "All of it.",
        "$5 <b>tea</b> $6",
    )

    answer.fill("A")
    expect(button("Discard edits")).to_be_enabled()
    with lab.busy_kernel():
        answer.press_sequentially(" slip.")
        button("Discard edits").click()
    expect(review).to_contain_text("0 unsaved")
    lab.wait_until_accepted()
    expect(answer).to_have_value("All of it.")

    with GRAPHS.editing(lab.checkout / "nbs/graphs.json") as entries:
        entries[0]["answer"] = "From another tab."
    answer.fill("Mine.")
    button("Save").dblclick(delay=60)
    expect(button("Save")).to_be_disabled()
    expect(review).to_contain_text("they wrote 'From another tab.' where you have 'Mine.'")
    lab.screenshot("warning")
    assert first_graph(lab)["answer"] == "From another tab."

    button("I have checked").click()
    button("Approve").dblclick(delay=60)
    expect(review).to_contain_text("This action is unreviewed. 1 of 15 approved; 0 unsaved")
    review.get_by_label("Action", exact=True).select_option(index=0)
    expect(answer).to_have_value("Mine.")
    button("Withdraw approval").click()
    expect(review).to_contain_text("0 of 15 approved")
    assert not any(entry["reviewed"] for entry in GRAPHS.read(lab.checkout / "nbs/graphs.json"))

    answer.fill("Half a thou")
    expect(review).to_contain_text("1 unsaved")
    lab.do("notebook:clear-all-cell-outputs")
    expect(answer).to_have_count(0)
    lab.run_cell(2)  # A new tool, which has only the disk to go by.
    expect(answer).to_have_value("Half a thou")
    button("Discard edits").click()
    expect(answer).to_have_value("Mine.")
    lab.screenshot("review")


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
        use_review(lab)
    assert (tmp_path / "nbs/runs/tour-fast/d/metrics.json").is_file(), "The run has to outlast its kernel"
