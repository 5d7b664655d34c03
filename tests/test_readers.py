"""The benchmark readers on made-up folders, laid out as the peers' scripts leave theirs."""

import json
import pickle

import numpy as np
import pytest

from lap_nb.core.messages import LapError
from lap_nb.datasets.benchmark import Benchmark
from lap_nb.datasets.layouts import BENCHMARKS
from lap_nb.datasets.readers import read_benchmark
from lap_nb.problem.dataset import Action, Dataset, Step, Video
from lap_nb.video.decoding import write_video
from lap_nb.video.features import read_features

IDS = ["aaaaaaaaaaa", "_b_bbbbbbbb", "c-cc_cccccc", "1_ddddddddd", "eeeeeeeeeee", "fffffffffff"]
TRAIN, TEST = IDS[:2], IDS[2:]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def s3d(mark=0, seconds=12, width=4, **labels):
    frames = np.full((seconds, width), mark, np.float32)
    return pickle.dumps({"frames_features": frames, "steps_features": -frames, **labels}, 3)


def crosstask(folder, lists=("train_list.json", "test_list.json")):
    put(folder / "crosstask_release/tasks_primary.txt", "7\r\nTea\r\nurl\r\n2\r\nboil,pour\r\n\r\n")
    for name in IDS:
        put(folder / f"crosstask_release/annotations/7_{name}.csv", "2,5.5,9\n1,1,3\n")
    for file, names in zip(lists, (TRAIN, TEST), strict=True):
        put(folder / file, [{"vid": name, "task": "7", "length": 2} for name in names])
    return folder


def coin(folder, lists=("coin_train_70.json", "coin_test_30.json")):
    steps = [{"id": "2", "segment": [5.5, 9.0]}, {"id": "1", "segment": [1.0, 3.0]}]
    for file, names in zip(lists, (TRAIN, TEST), strict=True):
        put(
            folder / file, [{name: {"class": "Tea", "recipe_type": 7, "annotation": steps}} for name in names]
        )
    return folder


