"""Features as extractors leave them are read at the right seconds, or refused with the setting that fits."""

import re

import numpy as np
import pandas as pd
import pytest
from tiny import check_folder, write_dataset

import lap_nb
from lap_nb.cli.main import main
from lap_nb.core.messages import LapError
from lap_nb.datasets.custom import read_custom

LENGTHS = {"a": 40, "a_1": 52, "b": 61, "c": 120}


def clocks(folder, rate, ending="", shape=lambda rows: rows):
    """Videos whose features show the time. All but the last end soon after their last step."""
    (folder / "features").mkdir()
    rows = [f"{name},stir,2,{min(length - 2, 60)}" for name, length in LENGTHS.items()]
    (folder / "steps.csv").write_text("\n".join(["video,action,start,end", *rows]))
    for name, length in LENGTHS.items():
        times = (np.arange(int(length * rate)) + 0.5) / rate
        np.save(folder / "features" / f"{name}{ending}.npy", shape(np.tile(times[:, None], 6)))


def assert_tells_the_time(dataset, within=0.51):
    assert [video.name for video in dataset.videos] == list(LENGTHS)
    assert all(np.abs(video.features()[30] - 30.5).max() < within for video in dataset.videos)


@pytest.mark.parametrize("rate", [25 / 64, 0.5, 25 / 16, 2, 15, 30])
def test_another_rate_is_refused_once_and_named(rate, tmp_path):
    clocks(tmp_path, rate)
    (problem,) = check_folder(tmp_path)
    assert problem.is_error and f"feature_rate={rate:g} " in problem.remedy
    assert ("far longer" if rate > 1 else "far shorter") in problem.cause
    with pytest.raises(LapError, match="would fit"):
        read_custom(tmp_path)
    assert check_folder(tmp_path, feature_rate=rate) == []
    assert_tells_the_time(read_custom(tmp_path, feature_rate=rate), within=max(0.51, 0.51 / rate))


