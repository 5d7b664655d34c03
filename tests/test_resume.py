"""A run that is killed or interrupted at any stage continues, says so, and ends as an unbroken one does."""

import signal
from functools import partial
from pathlib import Path

import pytest
from children import BRIEF, Child, before_call, caption_in_fours, finish, needs_fork, results, send
from filmed import write_filmed

from lap_nb.baselines.pdpp import TaskClassifier
from lap_nb.core import cache, training, weights
from lap_nb.core.training import TrainingState
from lap_nb.hsr.model import Hsr
from lap_nb.lap.captioner.from_features import FeatureCaptioner
from lap_nb.lap.planner.model import PlanDiffusion
from lap_nb.problem import pair_search, text_encoders
from lap_nb.runs import runner, saving
from lap_nb.video import frame_cache

pytestmark = needs_fork


def save_often():
    """Checkpoint after every step, frame and four clips, so that tiny stages have a middle."""
    training.CHECKPOINT_SECONDS = frame_cache.SAVE_SECONDS = 0
    caption_in_fours()


def at_call(owner, name, **options):
    return partial(before_call, owner, name, **options)


def at_step(kind, step):
    def there(state):
        return state.step == step and any(isinstance(part, kind) for part in state.model.modules())

    return at_call(TrainingState, "advance", when=there)


def halfway_through_a_checkpoint(stop):
    def write_half(tensors, path):
        Path(path).write_bytes(b"half")
        stop()

    before_call(weights, "save_file", write_half, when=lambda tensors, path: tensors.get("count/step") == 7)


def sealing(stage):
    return at_call(cache, "write_document", when=lambda path, *rest: path.parents[1].name == stage)


def writing(name):
    return at_call(saving, "write_document", when=lambda path, *rest: path.name == name)


# For each run, the places where it is stopped in turn, and what the next attempt must then say.
ORDEALS = {
    "lap": [
        (at_step(FeatureCaptioner, 0), "Resuming the captioner at step 0"),
        (at_step(FeatureCaptioner, 3), "Resuming the captioner at step 3 of 8"),
        (halfway_through_a_checkpoint, "Resuming the captioner at step 6 of 8"),
        (at_call(text_encoders, "embed_texts"), "Resuming the embeddings at step 0"),
        (at_step(PlanDiffusion, 11), "Resuming the planner at step 11 of 12"),
        (sealing("planner"), "Resuming the planner at step 12 of 12"),
        (at_call(runner, "seal"), "Resuming the run"),
        (at_call(FeatureCaptioner, "caption", count=3), "Resuming the captions at clip 8 of 16"),
        (at_call(PlanDiffusion, "propose"), "Resuming the run"),
        (writing("actions.json"), "Resuming at the last step, which is saving"),
        (writing("metrics.json"), "Resuming at the last step, which is saving"),
    ],
    "lap-fused": [
        (at_call(pair_search, "learn_pair_prior"), "Resuming the run"),
        (at_call(FeatureCaptioner, "log_likelihoods", count=2), "Resuming the likelihoods at clip 4 of 16"),
        (at_call(pair_search, "fit_evidence_weights"), "Resuming the run"),
    ],
    "hsr": [
        (at_call(text_encoders, "embed_texts"), "Resuming the states at step 0"),
        (at_step(Hsr, 4), "Resuming the HSR planner at step 4 of 6"),
    ],
    "pdpp": [
        (at_call(frame_cache, "_save", count=7), "Resuming the frame encoding at frame 6 of"),
        (at_step(TaskClassifier, 5), "Resuming the task classifier at step 5 of 12"),
        (at_step(PlanDiffusion, 5), "Resuming the planner at step 5 of 12"),
    ],
}


@pytest.fixture(scope="module", params=ORDEALS)
def unbroken(request, tiny, tmp_path_factory):
    """A method's settings, and its results when nothing stops it. `pdpp` works from video files."""
    folder = tmp_path_factory.mktemp("unbroken")
    options = tiny | BRIEF | {"method": request.param, "device": "cpu", "cache": folder / "cache"}
    options |= write_filmed(folder) if request.param == "pdpp" else {}
    assert "Resuming" not in finish(folder / "run", options, save_often)
    return options, results(folder / "run")


@pytest.mark.parametrize(("number", "status"), [(9, -9), (signal.SIGINT, 130)], ids=["kill", "interrupt"])
def test_a_run_stopped_at_every_stage_ends_the_same(unbroken, number, status, tmp_path):
    options, expected = unbroken
    options, out, promised = options | {"cache": tmp_path / "cache"}, tmp_path / "run", ""
    for place, message in ORDEALS[options["method"]]:
        ended, said = Child(out, options, lambda place=place: (save_often(), place(send(number)))).wait()
        assert (ended, promised in said) == (status, True), f"Before {message!r}:\n{said}"
        assert "Traceback" not in said and not (out / "metrics.json").exists()
        promised = message
    assert promised in finish(out, options, save_often)
    assert results(out) == expected
    assert not [*tmp_path.rglob(".tmp*"), *tmp_path.rglob("checkpoint.*"), *tmp_path.rglob("*.started")]


def test_a_resumed_run_repeats_no_step(tiny, tmp_path):
    options, steps = tiny | BRIEF | {"method": "lap-vo", "cache": tmp_path / "cache"}, tmp_path / "steps"

    def note(state):
        with steps.open("a") as file:
            print(state.step, file=file)
        return False

    Child(tmp_path / "run", options, lambda: (save_often(), at_step(PlanDiffusion, 9)(send(9)))).wait()
    finish(tmp_path / "run", options, lambda: before_call(TrainingState, "advance", None, when=note))
    assert steps.read_text().split() == ["9", "10", "11"]
