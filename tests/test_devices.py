"""Every path runs on a second device and in half precision, checked without a GPU."""

import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from children import BRIEF
from filmed import write_filmed
from published_models import write_lavila, write_llava, write_milnce, write_tokenizer
from tiny import ACTIONS
from torch.utils._python_dispatch import TorchDispatchMode

import lap_nb
from lap_nb.answering import loading
from lap_nb.baselines.pdpp import TaskClassifier
from lap_nb.benchmarks.pretend_device import DeviceError, PretendDevice, is_there
from lap_nb.core import training
from lap_nb.core.device import _best_device, _best_precision, choose_hardware
from lap_nb.core.training import Schedule, TrainingState
from lap_nb.core.weights import load_tensors
from lap_nb.problem import text_encoders as encoders
from lap_nb.runs.catalogue import METHODS
from lap_nb.video import encoding

PAPER = {
    "preset": "paper",
    "planner_width": 32,
    "planner_batch": 8,
    "planner_warmup": 2,
    "diffusion_steps": 4,
}
PAPER |= {"captioner_steps": 4, "captioner_batch": 4, "captions": 2, "planner_steps": 10}
ON_THE_CPU = ("probe", "lookup", "counts", "procedure")
VARIANTS = {
    **{method: {"method": method} for method in METHODS},
    "paper": PAPER,
    "paper pdpp, ddim": PAPER | {"method": "pdpp", "sampler": "ddim", "sampling_steps": 2},
    "paper marginal": PAPER | {"method": "lap-marginal", "pairs": 2},
    "teacher, captions in": {"forcing": "teacher", "planner_input": "captions", "below_threshold": "random"},
    "sampled mlp": {"method": "lap-oracle", "sampler": "ddpm", "diffusion_steps": 4, "samples": 2},
    "hsr sentences": {"method": "hsr", "hsr_states": "sentences", "hsr_qa": False, "hsr_steps": 2},
    "hsr without states": {"method": "hsr", "hsr_states": "none", "hsr_steps": 2},
}


