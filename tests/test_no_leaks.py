"""A method without labels must not react to test labels, tasks, names or middle frames."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tiny import ACTIONS, SECONDS_A_STEP

import lap_nb
from lap_nb.runs.catalogue import METHODS, default_settings, uses_labels

LABEL_FREE = [name for name in METHODS if not uses_labels(default_settings(name))]


@pytest.fixture(scope="module")
def scrambled(tiny, tmp_path_factory):
    """The tiny dataset with every test label, task and name changed, and noise between the two ends."""
    folder = tmp_path_factory.mktemp("scrambled") / "data"
    shutil.copytree(tiny["data"], folder)
    with (folder / "steps.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    tests = [row for row in rows if row["split"] == "test"]
    random = np.random.default_rng(1)
    for name in sorted({row["video"] for row in tests}):
        features = np.load(path := Path(folder, "features", f"{name}.npy"))
        features[4 : 4 * SECONDS_A_STEP - 3] = random.normal(size=(4 * SECONDS_A_STEP - 7, 16))
        np.save(path.with_stem(f"{name}x"), features)
        path.unlink()
    for row in tests:
        action = ACTIONS[(ACTIONS.index(row["action"]) + random.integers(1, len(ACTIONS))) % len(ACTIONS)]
        row.update(
            action=action, task="snack" if row["task"] == "drink" else "drink", video=f"{row['video']}x"
        )
    with (folder / "steps.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    # A cache of its own, so that nothing can be the same merely by being reused.
    return tiny | {"data": str(folder), "cache": str(folder.parent / "cache")}


def both_runs(method, tiny, scrambled, folder):
    # At T=4 a video is one window, so all but its first and last three seconds are middle frames.
    options = {"clean": tiny, "scrambled": scrambled}
    return [
        lap_nb.run(out=folder / name, method=method, horizon=4, **chosen) for name, chosen in options.items()
    ]


def answers(run):
    return [(record["plan"], record["probability"], record["alternatives"]) for record in run.predictions]


@pytest.mark.parametrize("method", LABEL_FREE)
def test_scrambling_leaves_label_free_plans_unchanged(method, tiny, scrambled, tmp_path):
    clean, changed = both_runs(method, tiny, scrambled, tmp_path)
    assert answers(changed) == answers(clean)
    assert not clean.metrics["uses_test_labels"]
    assert clean.metrics["sr"] >= 75, "A model that ignores its input would pass for the wrong reason"
    assert changed.metrics["sr"] == 0


@pytest.mark.parametrize("method", [name for name in METHODS if name not in LABEL_FREE])
def test_scrambling_changes_the_plans_of_flagged_methods(method, tiny, scrambled, tmp_path):
    clean, changed = both_runs(method, tiny, scrambled, tmp_path)
    assert clean.metrics["uses_test_labels"] and clean.metrics["sr"] >= 75
    assert [r["plan"] for r in changed.predictions] != [r["plan"] for r in clean.predictions]


def relabelled(tiny, folder, *, keep_tasks):
    """The tiny dataset with other test labels and, unless they are given, other tasks. No frame changes."""
    data = shutil.copytree(tiny["data"], folder / "data")
    table = pd.read_csv(data / "steps.csv")
    tests = table["split"] == "test"
    table.loc[tests, "action"] = [ACTIONS[ACTIONS.index(name) - 3] for name in table["action"][tests]]
    if not keep_tasks:
        table.loc[tests, "task"] = table["task"][tests].map({"drink": "snack", "snack": "drink"})
    table.to_csv(data / "steps.csv", index=False)
    return tiny | {"data": str(data)}


QUESTIONS = [
    {"question": "length", "short_videos": "drop"},
    {"question": "next", "horizon": 2},
    {"give_task": True},
    {"unseen_fold": 1, "unseen_videos": 2},
]


@pytest.mark.parametrize(
    "method", [name for name, kind in METHODS.items() if "next" in kind.abilities(default_settings(name))]
)
@pytest.mark.parametrize("question", QUESTIONS, ids=["length", "next", "task", "unseen"])
def test_scrambling_leaves_the_other_questions_unchanged_unless_the_truth_is_given(
    method, question, tiny, tmp_path
):
    scrambled = relabelled(tiny, tmp_path, keep_tasks=question.get("question") != "length")
    for recogniser in ("auto", "truth"):
        clean, changed = (
            lap_nb.run(
                out=tmp_path / f"{recogniser}{n}", method=method, recogniser=recogniser, **data | question
            )
            for n, data in enumerate((tiny, scrambled))
        )
        assert clean.metrics["sr"] >= 40 and clean.metrics["uses_test_labels"] == (recogniser == "truth")
        assert (answers(clean) == answers(changed)) == (recogniser == "auto")
        assert all(text in clean.title for text in clean.metrics["given"])
    assert "true actions given" in clean.metrics["given"]


@pytest.mark.parametrize("history", ["steps", "uncut"])
def test_what_comes_next_is_planned_without_a_frame_of_it(tiny, tmp_path, history):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    for path in data.glob("features/v2[0-3].npy"):  # The test videos, from the end of their first step.
        features = np.load(path)
        features[10:] = np.random.default_rng(2).normal(size=features[10:].shape)
        np.save(path, features)
    asked = {"method": "procedure", "question": "next", "horizon": 3, "history": history}
    clean, cut = (
        lap_nb.run(out=tmp_path / f"{n}", **tiny | asked | {"data": d})
        for n, d in enumerate((tiny["data"], data))
    )
    assert answers(cut) == answers(clean) and [r["first_step"] for r in cut.predictions] == [1] * 4
    assert clean.metrics["sr"] == 100


def test_nothing_of_a_held_out_task_reaches_training(tiny, tmp_path):
    seen = []

    class Spy(lap_nb.Method):
        answers = frozenset({"unseen"})

        def fit(self, data):
            seen.append(
                (Counter((v.task, v.split) for v in data.for_choosing().dataset.videos), data.unseen_tasks)
            )

        def plan(self, starts, goals):
            return [[0, 0, 0]] * len(starts)

    run = lap_nb.run(out=tmp_path / "none", method=Spy, unseen_fold=1, train_videos=3, **tiny)
    lap_nb.run(out=tmp_path / "one", method=Spy, unseen_fold=1, unseen_videos=1, evaluate_on="val", **tiny)
    assert {record["task"] for record in run.predictions} == {"snack"}
    assert seen[0] == ({("drink", "train"): 3, ("drink", "val"): 2}, ("snack",))
    assert seen[1][0] == {("drink", "train"): 8, ("drink", "val"): 2, ("snack", "train"): 1}
    with pytest.raises(lap_nb.LapError, match="cannot be 1 for the method hsr. Use --method procedure"):
        lap_nb.run(out=tmp_path / "hsr", method="hsr", unseen_fold=1, **tiny)


def test_a_method_is_handed_no_test_video(tiny, tmp_path):
    seen = {}

    class Spy(lap_nb.Method):
        def fit(self, data):
            seen["splits"], self.guess = {video.split for video in data.dataset.videos}, data.plans()[0]

        def plan(self, starts, goals):
            seen["fields"], seen["keys"] = set(vars(starts)), starts.keys()
            seen["named"] = starts.named
            return self.guess.expand(len(starts), -1)

    run = lap_nb.run(out=tmp_path, method=Spy, **tiny)
    assert seen["splits"] == {"train", "val"} and seen["fields"] == {
        "features",
        "is_goal",
        "frames",
        "named",
        "spacing",
    }
    assert seen["named"] is None
    assert seen["keys"] == sorted(seen["keys"]), "The windows' order would show which share a video"
    assert (run.metrics["settings"]["method"], run.metrics["sr"]) == ("Spy", 12.5)


def two_kitchens(folder, relabel):
    """Four tasks of which the first is held out, with a test video of each. `relabel` changes one label."""
    rows = ["video,task,split,action,start,end"]
    for task in "abcd":
        for video, split in enumerate(["train", "train", "train", "val", "test"]):
            steps = ["wash hands", *(f"{task}{n}" for n in range(4))]
            if (task, split) == ("b", "test"):
                steps[1] = relabel
            rows += [f"{task}{video},{task},{split},{step},{n},{n + 1}" for n, step in enumerate(steps)]
    folder.mkdir()
    (folder / "steps.csv").write_text("\n".join(rows))
    return {
        "dataset": "custom",
        "data": folder,
        "recogniser": "truth",
        "unseen_fold": 0,
        "out": folder / "run",
    }


@pytest.mark.parametrize("method", ["procedure", "counts"])
def test_a_label_of_an_unscored_test_video_does_not_reach_a_held_out_task(method, tmp_path):
    clean, changed = (lap_nb.run(method=method, **two_kitchens(tmp_path / n, n)) for n in ("b0", "a1"))
    assert answers(clean) == answers(changed)
    planned = {name for record in clean.predictions for name in clean.names(record["plan"])}
    assert {"wash hands", "a1"} <= planned and "unknown" not in planned, "A shared action belongs to it too"


def test_a_method_is_not_told_the_task_of_an_action_by_test_videos(tmp_path):
    seen = []

    class Spy(lap_nb.Method):
        def fit(self, data):
            seen.append(data.dataset.actions)

        def plan(self, starts, goals):
            return [[0, 0, 0]] * len(starts)

        answers = frozenset({"unseen", "named"})

    for name in ("b0", "a1"):
        lap_nb.run(method=Spy, **two_kitchens(tmp_path / name, name))
    assert seen[0] == seen[1] and seen[0][1].task == "a"