LAYOUTS = {
    "pdpp crosstask": (
        crosstask,
        ("crosstask_release/train_list.json", "crosstask_release/test_list.json"),
        "dataset/crosstask/processed_data/7_{}.npy",
    ),
    "original crosstask": (
        crosstask,
        ("train_list.json", "test_list.json"),
        "dataset/crosstask/crosstask_features/{}.npy",
    ),
    "schema crosstask": (
        crosstask,
        ("pdpp_train_list.json", "pdpp_test_list.json"),
        "data/crosstask_features/processed_data/7_{}.npy",
    ),
    "pdpp coin": (coin, ("coin_train_70.json", "coin_test_30.json"), "dataset/coin/full_npy/Tea_7_{}.npy"),
    "schema coin": (coin, ("coin_train.json", "coin_valid.json"), "data/coin_features/full_npy/{}.npy"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_video_gets_its_own_features_in_every_layout(layout, tmp_path):
    write, lists, pattern = LAYOUTS[layout]
    folder = write(tmp_path / "dataset" / write.__name__, lists)
    for mark, name in enumerate(IDS):
        put(tmp_path / pattern.format(name), s3d(mark))
    for given in (tmp_path, tmp_path / "dataset", folder):
        dataset = read_benchmark(write.__name__, given)
        assert [video.name for video in dataset.split("test")] == TEST
        assert [read_features(video.feature_file)[0, 0] for video in dataset.videos] == list(range(6))
        assert {video.steps for video in dataset.videos} == {(Step(1, 5.5, 9), Step(0, 1, 3))}
        assert "left_out" not in dataset.notes


def test_pdpps_niv_has_its_labels_in_the_pickles(tmp_path):
    folder = tmp_path / "dataset/NIV"
    labels = {"steps_ids": np.array([8, 0]), "steps_starts": ["1.5", "4"], "steps_ends": np.array([3, 6.0])}
    put(folder / "train70.json", [{"feature": "/elsewhere/changing_tire_0001.npy", "task_id": 0}])
    put(folder / "test30.json", [{"feature": f"/elsewhere/changing_tire_000{n}.npy"} for n in (2, 3, 4)])
    for number, content in enumerate([s3d(**labels), s3d(**labels), s3d(**labels)[:-9], s3d()], start=1):
        put(folder / f"processed_data/changing_tire_000{number}.npy", content)
    dataset = read_benchmark("niv", tmp_path)
    (video,) = dataset.split("test")
    assert (video.task, video.steps) == ("Changing a car tire", (Step(8, 1.5, 3), Step(0, 4, 6)))
    assert dataset.actions[8].name == "brake on"
    assert dataset.notes["left_out"] == {
        "cut-off or unreadable feature file": ["changing_tire_0003"],
        "no labelled steps": ["changing_tire_0004"],
    }


def test_unusable_features_are_counted_said_and_listed(tmp_path, capsys):
    crosstask(tmp_path)
    for name, content in zip(IDS, [s3d(), s3d(seconds=4), s3d(), b"", s3d()[:-20]], strict=False):
        put(tmp_path / f"processed_data/7_{name}.npy", content)
    put(tmp_path / f"processed_data/._7_{IDS[5]}.npy", "left by macOS")
    dataset = read_benchmark("crosstask", tmp_path)
    assert [video.name for video in dataset.videos] == IDS[:3]
    assert json.loads(json.dumps(dataset.notes)) == {
        "split": ["train_list.json", "test_list.json"],
        "media": "features",
        "vocabulary": 105,
        "left_out": {
            "empty feature file": [IDS[3]],
            "cut-off or unreadable feature file": [IDS[4]],
            "missing feature file": [IDS[5]],
        },
        "steps_past_the_end": {IDS[1]: 1},
    }
    said = capsys.readouterr().err
    assert "leaving out 3 of 6 videos" in said and "after their video does: 1." in said


def test_s3d_is_preferred_and_kinds_of_feature_are_never_mixed(tmp_path):
    crosstask(tmp_path)
    for name in IDS[:4]:
        put(tmp_path / f"processed_data/7_{name}.npy", s3d())
    for name in IDS:
        put(tmp_path / f"crosstask_features/{name}.npy", s3d(width=9))
    assert len(read_benchmark("crosstask", tmp_path).videos) == 4
    assert len(read_benchmark("crosstask", tmp_path, features="crosstask_features").videos) == 6
    put(tmp_path / f"processed_data/7_{IDS[0]}.npy", s3d(width=9))
    with pytest.raises(LapError, match=f"7_{IDS[0]}.npy: is 9 wide"):
        read_benchmark("crosstask", tmp_path)


def test_a_videos_folder_gives_the_subset_that_is_present(tmp_path):
    coin(tmp_path)
    write_video(tmp_path / "clip.mp4", np.zeros((10, 32, 32, 3), np.uint8), 1)
    clip = (tmp_path / "clip.mp4").read_bytes()
    files = [f"7/{IDS[0]}.mp4", f"{IDS[1]}.mp4.part", f"Tea. Part 2 [{IDS[2]}].MP4", f"{IDS[3]}.mkv"]
    for file, content in zip([*files, f"{IDS[4]}.mp4"], [clip, clip, clip, b"", clip[:99]], strict=True):
        put(tmp_path / "videos" / file, content)
    dataset = read_benchmark("coin", tmp_path)
    assert [video.video_file for video in dataset.videos] == [tmp_path / "videos" / files[n] for n in (0, 2)]
    assert dataset.notes["left_out"] == {
        "missing video file": [IDS[1], IDS[5]],
        "empty video file": [IDS[3]],
        "cut-off or unreadable video file": [IDS[4]],
    }
    for name in IDS:
        put(tmp_path / f"full_npy/{name}.npy", s3d())
    assert len(read_benchmark("coin", tmp_path).videos) == 6
    assert read_benchmark("coin", tmp_path, media="videos") == dataset


@pytest.mark.parametrize("name", ["crosstask", "coin"])
def test_a_plain_split_file_replaces_the_default(name, tmp_path):
    {"crosstask": crosstask, "coin": coin}[name](tmp_path)
    put(tmp_path / "mine.json", {"test": [IDS[0], "unheard-of"], "val": [IDS[1]], "train": [f"{IDS[5]}.mp4"]})
    dataset = read_benchmark(name, tmp_path, split_file="mine.json")
    assert [(video.name, video.split) for video in dataset.videos] == [
        (IDS[5], "train"),
        (IDS[1], "val"),
        (IDS[0], "test"),
    ]
    assert dataset.notes["left_out"] == {"no labelled steps": ["unheard-of"]}


@pytest.mark.parametrize("file", ["cross_task_data_False.json", "cross_task_data_True.json"])
def test_either_of_schemas_split_files_brings_the_other(file, tmp_path):
    crosstask(tmp_path)
    for flag, names in ((False, IDS[1:]), (True, IDS[:1])):
        entries = [{"id": {"vid": name, "feature": "/x/other.npy"}, "instruction_len": 2} for name in names]
        put(tmp_path / f"cross_task_data_{flag}.json", entries)
    dataset = read_benchmark("crosstask", tmp_path, split_file=str(tmp_path / file))
    assert [video.name for video in dataset.split("test")] == IDS[:1]


TABLE = f"crosstask_release/annotations/7_{IDS[0]}.csv"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("test_list.json", '[{"vid": "a', "test_list.json: is not valid JSON"),
        ("test_list.json", [], "test_list.json: .*no list of test videos"),
        ("test_list.json", [3], "test_list.json: .*does not name a video"),
        ("test_list.json", TRAIN, "test_list.json: .*also in train"),
        ("test_list.json", ["unheard-of"], "no usable test video: 1 with no labelled steps"),
        ("train_list.json", {"train": TRAIN, "dev": TEST}, "a split named 'dev'"),
        (TABLE, "1,1,3\n3,4,5\n", "csv, row 2: .*'3' is not a step"),
        (TABLE, "0,1,3\n", "csv, row 1: .*'0' is not a step"),
        (TABLE, "1,nan,3\n", "csv, row 1: .*cannot run from nan"),
        (TABLE, "1,1\n", "csv, row 1: .*a label, a start and an end"),
        (TABLE, " \n1;1;3\n", "csv, row 2: .*with commas"),
        (TABLE, b"\xff\xfe\x00", "csv(, row 1)?: "),
        ("crosstask_release/tasks_primary.txt", "7\nTea\nurl\n2\nboi", "lists 1 steps, not 2"),
        ("crosstask_release/tasks_primary.txt", "8\nTea\nurl\n1\nboil", "has no task 7"),
        ("processed_data/other.npy", "", "processed_data: has no feature file for any video"),
        ("videos/other.mp4", "", "videos: has no file for any video"),
    ],
)
def test_bad_input_names_the_file_and_the_cause(file, content, message, tmp_path):
    put(crosstask(tmp_path) / file, content)
    with pytest.raises(LapError, match=message):
        read_benchmark("crosstask", tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("coin_test_30.json", [{"x": {"annotation": [{"id": "779", "segment": [1, 2]}]}}], "x: .*1 to 778"),
        ("coin_test_30.json", [{"x": {"annotation": [{"id": "1"}]}}], "x: .*'segment' is missing"),
    ],
)
def test_bad_coin_files(file, content, message, tmp_path):
    put(coin(tmp_path) / file, content)
    with pytest.raises(LapError, match=message):
        read_benchmark("coin", tmp_path)


