"""An uncut recording becomes a timeline, in which a pause is no step."""

import json

import numpy as np
import pytest

import lap_nb
from lap_nb.cli.main import main

STEPS = ["boil", "warm", "steep", "pour", "serve"]
*LOOKS, IDLE = np.random.default_rng(0).normal(size=(6, 24))


def recording(*parts, seed=0):
    """Features for (look, seconds) `parts`."""
    rows = np.concatenate([np.tile(look, (seconds, 1)) for look, seconds in parts])
    return rows + 0.4 * np.random.default_rng(seed).normal(size=rows.shape)


def work(steps):
    return [part for look in LOOKS[:steps] for part in ((IDLE, 4), (look, 10))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("uncut"), ["video,split,action,start,end"]
    (folder / "features").mkdir()
    for video, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"] * 2):
        rows += [f"v{video},{split},{step},{14 * n + 4},{14 * n + 14}" for n, step in enumerate(STEPS)]
        np.save(folder / "features" / f"v{video}.npy", recording(*work(5), (IDLE, 4), seed=video + 1))
    (folder / "steps.csv").write_text("\n".join(rows))
    return {"dataset": "custom", "data": folder, "method": "counts"}


@pytest.fixture(scope="module", params=["means", "regression"])
def run(data, request):
    return lap_nb.run(out=data["data"] / request.param, recogniser=request.param, **data)


PAUSES = {
    "as in training": lambda seconds: recording((IDLE, seconds)),
    "like nothing": lambda seconds: recording((np.random.default_rng(5).normal(size=24), seconds)),
    "blank": lambda seconds: np.zeros((seconds, 24)),
    "frozen on the last step": lambda seconds: np.tile(LOOKS[-1], (seconds, 1)),
}


@pytest.mark.parametrize("pause", PAUSES)
@pytest.mark.parametrize("seconds", [0, 30, 3600])
def test_no_pause_adds_a_step(run, pause, seconds):
    answer = lap_nb.next_steps(run, np.concatenate([recording(*work(2)), PAUSES[pause](seconds)]))
    assert (answer.recognised, answer.plans[0].names, answer.finished) == (STEPS[:2], STEPS[2:], False)
    times = [time for seen in answer.timeline for time in (seen.start, seen.end)]
    assert times == pytest.approx([4, 14, 18, 28], abs=1)


def test_a_step_out_of_sight_is_not_seen_and_an_interrupted_one_is_one(run):
    answer = lap_nb.next_steps(run, recording((LOOKS[0], 6), (IDLE, 40), (LOOKS[0], 6), (LOOKS[2], 10)))
    assert [seen.name for seen in answer.timeline] == answer.recognised == ["boil", "steep"]
    assert answer.notes == ["Not seen, and taken as done: warm."] and "skip" not in repr(answer)


@pytest.mark.parametrize("seconds", [3, 60])
def test_a_recording_of_nothing_has_no_plan(run, seconds):
    answer = lap_nb.next_steps(run, recording((IDLE, seconds)))
    assert (answer.plans, answer.finished, answer.notes) == (
        [],
        False,
        ["No step was seen in the recording."],
    )


def test_the_command_prints_the_timeline(run, tmp_path, capsys):
    np.save(tmp_path / "all.npy", recording(*work(5)))
    assert main(["next", str(run.folder), str(tmp_path / "all.npy"), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["finished"] and {*answer["timeline"][0]} == {"name", "start", "end", "probability"}


@pytest.mark.parametrize("recogniser", ["means", "regression"])
def test_an_uncut_history_is_scored_apart_from_a_cut_one(data, tmp_path, recogniser):
    asked = data | {"question": "next", "horizon": 2, "recogniser": recogniser}
    cut, uncut = (lap_nb.run(out=tmp_path / name, history=name, **asked) for name in ("steps", "uncut"))
    assert uncut.metrics["sr"] == 100 and "uncut" in uncut.title and "boundaries" not in uncut.title
    assert [len(record["done"]) for record in uncut.predictions] == [1, 2, 3] * 2
    assert "uncut video" in repr(lap_nb.compare([cut, uncut]))


@pytest.mark.parametrize("given", [{}, {"question": "next", "recogniser": "truth"}])
def test_an_uncut_history_is_refused_where_it_would_do_nothing(data, tmp_path, given):
    with pytest.raises(lap_nb.LapError, match="cannot be 'uncut'"):
        lap_nb.run(out=tmp_path, history="uncut", **data | given)
