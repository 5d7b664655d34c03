"""The readers on the published files. These skip unless the data lies beside the checkout."""

import json
import math
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from lap_nb.core.pickles import load_pickle
from lap_nb.datasets.readers import read_benchmark
from lap_nb.problem.dataset import Action
from lap_nb.problem.windows import make_windows
from lap_nb.video.features import read_features

DATA = Path(__file__).parents[2] / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the published data in ../shared/data")


@cache
def benchmark(name):
    return read_benchmark(name, DATA / name)


@pytest.mark.parametrize(
    ("name", "count", "absent"), [("niv", 270, 0), ("crosstask", 4583, 8), ("coin", 6379, 13)]
)
def test_windows_equal_the_published_ones(name, count, absent):
    entries = [
        entry["id"] for entry in json.loads((DATA / f"published_windows/{name}_test_3.json").read_text())
    ]
    names = [entry.get("vid") or Path(entry["feature"]).stem for entry in entries]
    listed, videos = set(names), benchmark(name).split("test")
    windows = make_windows([video for video in videos if video.name in listed], 3)
    assert (len(windows), len(videos) - len(listed)) == (count, absent)
    assert [window.video.name for window in windows] == names
    last_rows = defaultdict(int)
    for video, entry in zip(names, entries, strict=True):
        last_rows[video] = max(last_rows[video], *(end for _, end, _ in entry["legal_range"]))
    for window, entry in zip(windows, entries, strict=True):
        # The published ends are capped at the last row of features, which we can only infer.
        steps, cap = [window.video.steps[index] for index in window.steps], last_rows[window.video.name]
        # This one video's table runs slower than the pickle that the published windows came from.
        rate = 24 / 25 if window.video.name == "repot_0004" else 1
        ours = [[math.floor(s.start * rate), min(math.ceil(s.end * rate), cap), s.action] for s in steps]
        assert ours == entry["legal_range"]


@pytest.mark.parametrize(
    ("name", "actions", "counts"),
    [
        ("niv", 48, [270, 229]),
        ("coin", 778, [6397, 5035]),
        ("crosstask", 105, [4619, 3929, 3316, 2820]),
        ("captaincook4d", 350, [1324, 1215]),
    ],
)
def test_window_counts(name, actions, counts):
    dataset = benchmark(name)
    assert len(dataset.actions) == actions
    assert [len(make_windows(dataset.split("test"), 3 + n)) for n in range(len(counts))] == counts


def test_both_crosstask_vocabularies_name_the_same_steps():
    shared, apart = benchmark("crosstask"), read_benchmark("crosstask", DATA, vocabulary=133)
    assert len(set(apart.actions)) == 133
    for video, twin in zip(shared.videos, apart.videos, strict=True):
        expected = [(shared.actions[step.action].name, video.task) for step in video.steps]
        assert [(apart.actions[s.action].name, apart.actions[s.action].task) for s in twin.steps] == expected


def test_nivs_actions_are_those_of_the_published_taxonomy():
    tasks = json.loads((DATA / "niv/niv_taxonomy.json").read_text(encoding="utf-8"))
    published = {
        int(number): Action(name.strip(), task.split("_", 1)[-1])
        for task, names in tasks.items()
        for number, name in names.items()
    }
    assert dict(enumerate(benchmark("niv").actions)) == published


def test_coins_actions_are_those_of_the_published_taxonomy():
    sheet = openpyxl.load_workbook(DATA / "coin/taxonomy.xlsx")["target_action_mapping"]
    published = {
        int(number) - 1: Action(name.strip(), task.strip(), description=name.strip())
        for _, task, number, name in sheet.iter_rows(min_row=2, max_col=4, values_only=True)
        if name
    }
    assert dict(enumerate(benchmark("coin").actions)) == published


def test_each_captaincook4d_step_has_its_own_vector():
    dataset = benchmark("captaincook4d")
    assert Counter(video.split for video in dataset.videos) == {"train": 212, "val": 62, "test": 109}
    assert dataset.notes["left_out"] == {"no step vectors": ["12_6"]}
    entries = load_pickle(DATA / "captaincook4d/step_embeddings_gt.pkl")["data"]
    for video in dataset.videos:
        infos, vectors = entries[video.name]["step_info"], entries[video.name]["step_embeddings"]
        by_time = {
            (info["start_time"], info["end_time"]): row for info, row in zip(infos, vectors, strict=True)
        }
        assert np.array_equal(video.step_features, [by_time[step.start, step.end] for step in video.steps])
        assert [step.start for step in video.steps] == sorted(info["start_time"] for info in infos)


def test_captaincook4d_per_second():
    dataset = read_benchmark("captaincook4d", DATA / "captaincook4d", per_second=True)
    assert (len(dataset.videos), dataset.actions) == (43, benchmark("captaincook4d").actions)
    assert all(video.feature_file.name.startswith(f"{video.name}_360p") for video in dataset.videos)
    assert all(video.step_features is None for video in dataset.videos)
    assert read_features(dataset.videos[0].feature_file).shape[1] == 768
