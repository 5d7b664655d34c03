"""Two CPU processes on the loopback interface train the same models as one."""

import multiprocessing
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from children import BRIEF, Child, before_call, caption_in_fours, finish, needs_fork, results, send
from filmed import write_filmed
from published_models import write_lavila, write_llava, write_tokenizer
from tiny import as_arguments

import lap_nb
from lap_nb.cli import commands
from lap_nb.core import training
from lap_nb.core.device import Team, current_team
from lap_nb.core.training import Schedule, TrainingState
from lap_nb.core.weights import load_tensors
from lap_nb.lap.captioner.from_features import FeatureCaptioner

pytestmark = needs_fork
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def pair(out, options, prepare=lambda rank: None):
    """The status and output of two processes that are given what a launcher would give them."""
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}

    def join(rank):
        os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))
        torch.cuda.is_available = lambda: False
        current_team.cache_clear()
        prepare(rank)

    children = [Child(out, options, lambda rank=rank: join(rank)) for rank in range(2)]
    return tuple(zip(*(child.wait() for child in children), strict=True))


@pytest.fixture
def options(tiny, tmp_path):
    return tiny | BRIEF | {"device": "cpu", "cache": tmp_path / "cache"}


def alone(options, folder):
    finish(folder / "alone", options | {"cache": folder / "own-cache"})
    return results(folder / "alone")


def assert_each_window_once(folder):
    run = lap_nb.open_run(folder)
    windows = [(record["video"], record["first_step"]) for record in run.predictions]
    assert windows == [(f"v{video}", first) for video in range(20, 24) for first in (0, 1)]
    assert run.metrics["hardware"]["processes"] == 2


def test_accelerate_launch(options, tmp_path):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "--module", "lap_nb"]
    options |= {"method": "pdpp"}
    command = [*launcher, "run", "--out", str(tmp_path / "team"), *as_arguments(options)]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved in") == done.stderr.count("Training the planner on") == 1
    assert_each_window_once(tmp_path / "team")
    assert results(tmp_path / "team") == alone(options, tmp_path)


@pytest.mark.parametrize(
    "variant",
    [
        {"method": "lap-fused", "captioner_batch": 9},
        {"method": "hsr"},
        {"method": "lap-oracle", "preset": "paper", "shards": 2, "diffusion_steps": 4, "planner_warmup": 2},
    ],
    ids=["captioner and mlp", "hsr", "unet"],
)
def test_two_processes_reach_the_weights_of_one(variant, options, tmp_path):
    statuses, said = pair(tmp_path / "team", options | variant)
    assert statuses == (0, 0) and said[1] == "", said
    assert_each_window_once(tmp_path / "team")
    assert results(tmp_path / "team") == alone(options | variant, tmp_path)


def test_each_process_captions_half_of_the_clips(options, tmp_path):
    both_at_work = multiprocessing.get_context("fork").Barrier(2, timeout=120)

    def note(captioner, clips, *rest):
        print("Captioning", len(clips))
        return True

    def prepare(rank):
        caption_in_fours()
        before_call(FeatureCaptioner, "caption", lambda *arguments: both_at_work.wait(), when=note)

    statuses, said = pair(tmp_path / "team", options, prepare)
    assert statuses == (0, 0) and [text.count("Captioning 4") for text in said] == [2, 2], said
    assert_each_window_once(tmp_path / "team")


def test_a_device_that_the_process_was_not_given_is_refused():
    team = Team(1, 2, SimpleNamespace(device=torch.device("cuda:1")))
    for device in map(torch.device, ("cpu", "cuda:0")):
        with (
            pytest.raises(lap_nb.LapError, match="is not the cuda:1"),
            team.pooled(torch.nn.Identity(), device),
        ):
            pass


@pytest.mark.parametrize("kind", ["lavila", "hub"])
def test_captioners_that_read_pixels_do_too(kind, options, tmp_path):
    options |= write_filmed(tmp_path) | {"captioner_steps": 2, "captioner_batch": 3, "captioner_frames": 2}
    if kind == "lavila":
        write_tokenizer(tmp_path / "tokenizer")
        model = write_lavila(tmp_path / "narrator.pth", vocabulary=257)
        options["decoder"] = tmp_path / "tokenizer"
    else:
        pytest.importorskip("peft")
        model = write_llava(tmp_path / "llava")
    options["captioner"] = f"{kind}:{model}"
    statuses, said = pair(tmp_path / "team", options)
    assert statuses == (0, 0), said
    assert results(tmp_path / "team") == alone(options, tmp_path)


@pytest.mark.parametrize("shards", [2, 3])
def test_shards_may_touch_different_weights_and_terms(shards, options, tmp_path):
    def run(out, **settings):
        torch.manual_seed(0)
        model = torch.nn.ParameterList([torch.randn(size, 2) for size in (2, 3, 4, 5)])

        def loss(indices, step):
            return {f"term {int(indices)}": model[int(indices)].square().sum()}

        out.mkdir(exist_ok=True)
        schedule = Schedule(3, shards, 0.1, weight_decay=0.5, clip_norm=1, shards=shards)
        print(sorted(training.train(model, loss, shards, schedule, name="toy", folder=out)[-1].items()))

    statuses, said = pair(tmp_path / "team", options, lambda rank: setattr(commands, "run", run))
    assert statuses == (0, 0), said
    assert said[0] == said[1] == finish(tmp_path / "alone", options, lambda: setattr(commands, "run", run))
    team, one = (load_tensors(tmp_path / name / "weights.safetensors") for name in ("team", "alone"))
    torch.testing.assert_close(team, one, rtol=0, atol=0)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_stops_and_both_resume(victim, options, tmp_path):
    def prepare(rank):
        training.CHECKPOINT_SECONDS = 0
        if rank == victim:
            before_call(TrainingState, "advance", send(9), count=6)

    options |= {"method": "lap-vo"}
    statuses, said = pair(tmp_path / "team", options, prepare)
    assert (statuses[victim], statuses[1 - victim]) == (-9, 1)
    statuses, said = pair(tmp_path / "team", options)
    assert statuses == (0, 0) and "Resuming the planner at step 5 of 12" in said[0]
    assert results(tmp_path / "team") == alone(options, tmp_path)


def test_a_refusal_that_only_the_leader_sees_stops_both(options, tmp_path):
    finish(tmp_path / "run", options | {"method": "lookup"})
    statuses, said = pair(tmp_path / "run", options | {"method": "lap-vo"})
    assert statuses == (1, 1) and "holds a finished run" in said[0]
    assert "Another process stopped" in said[1] and "Traceback" not in said[1]
