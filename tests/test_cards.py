"""What would go wrong on a GPU: idle waits, rounding, lost updates, full memory and a change of card."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from children import BRIEF
from published_models import write_llava

import lap_nb
from lap_nb.benchmarks import transfers
from lap_nb.benchmarks.pretend_device import DEVICE, PretendDevice
from lap_nb.core import device as devices
from lap_nb.core import training
from lap_nb.core.device import CPU, Hardware, seeded
from lap_nb.core.training import Schedule, TrainingState, load_checkpoint, save_checkpoint
from lap_nb.lap.captioner import generation, vlm
from lap_nb.lap.captioner.base import CaptionSampling
from lap_nb.lap.captioner.decoder import GatedDecoder
from lap_nb.lap.captioner.from_features import FeatureCaptioner
from lap_nb.lap.planner import model as planning
from lap_nb.lap.planner.denoiser import PlannerConfig, Sampling
from lap_nb.lap.planner.model import PlanDiffusion
from lap_nb.video.clips import Clips, FrameReader

DESCRIPTIONS = [
    f"{verb} the {thing}" for verb in ("Pour", "Stir", "Add") for thing in ("milk", "tea", "milk foam")
]
BFLOAT16, FLOAT16 = Hardware(dtype=torch.bfloat16), Hardware(dtype=torch.float16)


def plain_clips(count):
    readers = [
        FrameReader(str(n), lambda frames, n=n: np.full((frames, 9, 16, 3), 30 * n, np.uint8))
        for n in range(count)
    ]
    return Clips(torch.zeros(count, 1, 0), torch.zeros(count, dtype=torch.bool), tuple(readers))


@pytest.fixture
def captioner():
    with seeded("captioner"):
        captioner = FeatureCaptioner(DESCRIPTIONS, rows=1, width=8)
        clips = Clips(torch.randn(18, 1, 8), torch.zeros(18, dtype=torch.bool))
    captioner.reader.measure(clips, torch.arange(18) % 9)
    return captioner, clips


@pytest.fixture
def llava(tmp_path):
    pytest.importorskip("peft")
    return vlm.load_vlm(str(write_llava(tmp_path)), DESCRIPTIONS[:2], frames=2)


def test_scoring_every_fork_at_once_gives_the_same_likelihoods(captioner, monkeypatch):
    model, clips = captioner
    reached = model.log_likelihoods(clips)
    monkeypatch.setattr(generation, "_FORKS_AT_ONCE", 30)
    with PretendDevice() as device:
        model.to(DEVICE).prefixes()
        device.transfers.clear()
        at_once = model.log_likelihoods(clips, transfers.HARDWARE)
    torch.testing.assert_close(at_once.exp(), reached.exp(), atol=1e-4, rtol=0)
    assert device.transfers["cpu"] == 1 and not torch.allclose(reached[0], reached[1])


def test_a_video_llm_captions_eight_clips_for_little_more_than_one(llava, monkeypatch):
    monkeypatch.setattr(vlm, "_CACHED_TOKENS", 1)  # As for the full-sized model.
    operations, sampling = [], CaptionSampling(captions=4)
    singly = llava.caption(plain_clips(8), sampling).texts
    with PretendDevice() as device:
        llava._move(transfers.HARDWARE)
        for count in (1, 8):
            device.operations = 0
            texts = llava.caption(plain_clips(count), sampling, transfers.HARDWARE).texts
            operations.append(device.operations / count)
    print(operations)
    assert operations[0] >= 4 * operations[1] and texts == singly


def holding(most, function, size):
    """`function`, on a card that is too small for more than `most` items."""

    def limited(*arguments):
        if size(*arguments) > most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return function(*arguments)

    return limited


def test_captions_are_written_in_batches_that_fit(captioner, llava, monkeypatch):
    sampling = CaptionSampling(captions=2)
    cases = [(captioner[0], captioner[1][:7]), (llava, plain_clips(7))]
    roomy = [model.caption(clips, sampling).texts for model, clips in cases]
    monkeypatch.setattr(
        GatedDecoder, "context", holding(2, GatedDecoder.context, lambda _, memory: len(memory))
    )
    monkeypatch.setattr(
        vlm, "_sample", holding(2, vlm._sample, lambda _, prompt, *rest: len(prompt["input_ids"]))
    )
    assert [model.caption(clips, sampling).texts for model, clips in cases] == roomy


def test_the_advice_for_planning_helps(monkeypatch):
    planner, (starts, goals) = (
        PlanDiffusion(PlannerConfig(5, 3, 4, "unet", 16, diffusion_steps=3)),
        torch.randn(2, 9, 4),
    )
    roomy = planner.propose(starts, goals, Sampling(samples=4))
    limited = holding(8, planning._guesses, lambda _, __, known, sampling, ___: len(known) * sampling.samples)
    monkeypatch.setattr(planning, "_guesses", limited)
    with pytest.raises(lap_nb.LapError, match=r"Lower samples\. Or set device=cpu"):
        planner.propose(starts, goals, Sampling(samples=9))
    assert torch.equal(planner.propose(starts, goals, Sampling(samples=4)).plans, roomy.plans)


def test_logits_keep_32_bits_under_bfloat16(captioner, llava):
    decoder, head = captioner[0].decoder, llava.model.get_output_embeddings()
    for logits, width in ((decoder.logits, decoder.width), (head, head.in_features)):
        states = 10 * torch.randn(3, width)
        with BFLOAT16.autocast():
            low = logits(states)
        assert torch.equal(low, logits(states))


def test_a_card_gets_no_tf32_and_no_cudnn_attention():
    code = """
