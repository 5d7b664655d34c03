"""`lap-nb diagnose` counts each failure once, for any kind of run, and draws the windows that are chosen."""

import csv
import json

import pytest

import lap_nb
from lap_nb.cli.main import main

PLANS = [[0, 1, 2], [0, 1, 2], [0, 3, 2], [3, 1, 2], [0, 1, 3], [0, 1, 3], [0, 1, 3], [-1, -1, -1]]


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def scored(tmp_path):
    """Predictions from elsewhere, for eight videos of two tasks that all go boil, dip, pour."""
    steps = {f"v{n}": (["tea", "soup"][n // 4], "test", ["boil", "dip", "pour"]) for n in range(8)}
    steps |= {
        "a": ("tea", "train", ["boil", "dip", "pour", "stir $1$"]),
        "b": ("tea", "train", ["boil", "pour"]),
    }
    lines = [
        f"{v},{t},{s},{a},{n},{n + 1}" for v, (t, s, names) in steps.items() for n, a in enumerate(names)
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["video,task,split,action,start,end", *lines]))
    records = [{"video": f"v{n}", "first_step": 0, "plan": plan} for n, plan in enumerate(PLANS)]
    (tmp_path / "theirs.json").write_text(json.dumps(records))
    lap_nb.score(tmp_path / "theirs.json", dataset="custom", data=tmp_path, out=tmp_path / "theirs")
    return tmp_path / "theirs"


def test_each_table_has_the_counts_of_the_plans(scored, tmp_path):
    assert main(["diagnose", str(scored), "--out", str(out := tmp_path / "out")]) == 0
    assert {row["outcome"]: int(row["windows"]) for row in rows(out / "outcomes.csv")} == {
        "right": 2, "wrong middle": 1, "wrong start": 1, "wrong goal": 3, "both ends wrong": 1,
    }  # fmt: skip
    tasks = [
        (row["task"], float(row["right (%)"]), float(row["wrong goal (%)"]))
        for row in rows(out / "by-task.csv")
    ]
    assert tasks == [("soup", 0, 75), ("tea", 50, 0)]
    assert [(row["rarest action seen"], row["windows"]) for row in rows(out / "by-frequency.csv")] == [
        ("1 or 2", "8")
    ]
    commonest = rows(out / "confusions.csv")[0]
    assert [*commonest.values()][1:6] == ["goal", "pour", "stir $1$", "3", "8"]
    assert (out / "outcomes.png").exists() and (out / "windows.pdf").exists()


def test_chosen_windows_stand_side_by_side(scored, tmp_path):
    lookup = lap_nb.run(dataset="custom", data=tmp_path, method="lookup", out=tmp_path / "lookup")
    frame = lap_nb.diagnose(scored, lookup, windows=["v2:0", "v7"]).tables["windows"].frame
    assert frame[["Window", "Run", "Outcome"]].to_numpy().tolist() == [
        ["v2:0", "theirs", "wrong middle"],
        ["v2:0", "lookup (uses test labels)", "right"],
        ["v7:0", "theirs", "both ends wrong"],
        ["v7:0", "lookup (uses test labels)", "right"],
    ]
    with pytest.raises(lap_nb.LapError, match="Did you mean 'v2:0'"):
        lap_nb.diagnose(scored, windows="v2:1", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_captions_are_shown_and_folds_taken_together(tiny, tmp_path):
    folds = [lap_nb.run(out=tmp_path / f"{k}", method="counts", folds=2, fold=k, **tiny) for k in (1, 2)]
    counts = lap_nb.diagnose(folds).tables["outcomes"].frame
    assert set(counts["run"]) == {"counts"} and counts["windows"].sum() == 48
    lap = lap_nb.run(out=tmp_path / "lap", **tiny)
    first = lap.predictions[0]
    (row,) = lap_nb.diagnose(lap, windows=f"{first['video']}:0").tables["windows"].frame.to_dict("records")
    assert row["Goal's caption"] in lap.captions[0][1]["texts"]


def test_predictions_with_no_dataset_say_what_is_not_known(scored, tmp_path):
    lap_nb.diagnose(scored, out=tmp_path / "out")
    (tmp_path / "bare.json").write_text(json.dumps([{"truth": [0, 1, 2], "plan": [0, 9, 2]}]))
    lap_nb.score(tmp_path / "bare.json", out=tmp_path / "bare")
    diagnosis = lap_nb.diagnose(tmp_path / "bare", out=tmp_path / "out")
    assert not list(tmp_path.glob("out/by-*"))
    assert list(diagnosis.tables) == ["outcomes", "confusions", "windows"]
    assert "does not record how often" in repr(diagnosis)


def test_a_file_of_the_users_is_not_replaced(scored, tmp_path):
    (tmp_path / "outcomes.csv").write_text("mine")
    assert main(["diagnose", str(scored), "--out", str(tmp_path)]) == 1
    assert (tmp_path / "outcomes.csv").read_text() == "mine"
