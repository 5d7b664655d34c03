"""Every analysis writes the figure that an ordinary run, or the data itself, gives."""

import csv
import json
from itertools import count

import numpy as np
import pytest
from published_models import write_llava, write_milnce
from tiny import ACTIONS

import lap_nb
from lap_nb.reports.report import questions


class Trial:
    """One analysis on the tiny dataset: its tables, and ordinary runs to check them against."""

    def __init__(self, name, settings, folder):
        self.name, self.settings, self.folder, self.numbers = name, dict(settings), folder, count()

    def draw(self, **options):
        lap_nb.figures(out=self.folder / "out", only=self.name, quick=True, **self.settings | options)

    def rows(self, table, **labels):
        with (self.folder / f"out/{self.settings['dataset']}-{table}.csv").open(encoding="utf-8") as file:
            return [row for row in csv.DictReader(file) if labels.items() <= row.items()]

    def value(self, table, column, **labels):
        (row,) = self.rows(table, **labels)
        return pytest.approx(float(row[column]), abs=0.051)

    def run(self, **changes):
        return lap_nb.run(out=self.folder / f"run{next(self.numbers)}", **self.settings | changes)

    def own_method(self):
        (self.folder / "mine.py").write_text(
            "import lap_nb\nclass Mine(lap_nb.Method):\n"
            "    def plan(self, starts, goals):\n        return [[0, 1, 3]] * len(starts)\n"
        )
        return f"{self.folder}/mine.py:Mine"

    def elaborate(self):
        entries = [{"action": name, "description": f"{name} slowly {name}"} for name in ACTIONS]
        file = self.folder / "descriptions.json"
        file.write_text(json.dumps({"format": "lap_nb.descriptions", "version": 1, "actions": entries}))
        self.settings["descriptions"] = str(file)


def latent_spaces(trial):
    trial.draw()
    # The features spell the action out. Of the 16 clips, two show one that no other test video has.
    for space in ("Visual features", "Text of the true action (uses test labels)"):
        assert trial.value("separability", "Same action (%)", Space=space) == 100 * 14 / 16


def rouge(trial):
    trial.draw()
    run, bins = trial.run(matching="consensus", threshold=0), trial.rows("rouge-distribution")
    right = sum(float(row["Consensus, right ends, % of clips"]) for row in bins)
    assert right == pytest.approx((run.metrics["start_accuracy"] + run.metrics["goal_accuracy"]) / 2, abs=0.5)


def threshold(trial):
    trial.settings["captioner_steps"] = 8  # So few that its captions disagree.
    trial.draw()
    metrics = trial.run(matching="consensus", threshold=0.9).metrics
    row = {"Matching": "lap, consensus, ROUGE-1", "Threshold": "0.9"}
    assert trial.value("threshold", "Unknown ends (%)", **row) == metrics["unknown_rate"] > 0
    assert trial.value("threshold", "mAcc", **row) == metrics["macc"]


def unknown(trial):
    trial.settings["captioner_steps"] = 8
    trial.draw()
    for choice in ("random", "unknown"):
        metrics = trial.run(matching="consensus", threshold=0.7, below_threshold=choice).metrics
        assert trial.value("unknown", "mAcc", Matching="consensus at 0.7", Run=choice) == metrics["macc"]


def descriptions(trial):
    trial.elaborate()
    trial.draw()
    for label, changes in (("Names", {"descriptions": "names"}), ("Elaborated", {})):
        metrics = trial.run(planner_input="captions", **changes).metrics
        assert trial.value("descriptions", "mAcc", Method="lap", Run=label) == metrics["macc"]
        goal = trial.value("recognition", "Goal (%)", Matching="lap", Descriptions=label)
        assert goal == metrics["goal_accuracy"]


def forcing(trial):
    trial.draw()
    teacher = trial.value("forcing", "mAcc", Question="Forcing, in lap", Run="Teacher forcing")
    assert teacher == trial.run(forcing="teacher").metrics["macc"]
    assert trial.value("forcing", "mAcc", Run="Visual: lap-vo") == trial.run(method="lap-vo").metrics["macc"]


def examples(trial):
    trial.draw(method=trial.own_method())
    assert {(row["Run"], row["Plan"]) for row in trial.rows("examples")} == {
        ("Mine", "boil water / drop teabag / pour milk")
    }
    (right,) = trial.rows("examples", Outcome="right")
    assert right["Window"].startswith("Right, like 1 of 8 windows") and right["Truth"] == right["Plan"]


def comparison(trial):
    trial.draw(methods="probe,lap-vo,lookup")
    assert [row["Run"] for row in trial.rows("comparison")] == [
        "probe",
        "lap-vo",
        "lookup (uses test labels)",
    ]
    gain = trial.run(method="lap-vo").metrics["sr"] - trial.run(method="probe").metrics["sr"]
    assert trial.value("comparison", "Difference in SR", Run="lap-vo") == gain


