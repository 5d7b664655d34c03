"""A private JupyterLab on loopback, and headless Chromium to drive it."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE = 240  # Seconds. Only a failure waits this long.
NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL = f"{NOTEBOOK}?.sessionContext?.session?.kernel"


@contextmanager
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        context = browser.new_context(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
        context.set_default_timeout(1000 * PATIENCE)
        context.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
        expect.set_options(timeout=1000 * PATIENCE)
        yield context.new_page()
        browser.close()


@contextmanager
def server(checkout, installed=None):
    """The tour's address, in the folder `checkout`/nbs.

    That is a copy of the repository's pages, served as `make lab` does. Or else it is what the package
    `installed` from a wheel copies out, served by a plain `jupyter lab`.
    """
    environment = dict(os.environ)
    if installed:
        environment["PYTHONPATH"] = str(installed)
        copy = [sys.executable, "-m", "lap_nb", "notebooks", "nbs"]
        subprocess.run(copy, cwd=checkout, env=environment, check=True)
        options = ["--ServerApp.root_dir=.", "nbs/tour.ipynb"]
    else:
        for name in ("docs", ".jupyter", "nbs"):
            shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("runs", ".ipynb*"))
        for path in (checkout / "nbs").glob("[1-9]*/*.ipynb"):  # As if they came from another Python.
            path.write_bytes(re.sub(rb'"version": "3\.[\d.]+"', b'"version": "3.0.0"', path.read_bytes()))
        options = shlex.split(re.search(r"jupyter lab (.*)", (ROOT / "Makefile").read_text())[1])
    home, token = checkout / ".home", secrets.token_hex(16)
    home.mkdir()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment |= {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
        *options,
    ]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (found := [path for path in home.rglob("jpserver-*.json") if path.stat().st_size]):
            assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        about = json.loads(found[0].read_text())
        tour = (checkout / "nbs/tour.ipynb").relative_to(checkout / about["root_dir"]).as_posix()
        yield f"http://127.0.0.1:{about['port']}/lab/tree/{tour}?token={token}"
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


class Lab:
    """What a person does in JupyterLab. All notebooks share the tour's kernel, since imports are dear."""

    def __init__(self, page, address, checkout):
        self.page, self.checkout = page, checkout
        self.go_to(address)
        self.kernel = page.evaluate(f"{KERNEL}.id")

    def go_to(self, address):
        self.page.goto(address)
        self.wait_for_kernel()
        self.page.add_style_tag(content="* {animation: none !important; transition: none !important}")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def restart_kernel(self):
        """A new process, which knows nothing of the cells that were run."""
        self.page.evaluate(f"async () => {{ await {NOTEBOOK}.sessionContext.restartKernel() }}")
        self.wait_for_kernel()

    def cell_with(self, text):
        """The position of the first code cell that holds `text`."""
        cells = f"{NOTEBOOK}.model.sharedModel.cells"
        found = f"text => {cells}.findIndex(c => c.cell_type === 'code' && c.getSource().includes(text))"
        return self.page.evaluate(found, text)

    def edit_cell(self, old, new):
        cell = f"{NOTEBOOK}.model.sharedModel.cells[{self.cell_with(old)}]"
        self.page.evaluate(f"texts => {cell}.setSource({cell}.getSource().replace(...texts))", [old, new])

    def scroll_to(self, index):
        self.page.evaluate(f"{NOTEBOOK}.content.scrollToItem({index}, 'start')")

    @property
    def shown(self):
        """The document in front."""
        return self.page.locator(f"#{self.page.evaluate(f'{NOTEBOOK}.id')}")

    def wait_for_kernel(self):
        self.page.wait_for_function(f"window.jupyterapp && {KERNEL}?.status === 'idle'", polling=200)

    def start(self, command):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", command)

    def do(self, command, **arguments):
        self.page.evaluate(
            "async given => { await jupyterapp.commands.execute(...given) }", [command, arguments]
        )

    def open(self, path, *sources):
        """Open a notebook. With `sources`, it is first written with those cells."""
        if sources:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in sources])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, self.checkout / path)
        self.do("docmanager:open", path=path, kernel={"id": self.kernel})
        self.wait_for_kernel()

    def set_parameters(self, **values):
        """Replace the values in the notebook's `parameters` cell."""
        self.page.evaluate(
            f"""lines => {{
                const cells = {NOTEBOOK}.model.sharedModel.cells;
                const cell = cells.find(c => c.metadata.tags?.includes('parameters'));
                cell.original ??= cell.getSource();
                cell.setSource([cell.original, ...lines].join('\\n'));
            }}""",
            [f"{name} = {value!r}" for name, value in values.items()],
        )

    def run_cell(self, index):
        self.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = {index}")
        self.do("notebook:run-cell")

    def wait_until_accepted(self):
        """After an error, a kernel aborts for a moment whatever it is sent."""
        probe = f"{KERNEL}.requestExecute({{code: 'pass', store_history: false}}).done"
        while self.page.evaluate(f"async () => (await {probe}).content.status") != "ok":
            time.sleep(0.2)

    @contextmanager
    def busy_kernel(self):
        """The kernel works on something else until the block ends."""
        gate = self.checkout / secrets.token_hex(4)
        code = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.1)"
        self.page.evaluate(f"code => {{ {KERNEL}.requestExecute({{code, store_history: false}}) }}", code)
        yield
        gate.touch()

    def saved_outputs(self, path):
        self.do("docmanager:save")
        return [
            out for cell in nbformat.read(self.checkout / path, 4).cells for out in cell.get("outputs", ())
        ]

    def screenshot(self, name):
        if folder := os.environ.get("LAP_NB_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))
