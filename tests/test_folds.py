"""Folds: who is in which, what they pool into, and 50Salads' own."""

import csv
import re
import shutil

import numpy as np
import pytest
from scipy.io import savemat

import lap_nb
from lap_nb.problem.training_data import with_validation


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def grouped(tiny, tmp_path):
    """The tiny dataset, in which one person made every three videos."""
    folder = shutil.copytree(tiny["data"], tmp_path / "data")
    rows = table(folder / "steps.csv")
    with (folder / "steps.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0].keys() - {"split"}, "group"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | {"group": f"cook {int(row['video'][1:]) // 3}"} for row in rows)
    return folder


def groups_by_split(dataset):
    return [{video.group for video in dataset.split(split)} for split in ("train", "val", "test")]


def test_every_video_is_tested_once_and_a_group_is_never_parted(grouped):
    folds = [lap_nb.load_dataset("custom", grouped, folds=3, fold=fold) for fold in (1, 2, 3)]
    tested = [video.name for dataset in folds for video in dataset.split("test")]
    assert sorted(tested) == sorted(video.name for video in folds[0].videos)
    for dataset in (*(with_validation(each, 0) for each in folds), lap_nb.load_dataset("custom", grouped)):
        splits = groups_by_split(dataset)
        assert all(splits) and sum(map(len, splits)) == len(set.union(*splits))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fold": 2}, "as in folds=5"),
        ({"folds": 3, "fold": 4}, "Give 1 to 3"),
        ({"folds": 3, "fold": 0}, "cannot be 0"),
        ({"folds": 50}, "only . videos or groups"),
    ],
)
def test_a_fold_that_does_not_exist_is_refused(given, message, grouped):
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.load_dataset("custom", grouped, **given)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a,Ann,\nb,,", "'b' has no group"), ("a,Ann,\nb,Ann,\nc,ann,", "is spelt 'Ann' elsewhere")],
)
def test_a_doubtful_group_is_refused(rows, message, tmp_path):
    lines = [f"{row},stir,1,2" for row in rows.split("\n")]
    (tmp_path / "steps.csv").write_text("\n".join(["video,group,split,action,start,end", *lines]))
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.load_dataset("custom", tmp_path)


def test_a_split_column_that_parts_a_group_is_followed_with_a_warning(tmp_path, capsys):
    (tmp_path / "steps.csv").write_text(
        "video,group,split,action,start,end\na,Ann,train,stir,1,2\nb,Ann,test,stir,1,2"
    )
    assert groups_by_split(lap_nb.load_dataset("custom", tmp_path)) == [{"Ann"}, set(), {"Ann"}]
    assert "group 'Ann' is in both train and test" in capsys.readouterr().err


def test_sweep_compare_and_figures_pool_the_folds_alike(grouped, tiny, tmp_path):
    given = tiny | {"data": grouped, "folds": 2}
    swept = lap_nb.sweep(out=tmp_path / "runs", grid={"method": ["lookup"]}, **given)
    metrics = [run.metrics for run in swept.runs.values()]
    windows = sum(each["windows"] for each in metrics)
    mean = sum(each["sr"] * each["windows"] for each in metrics) / windows
    (row,), (cell,) = swept.rows, lap_nb.compare(swept).rows
    assert (row["folds"], row["seeds"], row["windows"], row["sr"]) == (
        "2 folds",
        1,
        windows,
        pytest.approx(mean),
    )
    assert (cell["column"], cell["sr"]) == ("custom, 2 folds, T=3", row["sr"])
    assert lap_nb.compare([*swept.runs.values()][1]).rows[0]["column"] == "custom, only fold 2 of 2, T=3"

    lap_nb.figures(
        out=tmp_path / "out", only="labels,examples,latent_spaces,hidden_ends", quick=True, **given
    )
    assert float(table(tmp_path / "out/custom-labels.csv")[-1]["SR"]) == pytest.approx(mean, abs=1e-3)
    kinds = [
        kind["Window"].partition("like ")[2].split() for kind in table(tmp_path / "out/custom-examples.csv")
    ]
    assert sum(int(words[0]) for words in kinds) == windows
    assert "all 2 folds pooled" in (tmp_path / "out/custom-labels.md").read_text(encoding="utf-8")


def test_folds_of_different_data_are_not_pooled(grouped, tmp_path):
    given = {"dataset": "custom", "data": grouped, "method": "lookup", "folds": 2}
    first = lap_nb.run(out=tmp_path / "1", **given)
    np.save(grouped / "features/v20.npy", 2 * np.load(grouped / "features/v20.npy"))
    rows = lap_nb.compare(first, lap_nb.run(out=tmp_path / "2", fold=2, **given)).rows
    assert [row["folds"] for row in rows] == ["only fold 1 of 2", "only fold 2 of 2"]


