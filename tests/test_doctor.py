"""`lap-nb doctor`, and the message about a card that torch cannot use."""

import os

import pytest
import torch

import lap_nb
from lap_nb.benchmarks import doctor
from lap_nb.benchmarks.pretend_device import PretendDevice
from lap_nb.cli.main import main
from lap_nb.core import device
from lap_nb.lap.planner.convolutions import ShortConv
from lap_nb.lap.planner.model import PlanDiffusion


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this a machine on which torch sees no GPU, and `nvidia-smi` is the given shell command."""
    if os.name != "posix":
        pytest.skip("uses a shell script")

    def make(command, cuda):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    device._mention_unusable_card.cache_clear()
    return make


@pytest.mark.parametrize(
    ("driver", "cuda", "said"),
    [
        ("580.65.06", None, "built without CUDA. Uninstall torch, and install a CUDA build"),
        ("535.104.05", "13.0", "CUDA 13.0, with driver 535.104.05. Update the driver to 580 or later"),
        ("535.104.05", "12.6", "CUDA 12.6, with driver 535.104.05. Check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(
    driver, cuda, said, machine, tiny, tmp_path, capsys, monkeypatch
):
    machine(f"echo 'NVIDIA A100, {driver}'; echo 'NVIDIA A100, {driver}'", cuda)
    lap_nb.run(out=tmp_path / "run", dataset="custom", data=tiny["data"], method="lookup")
    first = capsys.readouterr().err.splitlines()[0]
    assert first.startswith("Running on the CPU. NVIDIA A100: cannot be used by torch") and said in first
    if not torch.cuda.device_count():
        with pytest.raises(lap_nb.LapError, match=said):
            device.choose_hardware("cuda")
    monkeypatch.setattr(doctor, "_trials", dict)
    device._mention_unusable_card.cache_clear()
    assert main(["doctor"]) == 1
    printed = capsys.readouterr()
    assert said in printed.out and f"NVIDIA A100, driver {driver}" in printed.out and said not in printed.err


@pytest.mark.parametrize(
    ("command", "asked", "visible"),
    [
        ("echo 'NVIDIA A100, 535.1'", "cpu", "0"),
        ("echo 'NVIDIA A100, 535.1'", "auto", ""),
        ("echo 'No devices were found'; exit 6", "auto", "0"),
    ],
)
def test_nothing_is_said_of_a_card_that_is_unwanted_or_absent(
    command, asked, visible, machine, monkeypatch, capsys
):
    machine(command, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device.choose_hardware(asked).device.type == "cpu" and capsys.readouterr().err == ""


def test_the_doctor_tells_a_sound_device_from_a_wrong_or_a_broken_one(monkeypatch, capsys):
    unet = {
        "method": "lap-vo",
        "denoiser": "unet",
        "planner_width": 16,
        "planner_batch": 8,
        "planner_steps": 4,
    }
    unet |= {"diffusion_steps": 2}
    sound, try_it = ShortConv.in_one_call, doctor._try
    convolutions = {
        "sound": sound,
        "wrong": lambda layer, x: -sound(layer, x),
        "broken": lambda layer, x: 1 / 0,
    }
    faults = iter(convolutions.values())

    def try_with_a_fault(settings, hardware, out):
        monkeypatch.setattr(ShortConv, "in_one_call", next(faults))
        return try_it(settings, hardware, out)

    monkeypatch.setattr(doctor, "_trials", lambda: dict.fromkeys(convolutions, unet))
    monkeypatch.setattr(doctor, "_try", try_with_a_fault)
    with PretendDevice():
        assert main(["doctor", "--device", "mps"]) == 1
    report = capsys.readouterr().out
    lines = {line.split()[1]: line for line in report.splitlines() if line.startswith(("ok", "PROBLEM"))}
    assert lines["sound"].startswith("ok") and lines["sound"].endswith("mps in float32 agrees 100%")
    assert lines["wrong"].startswith("PROBLEM") and "agrees" in lines["wrong"]
    assert "ZeroDivisionError" in report and report.endswith("Problems found: 2.\n")
    assert f"torch {torch.__version__}" in report and "float32, as mixed precision is off" in report


OWN_METHOD = """
import torch
import lap_nb

class Forgetful(lap_nb.Method):
    def fit(self, data):
        pass
    def plan(self, starts, goals):
        return torch.zeros(len(starts), 3, dtype=torch.long)

class Saved(Forgetful):
    def save(self, folder):
        pass
    def restore(self, folder):
        pass
"""


@pytest.mark.parametrize("name", ["Forgetful", "Saved"])
def test_the_doctor_tries_a_method_of_your_own(name, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    status = main(["doctor", "--device", "cpu", "--method", f"{tmp_path}/mine.py:{name}"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert ("saves no model" in report) == (name == "Forgetful")


def test_a_device_that_only_rounds_otherwise_is_sound(monkeypatch, capsys):
    propose = PlanDiffusion.propose

    def round_otherwise(planner, starts, goals, sampling, hardware, *rest, **more):
        if hardware != device.CPU:
            starts = starts.nextafter(starts + 1)
        return propose(planner, starts, goals, sampling, hardware, *rest, **more)

    one_draw = {"method": "lap-vo", "sampler": "ddpm", "samples": 1, "planner_steps": 20}
    monkeypatch.setattr(PlanDiffusion, "propose", round_otherwise)
    monkeypatch.setattr(doctor, "_trials", lambda: {"one draw": one_draw})
    with PretendDevice():
        status = main(["doctor", "--device", "mps"])
    assert "mps in float32 agrees 100%" in capsys.readouterr().out
    assert status == 0
