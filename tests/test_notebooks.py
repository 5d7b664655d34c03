"""Every notebook runs, and `lap_nb/` is exactly what the notebooks export."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from notebook_runner import CHAPTERS, TUTORIALS

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
# The chapters and the tutorials are run, and checked further, by their own tests.
OTHERS = [path for path in NOTEBOOKS if path not in CHAPTERS and path not in TUTORIALS.values()]


def modules(root):
    paths = (path for path in (root / "lap_nb").rglob("*.py") if path.name != "_modidx.py")
    sources = {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    return {name: source for name, source in sources.items() if source.strip()}


def test_the_package_is_in_step_with_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    exported, committed = modules(tmp_path), modules(ROOT)
    stale = sorted(name for name in exported | committed if exported.get(name) != committed.get(name))
    assert len(exported) > 100
    assert not stale, "Run `make export`, and delete any module whose notebook is gone"


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.relative_to(ROOT / "nbs").as_posix())
def test_notebook(path, tmp_path_factory, notebook_cache):
    from nbdev.test import test_nb as run_notebook

    if path.parent == ROOT / "nbs":  # These keep their runs beside themselves.
        path = Path(shutil.copy(path, tmp_path_factory.mktemp(path.stem)))
    on_interrupt = signal.getsignal(signal.SIGINT)
    passed, _ = run_notebook(path, force_flags=["slow"], do_print=True)
    signal.signal(signal.SIGINT, on_interrupt)  # nbdev leaves a handler that would end this process.
    assert passed


def test_the_run_notebook_keeps_its_parameters_tag():
    cells = json.loads((ROOT / "nbs/run.ipynb").read_text(encoding="utf-8"))["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", []) for cell in cells) == 1


def test_every_notebook_names_its_kernel_as_jupyterlab_would():
    """Otherwise opening it marks it as changed. `make lab` and a copy fill in the version."""
    from ipykernel.ipkernel import IPythonKernel
    from ipykernel.kernelspec import get_kernel_dict

    kernel = {"name": "python3"} | {key: get_kernel_dict()[key] for key in ("display_name", "language")}
    for path in NOTEBOOKS:
        stored = json.loads(path.read_text(encoding="utf-8"))["metadata"]
        language = IPythonKernel.language_info | {"version": stored["language_info"]["version"]}
        assert stored == {"kernelspec": kernel, "language_info": language}, path
