"""A video's split depends on no other video, and copies never fall on both sides."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tiny import write_dataset

import lap_nb
from lap_nb.core.files import write_json, write_text
from lap_nb.explorer.footage import Footage


@pytest.fixture
def folder(tmp_path):
    write_dataset(tmp_path)
    change(tmp_path, lambda steps: steps.drop(columns="split"))
    return tmp_path


def change(folder, edit):
    edit(pd.read_csv(folder / "steps.csv")).to_csv(folder / "steps.csv", index=False)


def splits(folder, **settings):
    return {video.name: video.split for video in lap_nb.load_dataset("custom", folder, **settings).videos}


def add_copies(folder, **columns):
    for file in [*(folder / "features").iterdir()]:
        np.savez(file.with_name(f"copy of {file.stem}"), features=np.load(file))
    change(folder, lambda steps: pd.concat([steps, steps.assign(video="copy of " + steps.video, **columns)]))


@pytest.mark.parametrize("settings", [{}, {"split_seed": 3}, {"folds": 4}])
def test_a_missing_file_moves_no_other_video(folder, settings):
    before = splits(folder, **settings)
    for name in ("v00", "v07", "v18"):
        (folder / f"features/{name}.npy").unlink()
        del before[name]
        assert splits(folder, **settings) == before


def test_an_added_video_moves_no_other(folder):
    after = splits(folder)
    assert 4 <= [*after.values()].count("test") <= 6
    change(folder, lambda steps: steps[~steps.video.isin(["v01", "v12", "v13"])])
    assert splits(folder).items() < after.items()


@pytest.mark.parametrize("settings", [{}, {"folds": 3, "fold": 2}])
def test_copies_stay_with_their_originals(folder, settings):
    before = splits(folder, **settings)
    add_copies(folder)
    assert splits(folder, **settings) == before | {f"copy of {name}": before[name] for name in before}


def test_a_split_column_that_parts_copies_is_refused_but_a_stored_run_still_opens(folder):
    change(folder, lambda steps: steps.assign(split=np.where(steps.video < "v20", "train", "test")))
    run = lap_nb.run(dataset="custom", data=folder, method="probe", out=folder / "run")
    shutil.copy(folder / "features/v20.npy", folder / "features/v00.npy")
    with pytest.raises(lap_nb.LapError, match="'v00' in train and 'v20' in test have identical files"):
        splits(folder)
    assert Footage(run).window(0).video.name == "v20"


def test_the_changelog_gives_the_split_of_earlier_releases(folder, monkeypatch):
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", changelog, re.DOTALL)[1].replace("my_data", "."), {})
    found, released = (
        splits(folder),
        [["v01", "v09", "v22"], ["v12", "v13", "v14", "v15", "v16"]],
    )  # As 0.2.1 divides this folder.
    assert [[name for name in found if found[name] == split] for split in ("val", "test")] == released


def test_a_missing_file_moves_no_video_between_a_benchmarks_folds(tmp_path):
    names = [f"cpr_{number:04}" for number in range(12)]
    write_json(tmp_path / "train70.json", names[:9])
    write_json(tmp_path / "test30.json", names[9:])
    (tmp_path / "features").mkdir()
    for name in names:
        write_text(tmp_path / f"csvs/{name}.csv", "CHECK PULSE,2,9\n")
        np.save(tmp_path / f"features/{name}.npy", np.ones((10, 4)))

    def folds():
        return {video.name: video.split for video in lap_nb.load_dataset("niv", tmp_path, folds=3).videos}

    before = folds()
    for name in names[:4]:
        (tmp_path / f"features/{name}.npy").unlink()
        assert folds().items() < before.items()
