"""Programs and notebooks that were written against release 0.1.0 find what they import and set."""

import json
from importlib import import_module
from pathlib import Path

import pytest

import lap_nb

HERE = Path(__file__).parent
NAMES = json.loads((HERE / "released_names.json").read_text(encoding="utf-8"))
# Each of these was used only within the notebook that defined it.
PRIVATE_IN_EFFECT = {"limits", "Places", "PATH_SETTINGS", "DatasetName", "Contest", "save_graphs"}


def test_every_name_of_every_released_module_still_imports():
    missing = [
        f"{module}.{name}"
        for module, names in NAMES.items()
        for name in set(names.split()) - PRIVATE_IN_EFFECT
        if not hasattr(import_module(f"lap_nb.{module}"), name)
    ]
    assert len(NAMES) == 147 and missing == []


def test_a_moved_module_is_the_same_object_and_a_wrong_path_still_fails():
    from lap_nb.analysis import panels

    assert panels is import_module("lap_nb.explorer.panels")
    with pytest.raises(ModuleNotFoundError):
        import_module("lap_nb.planning.absent")


def test_every_released_setting_is_still_there():
    stored = json.loads((HERE / "stored/0.1.0/runs/lap/metrics.json").read_text(encoding="utf-8"))["settings"]
    assert len(stored) == 74
    assert lap_nb.Settings(**stored).model_dump(mode="json", include=set(stored)) == stored