import torch
from types import SimpleNamespace
from lap_nb.core.device import choose_hardware
torch.set_float32_matmul_precision("high")
torch.ones = lambda *size, device: SimpleNamespace(device=torch.device(device))
def switches():
    cuda = torch.backends.cuda
    return cuda.cudnn_sdp_enabled(), torch.backends.cudnn.allow_tf32, cuda.matmul.allow_tf32
choose_hardware("cpu", "fp32")
assert all(switches())
choose_hardware("cuda", "fp32")
assert not any(switches())
assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cudnn.rnn.fp32_precision == "ieee"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def updates(state):
    return {int(moments["step"]) for moments in state.optimizer.state.values()}


def test_float16_skips_none_of_the_first_updates(monkeypatch):
    states, finish = [], TrainingState.finish
    monkeypatch.setattr(TrainingState, "finish", lambda state: states.append(state) or finish(state))
    planner = PlanDiffusion(PlannerConfig(5, 3, 4, "unet", 16, diffusion_steps=3))
    with seeded("windows"):
        planner.fit(*torch.randn(2, 8, 4), torch.randint(5, (8, 3)), Schedule(15, 8, 1e-3), FLOAT16)
    assert updates(states[0]) == {15} and states[0].scaler.get_scale() < 2**16


def test_a_loss_that_no_scale_can_mend_is_still_named():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(lap_nb.LapError, match="NaN or infinite at step 0"):
        training.train(
            model,
            lambda *_: {"error": torch.nan * model.bias.sum()},
            1,
            Schedule(3, 1, 0.1),
            name="line",
            hardware=FLOAT16,
        )


def test_the_scale_settles_again_after_a_card_that_had_none(tmp_path):
    before, after = (
        TrainingState(torch.nn.Linear(1, 1), Schedule(900, 1, 0.1), card) for card in (CPU, FLOAT16)
    )
    before.step = 500
    save_checkpoint(before, tmp_path / "checkpoint")
    load_checkpoint(after, tmp_path / "checkpoint")
    after.scaler.scale(torch.inf * after.model(torch.ones(1)).sum()).backward()
    after.advance()
    assert after.step == 500


@pytest.mark.parametrize("cards", [("fp16", "bf16"), ("bf16", "fp16")])
def test_a_job_resumes_on_another_card(cards, tiny, tmp_path, monkeypatch, capsys):
    options = tiny | BRIEF | {"method": "lap-vo", "precision": "auto", "cache": tmp_path / "cache"}
    advance = TrainingState.advance

    def pre_empted(state):
        if state.step == 7:
            raise KeyboardInterrupt
        advance(state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(devices, "_best_precision", lambda device: cards[0])
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        patch.setattr(TrainingState, "advance", pre_empted)
        lap_nb.run(out=tmp_path / "run", **options)
    monkeypatch.setattr(devices, "_best_precision", lambda device: cards[1])
    run = lap_nb.run(out=tmp_path / "run", **options)
    assert "Resuming the planner at step 7 of 12" in capsys.readouterr().err
    assert any(swap.startswith("precision: mixed") for swap in run.metrics["swaps"])
    lap_nb.run(out=tmp_path / "exact", **options | {"precision": "fp32"})
    assert "Training the planner on cpu in float32" in capsys.readouterr().err
