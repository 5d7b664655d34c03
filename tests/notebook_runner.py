"""Run a notebook in this process, and keep its outputs and its variables."""

import signal
from contextlib import chdir
from pathlib import Path

import nbformat
from execnb.shell import CaptureShell

NBS = Path(__file__).parents[1] / "nbs"
CHAPTERS = sorted(NBS.glob("[1-9]_*/*.ipynb"))
TUTORIALS = {name: NBS / f"{name}.ipynb" for name in ("lap_in_one_page", "tour", "own_method", "own_part")}


def load(path):
    return nbformat.read(path, 4)


def execute(notebook, folder):
    """Run every cell in `folder`, as Run All does. Returns the variables."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    with chdir(folder):
        shell = CaptureShell()
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = shell.run(cell.source)
                if shell.exc:
                    raise AssertionError(f"This cell failed:\n{cell.source}") from shell.exc
    signal.signal(signal.SIGINT, on_interrupt)
    return shell.user_ns
