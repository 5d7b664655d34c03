"""Both widgets in a real JupyterLab, in headless Chromium.

`pytest -s` prints the slider's latency. Set LAP_NB_SCREENSHOTS to a folder to keep pictures of the page.
"""

import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import lap_nb

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
AWKWARD = " <b>for</b> $5 or $6"
PATIENCE = 120  # Seconds. Only a failure waits this long.


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1250, "height": 1900})
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        yield page
        browser.close()


@pytest.fixture
def lab(page, tmp_path):
    """The address of `test.ipynb` in a private JupyterLab on loopback, which serves `tmp_path`."""
    home, token = tmp_path / ".jupyter", secrets.token_hex(16)
    home.mkdir()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (found := [path for path in home.rglob("jpserver-*.json") if path.stat().st_size]):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{json.loads(found[0].read_text())['port']}/lab/tree/test.ipynb?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def screenshot(page, name):
    if folder := os.environ.get("LAP_NB_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def run_notebook(page, address):
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    page.evaluate("jupyterapp.shell.collapseLeft(); jupyterapp.commands.execute('notebook:run-all-cells')")
    page.locator(".lap-plans-panel table, .jp-OutputArea-output:has-text('Traceback')").first.wait_for()
    assert not page.locator(".jp-OutputArea-output:has-text('Traceback')").all_inner_texts()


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


def use_explorer(page):
    plans, denoising = page.locator(".lap-plans-panel"), page.locator(".lap-denoising-panel")
    expect(plans).to_contain_text("as saved")
    expect(page.locator(".lap-start-captions-panel")).to_contain_text("NLL")
    screenshot(page, "lap")

    latencies = []
    for window in range(1, 6):  # A new window each time, so that the planner is really called.
        page.locator(".lap-next").click()
        expect(page.locator(".lap-window option:checked")).to_contain_text(f" {window}. ")
        latencies.append(slider_latency(page, "End", "with your changes"))
        expect(page.locator(".lap-goal-end-panel")).to_contain_text("✗ unknown")
        page.locator(".lap-reset").click()
        expect(plans).to_contain_text("as saved")
    print(f"\nSlider to new plan: median {statistics.median(latencies):.3f} s, most {max(latencies):.3f} s")

    page.locator(".lap-goal select").select_option(label="warm toast" + AWKWARD)
    expect(plans.locator("tr").nth(2).locator("td").last).to_contain_text("warm toast" + AWKWARD)
    page.locator(".lap-sampler select").select_option(label="DDIM")
    expect(denoising).to_contain_text("pass 10 of 10")
    page.locator(".lap-step .noUi-handle").press("Home")
    expect(denoising).to_contain_text("pass 1 of 10")
    assert page.locator(".lap-panel b, .lap-panel mjx-container, .lap-panel .lap-error").count() == 0
    screenshot(page, "override")

    page.locator(".lap-run select").select_option(index=1)
    expect(page.locator(".lap-flag")).to_have_text(["uses test labels", "synthetic data"])
    expect(page.locator(".lap-panel img")).to_have_count(6)
    page.wait_for_function("[...document.querySelectorAll('.lap-panel img')].every(i => i.naturalWidth)")
    page.locator(".lap-failures input").check()
    expect(page.locator(".lap-window select")).not_to_contain_text("✓")
    expect(plans).to_contain_text("✗")
    screenshot(page, "demo")

    page.locator(".lap-run select").select_option(index=2)
    expect(page.locator(".lap-error-panel")).to_contain_text("predictions.jsonl: cannot be read")
    expect(plans).to_have_text("")


def use_review(page, saved):
    review = page.locator(".jp-Cell").nth(1)
    review.get_by_placeholder("object", exact=True).last.fill("$5 <b>tea</b> $6")
    expect(review).to_contain_text("1 unsaved")
    expect(review.locator("svg").filter(has_text="<b>tea</b>")).to_have_count(1)
    screenshot(page, "review")
    review.get_by_role("button", name="Approve").click()
    expect(review).to_contain_text("1 of 15 approved; 0 unsaved")
    graph = json.loads(saved.read_text())["graphs"][0]
    assert graph["reviewed"] and graph["after"][-1][-1] == "$5 <b>tea</b> $6"


def test_the_explorer_and_the_graph_review_in_jupyterlab(page, lab, tiny, tmp_path):
    lap_nb.run(**tiny, out=tmp_path / "runs/a")
    actions = json.loads((tmp_path / "runs/a/actions.json").read_text())
    for action in actions["actions"]:
        action["name"] += AWKWARD
    (tmp_path / "runs/a/actions.json").write_text(json.dumps(actions))
    lap_nb.run(dataset="demo", method="lookup", demo_videos=3, out=tmp_path / "runs/b")
    shutil.copytree(tmp_path / "runs/b", tmp_path / "runs/c", ignore=shutil.ignore_patterns("*.jsonl"))
    cells = [
        "import lap_nb\nlap_nb.explore()",
        "lap_nb.review_graphs('demo', out='graphs.json', demo_videos=3)",
        f"from lap_nb.problem.dataset import *\nDataset('d', (), (Video('v', {AWKWARD!r}, 'train', ()),))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "test.ipynb")

    run_notebook(page, lab)
    use_explorer(page)
    use_review(page, tmp_path / "graphs.json")
    expect(page.locator(".jp-Cell").nth(2).locator("td").first).to_have_text(AWKWARD.strip())