@pytest.fixture(scope="module")
def brief(tiny, tmp_path_factory):
    return tiny | BRIEF | {"schema_steps": 4, "vpn_steps": 4, "cache": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module", autouse=True)
def forget_pretend_models():
    """On a Mac, later tests would otherwise be handed them as models on the real "mps"."""
    yield
    for loader in (encoders._load, encoding._load, loading._load):
        loader.cache_clear()


# The CPU's own choices for attention and LSTMs, and one that torch registers for MPS from Python.
NOT_CALLED_THERE = ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn", "native_group_norm")
WITHOUT_MPS = set(" ".join(Path(__file__).with_name("without_mps.txt").read_text().splitlines()[2:]).split())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.add(operator.__name__.removesuffix(".default"))
        return operator(*arguments, **options or {})


class OldestMac(PretendDevice):
    """Also refuses the operators that MPS lacks, in the backward pass too."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        before = self.operations
        with Operators() as called:
            result = super().__torch_function__(function, types, arguments, options)
        is_backward = function == torch.Tensor.backward and is_there(arguments[0])
        lacking = [name for name in called.names & WITHOUT_MPS if not name.startswith(NOT_CALLED_THERE)]
        if lacking and (is_backward or self.operations > before):
            raise DeviceError(f"MPS has no {lacking}")
        return result


def there():
    return torch.ones(3, device="mps")


@pytest.mark.parametrize(
    "slip",
    [
        lambda: there() + torch.ones(3),
        lambda: torch.cat([there().softmax(0)[1:], torch.ones(1)]),
        lambda: torch.nn.Linear(3, 1)(there()),
        lambda: torch.nn.Linear(3, 1).to("mps")(torch.ones(3)),
        lambda: torch.ones(3)[there().long()],
        lambda: there().gather(0, torch.tensor([0])),
        lambda: there().__setitem__(torch.tensor([0, 1]), torch.ones(2)),
        lambda: there().numpy(),
        lambda: np.asarray(there()),
        lambda: there().double(),
        lambda: torch.logspace(0, 1, 3, device="mps"),
        lambda: torch.nn.functional.max_pool3d(there().view(1, 1, 1, 3), 1),
        lambda: torch.cdist(*[there()[:, None].requires_grad_()] * 2).sum().backward(),
        lambda: torch.randn(3, device="mps", generator=torch.Generator()),
    ],
)
def test_the_guard_refuses_what_a_device_refuses(slip):
    with OldestMac(), pytest.raises(DeviceError):
        slip()


def test_the_guard_allows_what_a_device_allows():
    with PretendDevice():
        here = torch.arange(3.0)
        moved = (here.to("mps") * torch.tensor(2.0))[torch.tensor([2, 1])]
        assert (here.device.type, moved.device.type) == ("cpu", "mps")
        assert torch.zeros_like(moved).device == torch.ones(1, device=moved.device).device == moved.device
        assert moved.cpu().numpy().tolist() == [4, 2]


def test_a_planted_mix_up_passes_on_the_cpu_and_fails_under_the_guard(brief, tmp_path, monkeypatch):
    def predict(self, pairs, hardware):
        return self.to(hardware.device).eval()(pairs).argmax(1).cpu()  # `pairs` was never moved.

    monkeypatch.setattr(TaskClassifier, "predict", predict)
    lap_nb.run(out=tmp_path / "cpu", method="pdpp", device="cpu", **brief)
    with PretendDevice(), pytest.raises(DeviceError, match="same device"):
        lap_nb.run(out=tmp_path / "device", method="pdpp", device="mps", **brief)


@pytest.mark.parametrize("variant", VARIANTS)
def test_runs_and_plans_on_a_second_device(variant, brief, tmp_path):
    with OldestMac() as device:
        run = lap_nb.run(out=tmp_path, device="mps", **brief | VARIANTS[variant])
        if not run.metrics["uses_test_labels"]:
            features = np.load(Path(brief["data"], "features", "v20.npy"))
            before = device.operations
            answer = lap_nb.plan(run, features[1:4], features[32:35], device="mps")
            # So brief a training may take the ends for two that no plan joins.
            assert answer.plans or (answer.notes and device.operations > before)
    assert (run.metrics["hardware"]["device"], run.metrics["windows"]) == ("mps in float32", 8)
    assert device.operations > 100 or variant in ON_THE_CPU


@pytest.mark.parametrize("models", ["frames", "lavila and milnce", "video llm"])
def test_models_that_read_pixels_run_on_a_second_device(models, brief, tmp_path):
    options = brief | write_filmed(tmp_path) | {"captioner_steps": 2, "captioner_batch": 2, "captions": 2}
    options |= {"method": "lap-marginal", "captioner_frames": 2, "horizon": 4}
    if models == "lavila and milnce":
        write_tokenizer(tmp_path / "tokenizer")
        milnce = f"milnce:{write_milnce(tmp_path / 'milnce', ACTIONS)}"
        narrator = f"lavila:{write_lavila(tmp_path / 'narrator.pth', vocabulary=257)}"
        options |= PAPER | {"method": "lap", "captioner": narrator, "decoder": tmp_path / "tokenizer"}
        options |= {"text_encoder": milnce}
    elif models == "video llm":
        pytest.importorskip("peft")
        options["captioner"] = f"hub:{write_llava(tmp_path / 'llava')}"
    with OldestMac() as device:
        assert lap_nb.run(out=tmp_path / "run", device="mps", **options).metrics["windows"] == 1
    assert device.operations > 100


def test_s3d_runs_on_a_second_device(tmp_path):
    from lap_nb.pretrained.milnce import load_s3d_encoder

    video, folder = (
        Path(write_filmed(tmp_path)["data"], "videos", "v0.mp4"),
        write_milnce(tmp_path / "milnce"),
    )
    with OldestMac() as device:
        (features,) = load_s3d_encoder(folder, choose_hardware("mps")).encode([(video, [1])])
    assert features.shape == (512,) and device.operations > 100


def line_on_the_device(loss_at, steps, folder=None):
    """Train one weight, whose loss at each step is `loss_at(weight, step)`."""
    model = torch.nn.Linear(1, 1, bias=False)

    def loss(indices, step):
        return {"error": loss_at(model.weight.sum(), step)}

    with PretendDevice():
        options = {"name": "line", "hardware": choose_hardware("mps"), "folder": folder}
        return training.train(model, loss, 1, Schedule(steps, 1, 0.1), **options)


@pytest.fixture
def ten_steps_a_second(monkeypatch):
    """A clock for the training loop that only its steps move."""
    clock, advance = SimpleNamespace(time=time.time, steps=0), TrainingState.advance
    clock.monotonic = clock.perf_counter = lambda: clock.steps * 0.099

    def tick(state):
        clock.steps += 1
        advance(state)

    monkeypatch.setattr(TrainingState, "advance", tick)
    monkeypatch.setattr(training, "time", clock)


def test_a_device_is_asked_for_its_losses_once_a_second(ten_steps_a_second, monkeypatch):
    read, lengths = training._read, []
    monkeypatch.setattr(
        training, "_read", lambda steps, team: lengths.append(len(steps)) or read(steps, team)
    )
    history = line_on_the_device(lambda weight, step: 0 * weight + step, 25)
    assert lengths == [1, 10, 10, 4] and history == [{"error": step} for step in range(25)]


def test_a_nan_that_is_read_late_is_still_named_and_never_saved(ten_steps_a_second, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 1)
    with pytest.raises(lap_nb.LapError, match="the loss became NaN or infinite at step 14"):
        line_on_the_device(lambda weight, step: weight * (torch.nan if step == 14 else 1), 25, tmp_path)
    saved = load_tensors(tmp_path / "checkpoint.safetensors")
    assert saved["count/step"] == 11 and saved["model/weight"].isfinite().all()

    def samples(weight, step):
        weight.detach().exp()[None].cpu().multinomial(1)
        return weight * (torch.nan if step == 4 else 1)

    with pytest.raises(lap_nb.LapError, match="the weights became NaN or infinite at step 5"):
        line_on_the_device(samples, 25)


def test_a_checkpoint_continues_on_the_device(brief, tmp_path, monkeypatch, capsys):
    options, advance = brief | {"method": "lap-vo", "seed": 1, "device": "mps"}, TrainingState.advance

    def interrupted(state):
        if state.step == 11:
            raise KeyboardInterrupt
        advance(state)

    with PretendDevice():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(training, "CHECKPOINT_SECONDS", 0)
            patch.setattr(TrainingState, "advance", interrupted)
            lap_nb.run(out=tmp_path, **options)
        lap_nb.run(out=tmp_path, **options)
    assert "Resuming the planner at step 11 of 12" in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "name"), [("bf16", "bfloat16"), ("fp16", "float16")])
@pytest.mark.parametrize("variant", ["lap-text", "lap-fused", "pdpp", "hsr", "paper"])
def test_half_precision_runs_and_keeps_full_weights(variant, precision, name, brief, tmp_path):
    options = brief | {"device": "cpu", "precision": precision, "hsr_steps": 2} | VARIANTS[variant]
    run = lap_nb.run(out=tmp_path, **options)
    assert run.metrics["hardware"]["device"] == f"cpu in {name}"
    assert all(record["probability"] > 0 and -1 not in record["plan"] for record in run.predictions)
    stored = [t for path in tmp_path.rglob("weights.safetensors") for t in load_tensors(path).values()]
    assert {tensor.dtype for tensor in stored if tensor.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_still_learns(precision, tiny, tmp_path):
    run = lap_nb.run(out=tmp_path, method="lap-oracle", horizon=4, device="cpu", precision=precision, **tiny)
    assert run.metrics["sr"] >= 75


@pytest.mark.parametrize(
    ("gpus", "mps", "rank", "expected"),
    [(4, True, "0", "cuda:0"), (4, False, "3", "cuda:3"), (0, True, "0", "mps"), (0, False, "1", "cpu")],
)
def test_the_automatic_device(gpus, mps, rank, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert _best_device() == expected
    assert choose_hardware("cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("device", "capability", "native", "expected"),
    [
        ("cuda", 8, False, "bf16"),
        ("cuda", 7, True, "fp16"),
        ("mps", 0, True, "fp32"),
        ("cpu", 0, True, "bf16"),
        ("cpu", 0, False, "fp32"),
    ],
)
def test_the_automatic_precision(device, capability, native, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native, raising=False)
    assert _best_precision(torch.device(device)) == expected


def test_an_old_torch_cannot_scale_the_loss_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with PretendDevice(), pytest.raises(lap_nb.LapError, match=r"needs torch 2\.9"):
        choose_hardware("mps", "fp16")