def test_what_is_asked_for_must_be_there(tmp_path):
    crosstask(tmp_path)
    for options in ({"split_file": "absent.json"}, {"features": "absent"}):
        with pytest.raises(LapError, match="absent"):
            read_benchmark("crosstask", tmp_path, **options)
    with pytest.raises(LapError, match="absent: is not a folder"):
        read_benchmark("crosstask", tmp_path / "absent")
    (tmp_path / "test_list.json").unlink()
    with pytest.raises(LapError, match="test_list.json: cannot be read"):
        read_benchmark("crosstask", tmp_path)


def splits_of(dataset):
    return [[video.name for video in dataset.split(split)] for split in ("train", "val", "test")]


def test_mtid_keeps_its_lists_in_raw(tmp_path):
    crosstask(
        tmp_path / "dataset/crosstask", [f"crosstask_release/raw/{s}_list.json" for s in ("train", "test")]
    )
    coin(tmp_path / "dataset/coin", ("raw/coin_train_70.json", "raw/coin_test_30.json"))
    put(tmp_path / "dataset/coin/coin_test_30.json", [])  # Half a pair gives way to a whole one.
    for name in ("crosstask", "coin"):
        assert splits_of(read_benchmark(name, tmp_path)) == [TRAIN, [], TEST]


@pytest.mark.parametrize("has_features", [True, False])
def test_viterbiplannets_crosstask_has_no_release_folder(has_features, tmp_path, capsys):
    folder = tmp_path / "dataset/CrossTask"
    tasks = {"0_5_Make Toast": {"0": "slice", "1": "pour"}, "1_7_Make Tea": {"2": "boil", "3": "pour"}}
    put(folder / "crosstask_taxonomy_133.json", tasks)
    ranges = [[1, 3, 2], [4, 6, 3], [7, 8, 2], [9, 11, 3]]
    for split, names in (("train", TRAIN), ("test", TEST)):
        put(folder / f"{split}_list.json", [{"vid": name, "task": "7", "length": 4} for name in names])
        windows = [{"id": {"vid": n, "legal_range": ranges[at : at + 3]}} for n in names for at in (0, 1)]
        put(folder / f"{split}_list_3_133.json", windows)
    for name in IDS if has_features else ():
        labels = s3d(cls=7, steps_ids=[1, 2, 1, 2], start=[1, 4, 7, 9], end=[3, 6, 8, 11])
        put(folder / f"crosstask_features/processed_data/7_{name}.npy", labels)
    dataset = read_benchmark("crosstask", tmp_path)
    expected = ("Make Tea", (Step(2, 1, 3), Step(1, 4, 6), Step(2, 7, 8), Step(1, 9, 11)))
    assert [(video.task, video.steps) for video in dataset.videos] == [expected] * 6
    assert ("from lists of windows" in capsys.readouterr().err) != has_features