def captioners(trial):
    frames = f"milnce:{write_milnce(trial.folder / 'milnce')}"
    short = {"captioner_steps": 2, "captioner_batch": 2, "captions": 1, "planner_steps": 20}
    trial.settings |= short | {"dataset": "demo", "data": None, "demo_videos": 3, "preset": "smoke"}
    trial.settings |= {"frame_encoder": frames, "frame_size": 32}
    llava = f"hub:{write_llava(trial.folder / 'llava')}"
    trial.draw(captioners=llava)
    metrics = trial.run(captioner=llava, method="lap-text").metrics
    assert trial.value("captioners", "mSIoU", Method="lap-text", Run="hub: llava") == metrics["msiou"]


def cost(trial):
    trial.draw(methods=f"lap-vo,{trial.own_method()}")
    weights = lap_nb.core.weights.load_tensors(
        trial.run(method="lap-vo").folder / "model/planner/weights.safetensors"
    )
    (planner,), (table,) = (trial.rows("cost", Method=name) for name in ("lap-vo", "Mine"))
    millions = sum(weight.numel() for weight in weights.values()) / 1e6
    assert float(planner["Trained parameters (M)"]) == pytest.approx(millions, abs=0.001)
    assert float(table["Trained parameters (M)"]) == 0
    assert float(planner["Training (s)"]) > 0 and float(planner["One window (ms)"]) > 0
    assert all(0.1 < float(row["Peak memory (GB)"]) < 5 for row in (planner, table))


def labels(trial):
    trial.draw()
    assert trial.value("labels", "Start accuracy", Run="lap-oracle (uses test labels)") == 100
    assert trial.value("labels", "Goal accuracy", Run="lap") == trial.run().metrics["goal_accuracy"]


def hsr(trial):
    trial.settings["hsr_steps"] = 3  # So few that the variants differ.
    trial.draw()
    plain, damaged = (
        trial.run(method="hsr", **c) for c in ({"hsr_states": "none"}, {"graph_corruption": 0.5})
    )
    assert trial.value("hsr-ablations", "mAcc", Run="No graph") == plain.metrics["macc"]
    assert trial.value("hsr-robustness", "mAcc", Run="50% of triplets wrong") == damaged.metrics["macc"]


def confidence(trial):
    trial.draw(methods="lap-vo")
    records = trial.run(method="lap-vo").predictions
    bins = {}
    for record in records:
        gap = record["probability"] - (record["plan"] == record["truth"])
        bins.setdefault(min(9, int(10 * record["probability"])), []).append(gap)
    error = 100 * sum(abs(sum(gaps)) for gaps in bins.values()) / len(records)
    assert trial.value("confidence", "Calibration error (points)", Run="lap-vo") == error > 0


def language(trial):
    trial.draw()
    unseen = trial.run(method="procedure", unseen_fold=0, written_steps=False).metrics["sr"]
    assert trial.value("language", "SR", Videos="0", Run="Descriptions") == unseen
    whole = trial.run(method="procedure").metrics["macc"]
    assert trial.value("procedure-ablations", "mAcc", Run="Procedure model") == whole > 50


def hidden_ends(trial):
    lap_nb.figures(out=trial.folder / "out", only=trial.name, **trial.settings)
    oracle = trial.run(method="lap-oracle").metrics["sr"]
    shares = {"Independent": (0.4753, 0.1976, 0.2310, 0.0961), "Together": (0.6729, 0, 0.0334, 0.2937)}
    assert len(trial.rows("hidden-ends")) == 4
    for row in trial.rows("hidden-ends"):
        cases = [float(row[f"SR, {case}"]) for case in ("both", "only the start", "only the goal", "neither")]
        assert cases[0] == pytest.approx(oracle, abs=0.05) and cases[0] > cases[3]
        assert float(row["SR"]) == pytest.approx(np.dot(shares[row["Misses"]], cases), abs=0.1)


def timeline(trial):
    trial.draw()
    uncut = trial.run(method="counts", question="next", history="uncut").metrics["sr"]
    assert trial.value("timeline", "SR, uncut", Run="counts") == uncut
    assert float(trial.rows("timeline", Run="counts")[0]["Labelled seconds right"]) > 90


def robustness(trial):
    trial.draw()
    for method, name, value in (
        ("probe", "wrong_ends", 0.5),
        ("probe", "test_noise", 1),
        ("counts", "horizon", 6),
    ):
        (row,) = (
            r for r in trial.rows("robustness", Method=method, Setting=name) if float(r["Value"]) == value
        )
        assert float(row["SR"]) == trial.run(method=method, **{name: value}).metrics["sr"]
    clean, misled = (
        float(row["SR"]) for row in trial.rows("robustness", Method="probe", Setting="wrong_ends")
    )
    assert clean > 2 * misled and not trial.rows("robustness", Method="probe", Setting="horizon")


@pytest.mark.parametrize("name", questions())
def test_an_analysis_writes_the_right_figures(name, tiny, tmp_path):
    assert name in globals(), "Each analysis needs a check here, under its own name"
    globals()[name](Trial(name, tiny, tmp_path))
