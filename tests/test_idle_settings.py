"""Every setting about the data changes what a method is shown, or is refused."""

import shutil

import numpy as np
import pytest
from tiny import write_dataset

import lap_nb
from lap_nb import LapError
from lap_nb.core.device import CPU
from lap_nb.core.files import write_json, write_text
from lap_nb.core.fingerprints import fingerprint
from lap_nb.problem.questions import make_questions
from lap_nb.problem.settings import FRAME_SETTINGS, CommonSettings, _Data
from lap_nb.problem.training_data import data_fingerprint, make_observer, observe_ends, with_validation
from lap_nb.runs.presets import resolve_settings
from lap_nb.runs.runner import run_dataset
from lap_nb.video.decoding import write_video

OTHERWISE = {
    "data": "other", "vocabulary": 133, "split_file": "split.json", "split_seed": 1, "folds": 3, "fold": 2,
    "observation": "pdpp", "per_second": True, "features": "other/features", "media": "videos",
    "frame_encoder": "another/model", "frame_size": 64, "frames_per_glimpse": 2, "demo_videos": 5,
    "feature_rate": 1.01, "feature_layout": "width-first",
}  # fmt: skip
# These apply to any data, though only some data has short videos, sentences or a wrong rate.
FOR_ANY_DATA = {"short_videos", "descriptions", "check_rate"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    for name in ("features", "other"):
        write_dataset(root / name)
    for file in (root / "other/features").iterdir():
        np.save(file, -np.load(file))
    for name in ("labels", "videos"):
        (root / name).mkdir()
        shutil.copy(root / "features/steps.csv", root / name)
    for number in range(24):
        write_video(
            root / f"videos/videos/v{number:02}.mp4", np.full((48, 16, 16, 3), 9 * number, np.uint8), 1
        )
    names = [f"cpr_{number:04}" for number in range(12)]
    write_json(root / "niv/train70.json", names[:9])
    write_json(root / "niv/test30.json", names[9:])
    for name in names:
        write_text(root / f"niv/csvs/{name}.csv", "CHECK PULSE,2,5\nGIVE BREATH,6,9\n")
    return root


def shown(**given):
    """The split, the files, the windows, and what is taken from the files."""
    settings = resolve_settings({"method": "procedure", "preset": "smoke", **given})
    dataset = with_validation(run_dataset(settings), settings.split_seed)
    windows, first = make_questions(dataset.split("test"), settings), dataset.videos[0]
    parts = [data_fingerprint(dataset, settings), [window.steps for window in windows]]
    if first.feature_file:
        parts += [clips.features for clips in observe_ends(make_observer(settings, CPU), windows)]
    elif first.video_file:
        parts += [settings.model_dump(include={*FRAME_SETTINGS, "observation"})]
    return fingerprint(parts)


def test_every_setting_about_the_data_is_tried():
    assert _Data.model_fields.keys() <= OTHERWISE.keys() | FOR_ANY_DATA <= CommonSettings.model_fields.keys()


@pytest.mark.parametrize("kind", ["features", "videos", "labels", "niv", "demo"])
def test_a_setting_takes_effect_or_is_refused(root, kind, monkeypatch):
    monkeypatch.chdir(root)
    usual = {
        "dataset": kind if kind in ("niv", "demo") else "custom",
        "data": None if kind == "demo" else kind,
    }
    before, idle = shown(**usual), []
    for name, value in [*OTHERWISE.items(), ("media", "features"), ("features", "absent")]:
        if name == "media" and value == {"demo": "videos"}.get(kind, kind):
            continue  # It asks for what is used anyway.
        try:
            idle += [name] * (shown(**usual | {name: value}) == before)
        except LapError:
            continue
    assert not idle


def test_a_horizon_is_refused_where_the_length_is_open(root):
    with pytest.raises(LapError, match="'horizon': would do nothing"):
        shown(dataset="custom", data=root / "labels", question="length", horizon=4)


def test_a_method_that_looks_at_nothing_says_what_it_ignores(root, tmp_path, capsys):
    given = {"data": root / "features", "method": "lookup", "observation": "pdpp"}
    run = lap_nb.run(dataset="custom", out=tmp_path, **given)
    assert "ignores observation" in capsys.readouterr().err
    assert run.metrics["settings"]["observation"] == "kepp"