def test_a_clone_of_captaincook4ds_annotations(tmp_path):
    step = {"step_id": 4, "start_time": 1, "end_time": 3, "description": "Boil-Boil water"}
    recordings = {name: {"activity_name": "Tea", "steps": [step]} for name in "abc"}
    put(tmp_path / "annotation_json/complete_step_annotations.json", recordings)
    split = {"train": ["a"], "val": ["b"], "test": ["c"]}
    put(tmp_path / "data_splits/recordings_data_split_combined.json", split)
    assert splits_of(read_benchmark("captaincook4d", tmp_path)) == [["a"], ["b"], ["c"]]


def test_coin_json_alone_says_that_its_split_is_not_pdpps(tmp_path, capsys):
    record = {"class": "Tea", "annotation": [{"id": "2", "segment": [5.5, 9.0]}]}
    subsets = {"a": "training", "b": "testing", "c": "training"}
    file = put(tmp_path / "COIN.json", {"database": {n: record | {"subset": s} for n, s in subsets.items()}})
    for given in (tmp_path, file):
        dataset = read_benchmark("coin", given)
        assert splits_of(dataset) == [["a", "c"], [], ["b"]]
        assert "not PDPP's split" in dataset.notes["split_note"] in capsys.readouterr().err


@pytest.mark.parametrize("given", ["train", "validation", "test"])
def test_a_split_of_text_files(given, tmp_path):
    crosstask(tmp_path)
    for split, names in (("train", IDS[:3]), ("validation", IDS[3:4]), ("test", IDS[4:])):
        put(tmp_path / f"lists/{split}_ids.txt", ("\r\n".join(names) + " \r\n\r\n").encode("utf-16"))
    dataset = read_benchmark("crosstask", tmp_path, split_file=f"lists/{given}_ids.txt")
    assert splits_of(dataset) == [IDS[:3], IDS[3:4], IDS[4:]]


def test_a_benchmarks_features_must_fit_too(tmp_path):
    crosstask(tmp_path)
    for name in IDS:
        put(tmp_path / f"features/{name}_s3d.npy", s3d(seconds=80))
    with pytest.raises(LapError, match="far longer.*feature_rate=8"):
        read_benchmark("crosstask", tmp_path)
    assert read_benchmark("crosstask", tmp_path, feature_rate=8).videos[0].features().shape == (10, 4)


def test_a_new_benchmark_needs_only_its_record(tmp_path, monkeypatch):
    def read(layout):
        videos = (Video(name, "", split, (Step(0, 1, 2),)) for name, split in layout.splits.items())
        return Dataset("mine", (Action("fold"),), tuple(videos))

    monkeypatch.setitem(BENCHMARKS, "mine", Benchmark("mine", read, ("labels",), (("split.json",),)))
    put(tmp_path / "Mine/split.json", {"train": ["a", "gone"], "test": ["b"]})
    for name in "ab":
        put(tmp_path / f"Mine/features/{name}.npy", s3d())
    assert splits_of(read_benchmark("mine", tmp_path)) == [["a"], [], ["b"]]