def test_transposed_arrays_get_one_message(tmp_path, capsys):
    clocks(tmp_path, 2, shape=np.transpose)
    assert main(["check", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "look transposed" in said and "feature_rate=2 " in said and "1 errors and 0 warnings" in said
    assert main(["check", str(tmp_path), "--set", "feature_rate=2", "feature-layout=width-first"]) == 0
    assert main(["check", str(tmp_path), "--set", "feature_rate=0"]) == 1
    assert_tells_the_time(read_custom(tmp_path, feature_rate=2, feature_layout="width-first"))


def test_a_stated_rate_is_believed_if_the_labels_say_nothing(tmp_path):
    clocks(tmp_path, 4)
    assert check_folder(tmp_path, feature_rate=1) == []


def procedures(folder, rate, tail=lambda random: 2, lag=0):
    """Twenty videos of eight steps. `rate(number, seconds)` is each one's true rate."""
    random, rows, durations = np.random.default_rng(0), [], {}
    looks = random.normal(size=(11, 24))
    (folder / "features").mkdir(parents=True)
    for number in range(20):
        actions, ends = random.permutation(10)[:8], random.uniform(6, 20, 8).cumsum()
        seconds = durations[f"v{number}"] = ends[-1] + tail(random)
        times = np.arange(0.5, seconds * rate(number, seconds)) / rate(number, seconds)
        shown = looks[np.append(actions, 10)[np.searchsorted(ends, times - lag)]]
        np.save(folder / f"features/v{number}.npy", shown + random.normal(size=shown.shape))
        split = "test" if number % 5 == 4 else "train"
        rows += [
            (f"v{number}", f"step {a}", *span, split)
            for a, *span in zip(actions, [0, *ends], ends, strict=False)
        ]
    steps = pd.DataFrame(rows, columns=["video", "action", "start", "end", "split"])
    steps.to_csv(folder / "steps.csv", index=False)
    return steps.assign(duration=steps.video.map(durations))


@pytest.mark.parametrize("rate", [30 / 32, 0.8, 1.2, 25 / 16, 30])
@pytest.mark.parametrize("given", [None, 2])
def test_the_labels_name_the_rate(tmp_path, rate, given):
    procedures(tmp_path, lambda *_: rate, tail=lambda random: random.uniform(0, 60))
    (problem,) = check_folder(tmp_path, feature_rate=given)
    named = float(re.search(r"feature_rate=([\d.]+)", problem.remedy)[1])
    assert problem.is_error and named == pytest.approx(rate, rel=0.01)
    assert check_folder(tmp_path, feature_rate=named) == []


@pytest.mark.parametrize(
    "rate",
    [
        lambda number, _: 2 if number % 3 else 1,
        lambda number, _: 1 if number % 3 else 15,
        lambda number, _: 2 if number == 7 else 1,
        lambda number, _: 1.2 if number % 5 == 4 else 1,  # The test videos alone.
        lambda _, seconds: 150 / seconds,
    ],
)
def test_videos_at_different_rates_need_their_durations(tmp_path, rate):
    steps = procedures(tmp_path, rate)
    with pytest.raises(LapError, match=r"do not share one rate.*\.npy.*duration"):
        read_custom(tmp_path)
    steps.to_csv(tmp_path / "steps.csv", index=False)
    for video in read_custom(tmp_path).videos:
        assert len(video.features()) == pytest.approx(video.steps[-1].end + 2, abs=2)
    run = lap_nb.run(dataset="custom", data=tmp_path, method="probe", out=tmp_path / "run")
    assert run.metrics["start_accuracy"] > 70
    with pytest.raises(LapError, match="no known rate"):
        lap_nb.plan(run, tmp_path / "features/v0.npy", tmp_path / "features/v1.npy")


def test_a_true_rate_passes_despite_long_tails_a_lag_and_wrong_labels(tmp_path):
    steps = procedures(tmp_path, lambda *_: 1, tail=lambda random: random.uniform(100, 300), lag=1)
    is_test = steps.split == "test"
    steps.loc[is_test, "action"] = np.random.default_rng(0).permutation(steps.action[is_test])
    steps.drop(columns="duration").to_csv(tmp_path / "steps.csv", index=False)
    assert check_folder(tmp_path) == []


def test_a_duration_is_the_videos_and_not_a_steps(tmp_path):
    steps = procedures(tmp_path, lambda *_: 1)
    steps.assign(duration=steps.end - steps.start).to_csv(tmp_path / "steps.csv", index=False)
    assert {video.feature_rate for video in read_custom(tmp_path).videos} == {1}
    steps.assign(duration=steps.duration / 60).to_csv(tmp_path / "steps.csv", index=False)
    assert any("past its video's duration" in problem.cause for problem in check_folder(tmp_path))


def test_write_dataset_keeps_the_rates_of_linked_files(tmp_path):
    steps = procedures(tmp_path, lambda number, _: 1 + number % 2).drop(columns="duration")
    files = {file.stem: file for file in (tmp_path / "features").iterdir()}
    for name in files:
        np.save(tmp_path / f"features/{name}_fps.npy", 1 + int(name[1:]) % 2)
    dataset = read_custom(lap_nb.write_dataset(tmp_path / "new", steps, features=files))
    assert all(video.feature_rate == 1 + int(video.name[1:]) % 2 for video in dataset.videos)


def test_an_extractors_names_and_rate_files(tmp_path):
    clocks(tmp_path, 25 / 16, "_rgb", shape=lambda rows: rows[None, :, :, None])
    for name, length in LENGTHS.items():
        np.save(tmp_path / f"features/{name}_fps.npy", 25.0)
        np.save(tmp_path / f"features/{name}_timestamps_ms.npy", np.arange(640, 1000 * length, 640))
    dataset = read_custom(tmp_path)
    assert_tells_the_time(dataset)
    assert dataset.notes["feature_rate"] == 25 / 16
    for name in LENGTHS:
        np.save(tmp_path / f"features/{name}_flow.npy", np.ones((9, 6)))
    with pytest.raises(LapError, match="both '_(flow|rgb)' and"):
        read_custom(tmp_path)


def test_a_missing_video_does_not_take_anothers_file(tmp_path):
    clocks(tmp_path, 1)
    (tmp_path / "features/b.npy").rename(tmp_path / "features/b_2.npy")
    assert read_custom(tmp_path).notes["left_out"] == {"missing feature file": ["b"]}


def test_a_run_is_the_same_at_another_rate_and_layout_and_with_a_constant_column(tmp_path):
    for name in ("plain", "odd"):
        write_dataset(tmp_path / name)
    for path in (tmp_path / "odd/features").iterdir():
        padded = np.pad(np.load(path), ((0, 0), (0, 1)), constant_values=0.4 if path.stem >= "v20" else 0.1)
        np.save(path, padded.repeat(4, axis=0).T)
    options = {"dataset": "custom", "method": "probe", "cache": tmp_path / "cache"}
    plain = lap_nb.run(data=tmp_path / "plain", out=tmp_path / "a", **options)
    options |= {"feature_rate": 4, "feature_layout": "width-first"}
    odd = lap_nb.run(data=tmp_path / "odd", out=tmp_path / "b", **options)
    for ours, expected in zip(odd.predictions, plain.predictions, strict=True):
        assert ours["plan"] == expected["plan"]
        assert ours["probability"] == pytest.approx(expected["probability"], abs=1e-3)
