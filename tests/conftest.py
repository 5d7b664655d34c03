"""A tiny dataset and tiny models, with which a whole run takes a few seconds, and a built wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from tiny import tiny_options, write_dataset, write_text_models

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAP_NB_CACHE", str(tmp_path / "default-cache"))


@pytest.fixture
def notebook_cache(private_cache, tmp_path_factory, monkeypatch):
    """Several notebooks run the demo, and all workers share one cache for it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if base.name.startswith("popen-") else base
    monkeypatch.setenv("LAP_NB_CACHE", str(shared / "notebook-cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for `lap_nb.run`, with a cache that all tests share. Do not change the files."""
    folder = tmp_path_factory.mktemp("tiny")
    write_dataset(folder / "data")
    write_text_models(folder)
    return tiny_options(folder)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The content of a wheel that was built from a source archive."""
    folder = tmp_path_factory.mktemp("install")
    for name in ("lap_nb", "nbs", "docs"):
        shutil.copytree(
            ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", folder]
    done = subprocess.run([*build, folder / "source"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def pytest_collection_modifyitems(items):
    # A fork can deadlock once other tests have started native thread pools, such as UMAP's and FFmpeg's.
    items.sort(key=lambda item: not item.get_closest_marker("forks"))
