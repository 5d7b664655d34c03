"""Full disks, damaged files, rivals and changed inputs get a message or a repair, never a wrong result."""

import json
import multiprocessing
import shutil

import numpy as np
import pytest
import torch
from children import BRIEF, Child, before_call, finish, needs_fork, results, send
from tiny import ACTIONS

import lap_nb
from lap_nb.core import training
from lap_nb.core.training import Schedule, TrainingState
from lap_nb.lap.planner.model import PlanDiffusion
from lap_nb.runs import runner

pytestmark = needs_fork


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    """The folder of a `lap` run and its cache, to which nothing has happened."""
    folder = tmp_path_factory.mktemp("sound")
    finish(folder / "run", tiny | BRIEF | {"device": "cpu", "cache": folder / "cache"})
    return folder


@pytest.fixture
def cold(tiny, tmp_path):
    return tiny | BRIEF | {"device": "cpu", "cache": tmp_path / "cache"}


@pytest.fixture
def warm(cold, sound):
    shutil.copytree(sound / "cache", cold["cache"])
    return cold


def limit_files_to(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def stop_training_at(step):
    training.CHECKPOINT_SECONDS = 0
    before_call(TrainingState, "advance", send(9), count=step + 1)


def test_a_full_disk_gives_one_message_and_loses_nothing(cold, sound, tmp_path):
    def in_a_checkpoint():
        training.CHECKPOINT_SECONDS = 0
        before_call(TrainingState, "advance", lambda state: limit_files_to(4000), count=3)

    def in_saving():
        before_call(runner, "save_parts", lambda *given: limit_files_to(4000))

    for prepare, file in [
        (lambda: limit_files_to(1000), str(tmp_path / "cache" / "captioner")),
        (in_a_checkpoint, "checkpoint.safetensors"),
        (in_saving, str(tmp_path / "run")),
    ]:
        status, said = Child(tmp_path / "run", cold, prepare).wait()
        message = said.splitlines()[-1]
        assert status == 1 and file in message and "Free some space" in message and "Traceback" not in said
        assert not [*tmp_path.rglob(".tmp*"), *tmp_path.rglob("metrics.json")]
    assert "Resuming the captioner at step 2 of 8" in said
    finish(tmp_path / "run", cold)
    assert results(tmp_path / "run") == results(sound / "run")


@pytest.mark.parametrize(
    "pattern", ["*/*/*.safetensors", "planner/*/stage.json", "planner/*/config.json", "captions/*/*.json"]
)
def test_cut_off_cache_files_are_rebuilt(pattern, warm, sound, tmp_path):
    damaged = list(warm["cache"].glob(pattern))
    for path in damaged:
        cut_off(path)
    assert finish(tmp_path / "run", warm).count("Rebuilding") == len(damaged) > 0
    assert results(tmp_path / "run") == results(sound / "run")


def test_a_cut_off_checkpoint_costs_only_time(cold, sound, tmp_path):
    Child(tmp_path / "run", cold, lambda: stop_training_at(5)).wait()
    cut_off(next(tmp_path.rglob("checkpoint.safetensors")))
    assert "Training the captioner from the start" in finish(tmp_path / "run", cold)
    assert results(tmp_path / "run") == results(sound / "run")
    assert len(list((tmp_path / "run" / "model" / "captioner").glob("events.*"))) == 1


def test_runs_that_share_a_cache_train_each_stage_once(cold, sound, tmp_path):
    together = multiprocessing.get_context("fork").Barrier(3)
    rivals = [Child(tmp_path / out, cold, together.wait) for out in ("a", "b", "b")]
    statuses, said = zip(*(rival.wait() for rival in rivals), strict=True)
    assert statuses == (0, 0, 0), said
    for once in ("Training the captioner on", "Training the planner on", "already holds this run"):
        assert "".join(said).count(once) == 1
    assert results(tmp_path / "a") == results(tmp_path / "b") == results(sound / "run")


def change_features(options, folder):
    path = options["data"] / "features" / "v00.npy"
    np.save(path, np.load(path)[::-1])


def change_test_features(options, folder):
    path = options["data"] / "features" / "v20.npy"
    np.save(path, np.load(path)[::-1])


def change_labels(options, folder):
    path = options["data"] / "steps.csv"
    path.write_text(path.read_text().replace("v00,drink,train,drop teabag", "v00,drink,train,spread jam"))


def change_descriptions(options, folder):
    entries = [{"action": name, "description": f"{name} {'cup ' * n}"} for n, name in enumerate(ACTIONS)]
    options["descriptions"] = folder / "words.json"
    document = {"format": "lap_nb.descriptions", "version": 1, "actions": entries}
    options["descriptions"].write_text(json.dumps(document))


def change_text_encoder(options, folder):
    from safetensors.torch import load_file, save_file

    path = options["text_encoder"] / "model.safetensors"
    save_file({name: 0.5 * value for name, value in load_file(path).items()}, path, {"format": "pt"})


def change_settings(options, folder):
    options |= {"temperature": 2, "planner_lr": 0.02}


@pytest.mark.parametrize(
    "change",
    [
        change_features,
        change_test_features,
        change_labels,
        change_descriptions,
        change_text_encoder,
        change_settings,
    ],
)
def test_a_change_never_gets_a_stale_stage_nor_overwrites_a_run(change, warm, sound, tmp_path):
    options = warm | {name: shutil.copytree(warm[name], tmp_path / name) for name in ("data", "text_encoder")}
    assert "Training" not in finish(tmp_path / "before", options), "Moving files is no change"
    change(options, tmp_path)
    status, said = Child(tmp_path / "before", options).wait()
    assert status == 1 and "holds a finished run with other settings or data" in said
    finish(tmp_path / "after", options)
    finish(tmp_path / "afresh", options | {"cache": tmp_path / "empty"})
    assert results(tmp_path / "after") == results(tmp_path / "afresh")
    assert results(tmp_path / "after") != results(tmp_path / "before") == results(sound / "run")


def test_other_peoples_files_are_not_overwritten(cold, tmp_path):
    for name in ("predictions.jsonl", "metrics.json"):
        (out := tmp_path / name.upper()).mkdir()
        (out / name).write_text("{}")
        with pytest.raises(lap_nb.LapError, match="not from lap_nb|not a lap_nb.run file"):
            lap_nb.run(out=out, method="lookup", **cold)
        assert (out / name).read_text() == "{}"


def test_a_nan_loss_stops_with_advice(cold, tmp_path):
    status, said = Child(tmp_path / "run", cold | {"method": "lap-vo", "planner_lr": 1e30}).wait()
    assert status == 1 and "NaN or infinite at step" in said and "Lower its learning rate" in said
    assert not list(tmp_path.rglob("weights.safetensors"))


def test_a_nan_in_the_last_update_is_not_saved(tmp_path):
    model = torch.nn.Linear(1, 1)

    def loss(indices, step):
        return {"root": (0 * model.weight).sqrt().sum()}  # Zero, with a gradient that is not a number.

    with pytest.raises(lap_nb.LapError, match="the weights became NaN"):
        training.train(model, loss, 1, Schedule(1, 1, 0.1), name="root", folder=tmp_path)
    assert not (tmp_path / "weights.safetensors").exists()


def exhaust_gpu(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("exhaust", [exhaust_gpu, lambda *arguments: torch.empty(2**60, dtype=torch.uint8)])
@pytest.mark.parametrize(
    ("place", "advice"),
    [((TrainingState, "advance"), "Raise shards"), ((PlanDiffusion, "propose"), "test_videos")],
)
def test_running_out_of_memory_stops_with_advice(place, advice, exhaust, cold, tmp_path):
    status, said = Child(tmp_path, cold | {"method": "lap-vo"}, lambda: before_call(*place, exhaust)).wait()
    assert status == 1 and "ran out of memory" in said and advice in said and "Traceback" not in said
    assert ("device=cpu" in said) == (exhaust is exhaust_gpu)


def test_tensorboard_reads_one_whole_curve_from_a_resumed_run(cold, sound, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def curves(run):
        reader = EventAccumulator(str(run / "model" / "captioner")).Reload()
        return {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}

    def log_past_the_checkpoint():
        stop_training_at(6)
        before_call(
            TrainingState, "advance", lambda state: setattr(training, "CHECKPOINT_SECONDS", 1e9), count=4
        )

    Child(tmp_path / "run", cold, log_past_the_checkpoint).wait()
    assert "Resuming the captioner at step 3" in finish(tmp_path / "run", cold)
    assert curves(tmp_path / "run") == curves(sound / "run")
    assert list(range(8)) in [[step for step, _ in curve] for curve in curves(sound / "run").values()]


def test_a_run_records_where_it_came_from(sound, tiny):
    metrics = lap_nb.open_run(sound / "run").metrics
    assert set(metrics["settings"]) == set(lap_nb.Settings.model_fields)
    assert (metrics["settings"]["seed"], metrics["settings"]["data"]) == (0, tiny["data"])
    assert metrics["versions"]["torch"] == torch.__version__
    assert metrics["hardware"]["device"].startswith("cpu in") and metrics["hardware"]["name"]
    assert (metrics["hardware"]["threads"], metrics["hardware"]["processes"]) == (1, 1)
    assert len(metrics["data_fingerprint"]) == len(metrics["files_fingerprint"]) == 24
