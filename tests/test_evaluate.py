"""`lap-nb evaluate` gives what a run would, trains nothing, and says when its test is no test."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import ACTIONS, write_dataset

import lap_nb
from lap_nb import LapError
from lap_nb.cli.main import main
from lap_nb.core.cache import seal
from lap_nb.problem.composed import Composed


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return {m: lap_nb.run(out=folder / m, method=m, **tiny) for m in ("procedure", "probe", "lookup")}


@pytest.fixture
def other(tiny, tmp_path):
    """Other videos of the same actions, all for testing. `edit` changes their table."""

    def write(edit=str):
        write_dataset(folder := tmp_path / "other", videos=8, splits=("test",))
        for file in (folder / "features").iterdir():
            np.save(file.with_name(f"new{file.name}"), np.load(file) + 0.01)
            file.unlink()
        (folder / "steps.csv").write_text(edit((folder / "steps.csv").read_text().replace("\nv", "\nnewv")))
        return folder

    return write


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"horizon": 4},
        {"question": "length"},
        {"question": "next", "horizon": 2},
        {"give_task": True},
        {"test_noise": 3},
        {"test_shift": -9},
        {"wrong_ends": 0.5},
        {"evaluate_on": "val", "test_videos": 2},
    ],
    ids=str,
)
def test_it_answers_as_a_run_with_those_settings_does(changes, trained, tiny, tmp_path, monkeypatch):
    run = lap_nb.run(out=tmp_path / "run", method="procedure", **tiny | changes)
    monkeypatch.setattr(Composed, "fit", None)
    evaluated = lap_nb.evaluate(trained["procedure"], out=tmp_path / "evaluated", **changes)
    assert lap_nb.open_run(evaluated.folder).predictions == run.predictions
    assert (evaluated.title, evaluated.actions) == (run.title, run.actions)
    assert (run.predictions == trained["procedure"].predictions) == (not changes)


def test_a_disturbed_run_has_a_column_of_its_own(trained, tmp_path):
    command = [
        "evaluate",
        str(trained["probe"].folder),
        "--set",
        "wrong_ends=1",
        "--out",
        str(tmp_path / "wrong"),
    ]
    assert main(command) == 0
    rows = lap_nb.compare(trained["probe"], tmp_path / "wrong").rows
    assert {row["column"]: row["sr"] > 50 for row in rows} == {
        "custom, T=3": True,
        "custom, T=3, 100% wrong ends": False,
    }


def test_wrong_ends_reach_a_method_that_is_given_labels(trained, tmp_path):
    metrics = lap_nb.evaluate(trained["lookup"], wrong_ends=0.5, out=tmp_path / "wrong").metrics
    assert metrics["start_accuracy"] == metrics["goal_accuracy"] == 50


def test_other_data_is_matched_by_name(trained, other, tmp_path):
    def edit(table):  # This sorts first, and so renumbers every action.
        return table.replace("warm toast", "Add Cheese").replace("pour milk", "Pour_Milk")

    data = other(edit)
    run = lap_nb.open_run(lap_nb.evaluate(trained["probe"], data=data, out=tmp_path / "out").folder)
    known = [record for record in run.predictions if "Add Cheese" not in run.names(record["truth"])]
    plans = {(r["video"], r["first_step"]): " ".join(run.names(r["plan"])).lower() for r in run.predictions}
    assert plans["newv00", 1] == "drop teabag pour_milk stir cup" and len(plans) == 16
    assert run.metrics["sr"] == 100 * sum(record["plan"] == record["truth"] for record in known) / 16 > 25
    assert any("warm toast" in run.names(record["plan"]) for record in run.predictions)
    assert (
        f"{16 - len(known)} of the 16 windows have an action that the run does not know."
        in run.metrics["caveats"]
    )
    assert not run.metrics["uses_test_labels"] and "trained on" not in " ".join(run.metrics["caveats"][:-1])
    assert lap_nb.compare(run).rows[0]["row"] == "probe, trained_on=data"
    with pytest.raises(LapError, match="has no single action 'Add Cheese'"):
        lap_nb.evaluate(trained["lookup"], data=data, out=tmp_path / "labels")


def test_a_run_on_few_videos_needs_no_training_video_in_other_data(tiny, other, tmp_path):
    run = lap_nb.run(out=tmp_path / "run", method="lookup", train_videos=2, **tiny)
    assert lap_nb.evaluate(run, data=other(), out=tmp_path / "out").metrics["windows"] == 16


def test_the_seed_that_chose_a_runs_few_videos_is_not_refused(tiny, tmp_path):
    run = lap_nb.run(out=tmp_path / "run", method="lookup", train_videos=2, split_seed=1, **tiny)
    assert lap_nb.evaluate(run, out=tmp_path / "out").predictions == run.predictions


def test_true_ends_are_given_in_the_models_own_numbers(trained, other, tmp_path):
    data = other(lambda table: table.replace("warm toast", "Warm toast"))
    run = lap_nb.evaluate(trained["lookup"], data=data, out=tmp_path / "out")
    assert [action["name"] for action in run.actions] != ACTIONS
    assert run.metrics["sr"] == trained["lookup"].metrics["sr"] > 50


@pytest.mark.parametrize("disguise", ["renamed", "extracted again"])
def test_a_video_that_was_trained_on_is_noticed(disguise, trained, tiny, other, tmp_path):
    data = other(str if disguise == "renamed" else lambda table: table.replace("newv00", "v00"))
    if disguise == "renamed":
        shutil.copy(Path(tiny["data"], "features/v00.npy"), data / "features/newv00.npy")
    else:
        (data / "features/newv00.npy").rename(data / "features/v00.npy")
    metrics = lap_nb.evaluate(trained["probe"], data=data, out=tmp_path / "out").metrics
    assert metrics["uses_test_labels"]
    assert "The run was trained on 1 of the 8 scored videos." in metrics["caveats"]


def test_features_of_another_width_are_refused(trained, other, tmp_path):
    for file in ((data := other()) / "features").iterdir():
        np.save(file, np.load(file)[:, :9])
    with pytest.raises(
        LapError, match=r"shape \[3, 9\], and the run was trained on features of shape \[3, 16\]"
    ):
        lap_nb.evaluate(trained["probe"], data=data, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("probe", {"horizon": 4}, "plans only the 3 steps that it learned"),
        ("probe", {"question": "next"}, "cannot be 'next' for the method probe"),
        ("probe", {"seed": 1}, "is part of the trained model"),
        ("probe", {"test_nois": 1}, "Did you mean 'test_noise'"),
        ("probe", {"wrong_ends": 25}, "cannot be 25"),
        ("lookup", {"test_noise": 1}, "would do nothing, as the method is given the true ends"),
        ("procedure", {"question": "next", "test_shift": 1}, "which question=next lacks"),
    ],
)
def test_what_cannot_take_effect_is_refused(method, changes, message, trained, tmp_path):
    with pytest.raises(LapError, match=message):
        lap_nb.evaluate(trained[method], out=tmp_path / "out", **changes)
    assert not (tmp_path / "out/metrics.json").exists()


def test_no_run_is_lost_to_an_evaluation_or_mistaken_for_one(trained, tiny, tmp_path):
    run, before = trained["probe"], (trained["probe"].folder / "metrics.json").read_bytes()
    with pytest.raises(LapError, match="holds a finished run"):
        lap_nb.evaluate(run, out=run.folder)
    assert (run.folder / "metrics.json").read_bytes() == before
    evaluated = lap_nb.evaluate(run, out=tmp_path / "out")
    with pytest.raises(LapError, match="evaluation of another run"):
        lap_nb.run(out=evaluated.folder, method="probe", **tiny)
    with pytest.raises(LapError, match="is an evaluation, and has no model"):
        lap_nb.evaluate(evaluated, out=tmp_path / "again")


def test_a_run_without_a_record_of_its_videos_keeps_its_own_test_videos(trained, other, tmp_path):
    folder = shutil.copytree(trained["probe"].folder, tmp_path / "old")
    shutil.rmtree(folder / "model/videos")
    seal(folder / "model")
    same = lap_nb.evaluate(folder, out=tmp_path / "same")
    assert (same.predictions, same.metrics["caveats"]) == (trained["probe"].predictions, [])
    caveats = lap_nb.evaluate(folder, data=other(), out=tmp_path / "new").metrics["caveats"]
    assert any("may have trained on some" in caveat for caveat in caveats)


def test_pdpps_metrics_come_from_the_whole_distribution_or_not_at_all(tmp_path):
    # Eight routes lie between one pair of ends, which is more than a run lists.
    rows = [
        f"{split}{route},{split},{action},{n},{n + 1}"
        for split in ("train", "test")
        for route in range(8)
        for n, action in enumerate(["begin", f"middle {route}", "end"])
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["video,split,action,start,end", *rows]))
    run = lap_nb.run(dataset="custom", data=tmp_path, method="lookup", out=tmp_path / "run")
    assert not run.metrics.keys() & {"mode_recall", "mode_precision", "kl", "nll"}
    with pytest.raises(LapError, match="draws=1500"):
        lap_nb.compare(run, metrics="mode_recall")
    drawn = lap_nb.evaluate(run, draws=1500, out=tmp_path / "drawn")
    assert [drawn.metrics[name] for name in ("mode_recall", "mode_precision", "kl")] == pytest.approx(
        [100, 100, 0]
    )
    assert len(drawn.predictions[0]["alternatives"]) == 4
    assert lap_nb.compare(drawn, metrics="mode_recall").rows[0]["mode_recall"] == pytest.approx(100)
    short = lap_nb.evaluate(run, draws=3, out=tmp_path / "short").metrics
    assert "mode_recall" not in short and "hold only 62.5% of the probability" in short["caveats"][-1]


def test_a_sampler_makes_every_draw(tiny, tmp_path):
    given = tiny | {"method": "lap-oracle", "sampler": "ddim", "samples": 1, "planner_steps": 10}
    run = lap_nb.run(out=tmp_path, draws=50, **given)
    shares = [record["probability"] for record in run.predictions]
    assert min(shares) < 1 and np.allclose(
        np.multiply(shares, 50) % 1 * (1 - np.multiply(shares, 50) % 1), 0, atol=1e-3
    )
    assert run.metrics["listed_probability"] == pytest.approx(100) and run.metrics["mode_recall"] > 0


def test_an_old_runs_short_list_metrics_are_not_shown(trained, tmp_path):
    folder = shutil.copytree(trained["lookup"].folder, tmp_path / "old")
    metrics = json.loads((folder / "metrics.json").read_text())
    metrics["intervals"]["mode_recall"] = [10, 13]
    (folder / "metrics.json").write_text(json.dumps(metrics | {"version": 2, "mode_recall": 11.7}))
    assert lap_nb.open_run(folder).metrics["mode_recall"] == 11.7 and "recall" not in repr(
        lap_nb.open_run(folder)
    )


def test_models_of_different_data_are_not_seeds_of_one(trained, tiny, other, tmp_path):
    second = shutil.copytree(tiny["data"], tmp_path / "second/data")
    np.save(second / "features/v00.npy", np.load(second / "features/v00.npy") + 1)
    runs = [
        trained["probe"],
        lap_nb.run(out=tmp_path / "run", method="probe", seed=1, **tiny | {"data": second}),
    ]
    data = other()
    evaluated = [lap_nb.evaluate(run, data=data, out=tmp_path / f"{n}") for n, run in enumerate(runs)]
    assert [row["seeds"] for row in lap_nb.compare(evaluated).rows] == [1, 1]


def test_validation_videos_are_no_test(trained, tiny, tmp_path):
    table = shutil.copytree(tiny["data"], tmp_path / "data") / "steps.csv"
    table.write_text(table.read_text().replace(",val,", ",test,"))
    metrics = lap_nb.evaluate(trained["procedure"], data=table.parent, out=tmp_path / "out").metrics
    assert (
        metrics["uses_test_labels"]
        and "The run was validated on 4 of the 8 scored videos." in metrics["caveats"]
    )
