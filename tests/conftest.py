"""A tiny dataset and tiny models, with which a whole run takes a few seconds."""

import pytest
from tiny import tiny_options, write_dataset, write_text_models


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


def pytest_collection_modifyitems(items):
    # A fork can deadlock once other tests have started native thread pools, such as UMAP's and FFmpeg's.
    items.sort(key=lambda item: not item.get_closest_marker("forks"))
