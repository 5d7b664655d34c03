"""A built wheel holds everything, answers at once, and runs away from the checkout with no network."""

import json
import os
import shutil
import subprocess
import sys

from children import BRIEF
from tiny import as_arguments

PROLOGUE = """
import os, sys

def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("There is no network")

sys.addaudithook(refuse_the_network)
from lap_nb.cli import main as cli
assert cli.__file__.startswith(os.environ["PYTHONPATH"])
"""


def python(installed, code, *arguments, **environment):
    command = [sys.executable, "-c", PROLOGUE + code, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(installed)} | environment
    done = subprocess.run(command, cwd=installed.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder, pattern="*"):
    return {
        path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file() and path.suffix != ".pyc"
    }


def carried(source):
    return files(source / "nbs", "*.ipynb") | {"docs" / path for path in files(source / "docs")}


def test_the_wheel_holds_every_module_asset_and_notebook(installed):
    source = installed.parent / "source"
    notebooks = {"notebooks" / path for path in carried(source)}
    assert files(installed / "lap_nb") == files(source / "lap_nb") | notebooks
    (metadata,) = installed.glob("*.dist-info")
    assert "lap-nb = lap_nb.cli.main:main" in (metadata / "entry_points.txt").read_text()
    assert files(metadata, "LICENSE") and {path.name for path in installed.iterdir()} == {
        "lap_nb",
        metadata.name,
    }


def test_help_imports_nothing_slow(installed):
    code = """
import contextlib, json
with contextlib.suppress(SystemExit):
    cli.main(["--help"])
print(json.dumps([name for name in sys.modules if "." not in name and not name.startswith("_")]))
"""
    *usage, loaded = python(installed, code).splitlines()
    assert usage[0].startswith("usage: lap-nb")
    assert set(json.loads(loaded)) - set(sys.stdlib_module_names) <= {
        "lap_nb",
        "tqdm",
        "sitecustomize",
        "google",
    }


def test_the_notebooks_are_copied_out(installed, tmp_path):
    python(installed, "sys.exit(cli.main())", "notebooks", tmp_path / "mine")
    assert files(tmp_path / "mine") == carried(installed.parent / "source")


def test_a_run_needs_no_network_once_its_models_are_cached(installed, tiny, tmp_path):
    options = tiny | BRIEF | {"cache": tmp_path / "cache"}
    for setting in ("decoder", "text_encoder"):
        repository = tmp_path / "hub" / f"models--tiny--{setting}"
        shutil.copytree(tiny[setting], repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
        options[setting] = f"tiny/{setting}"
    arguments = ["run", "--out", tmp_path / "run", *as_arguments(options)]
    said = python(
        installed, "sys.exit(cli.main())", *arguments, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="0"
    )
    assert "lap on custom, T=3, 8 test windows" in said