@pytest.fixture
def salads(tmp_path):
    """Made-up files in 50Salads' layout. The last column of a fold's features is that fold's number."""
    names, random = [f"{cook:02}-{take}" for cook in range(1, 6) for take in (1, 2)], np.random.default_rng(0)
    labels = np.repeat([0, 9, 16, 5, 13, 17, 0], 18)
    for fold in range(1, 6):
        splits = tmp_path / f"data/splits/50Salads/Split_{fold}"
        features = tmp_path / f"data/features/50Salads/SpatialCNN_mid/Split_{fold}"
        splits.mkdir(parents=True), features.mkdir(parents=True)
        test = names[2 * fold - 2 : 2 * fold]
        (splits / "test.txt").write_text("\n".join(test))
        (splits / "train.txt").write_text("\n".join(name for name in names if name not in test))
        for name in names:
            rows = np.c_[np.eye(18)[labels] + random.normal(0, 0.1, (len(labels), 18)), [fold] * len(labels)]
            savemat(features / f"rgb-{name}.avi.mat", {"A": rows, "X": rows[:, :18], "Y": labels[:, None]})
    return tmp_path / "data"


def test_each_fold_of_50salads_has_its_own_features(salads):
    for fold in range(1, 6):
        dataset = lap_nb.load_dataset("50salads", salads, fold=fold)
        assert groups_by_split(dataset)[2] == {f"{fold:02}"}
        assert {video.features()[0, -1] for video in dataset.videos} == {fold}
    first, *_ = dataset.videos[0].steps
    assert (dataset.actions[first.action].name, first.start, first.end) == ("cut tomato", 6, 12)
    assert dataset.videos[0].features().shape == (42, 19)
    first_folds = salads / "features/50Salads/SpatialCNN_mid/Split_1"
    assert lap_nb.load_dataset("50salads", salads, features=first_folds).caveats == dataset.caveats != []
    with pytest.raises(lap_nb.LapError, match="trained on this fold's test videos"):
        lap_nb.load_dataset("50salads", salads, fold=2, features=first_folds)
    for other in ({"folds": 3}, {"split_file": salads / "splits/50Salads/Split_2/train.txt"}):
        with pytest.raises(lap_nb.LapError, match="Leave it out"):
            lap_nb.load_dataset("50salads", salads, **other)


def test_50salads_runs_pool_with_their_caveat_and_plan_from_its_files(salads, tmp_path):
    given = {"dataset": "50salads", "data": salads, "method": "counts"}
    runs = [lap_nb.run(out=tmp_path / str(fold), fold=fold, **given) for fold in range(1, 6)]
    comparison = lap_nb.compare(runs)
    assert [(row["column"], row["windows"], row["sr"]) for row in comparison.rows] == [
        ("50salads, 5 folds, T=3", 30, 100)
    ]
    others = [lap_nb.run(out=tmp_path / f"l{k}", fold=k, **given | {"method": "lookup"}) for k in (2, 1)]
    assert "not their features" not in repr(lap_nb.compare(runs[:2], others))
    assert "fold 1 of 5" in runs[0].title and "far easier than test videos" in repr(comparison)
    file = salads / "features/50Salads/SpatialCNN_mid/Split_1/rgb-01-1.avi.mat"
    assert runs[0].features(file).shape == (42, 19)
    assert lap_nb.plan(runs[0], file, file).recognised == ["unknown"] * 2, "It begins and ends with no step"


def test_one_training_group_is_enough(grouped, tmp_path):
    text = (grouped / "steps.csv").read_text()
    (grouped / "steps.csv").write_text(re.sub(r"cook (\d)", lambda cook: f"cook {int(cook[1]) % 2}", text))
    run = lap_nb.run(out=tmp_path / "run", dataset="custom", data=grouped, method="counts", folds=2)
    assert run.metrics["start_accuracy"] == 100


def test_a_given_task_that_a_fold_never_trains_on_is_refused_before_training(tmp_path):
    rows = [
        f"{video},{video[0]},{action},{n},{n + 1}"
        for video in ("a1", "a2", "a3", "b1")
        for n, action in enumerate("xyz")
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["video,task,action,start,end", *rows]))
    given = {"dataset": "custom", "data": tmp_path, "method": "counts", "recogniser": "truth", "folds": 2}
    with pytest.raises(lap_nb.LapError, match="task 'b': is to be given, but has neither"):
        lap_nb.run(out=tmp_path / "run", fold=2, give_task=True, **given)
