"""The quick U-Net computes what the plain one does. How much quicker is for `lap-nb bench` to say."""

from pathlib import Path

import pytest
import torch

from lap_nb.benchmarks.pairs import plan_ends_benchmark, unet_twins
from lap_nb.core.device import CPU, seeded
from lap_nb.datasets.readers import read_benchmark
from lap_nb.lap.planner.conditions import Conditions
from lap_nb.lap.planner.convolutions import ShortConv
from lap_nb.lap.planner.denoiser import PlannerConfig
from lap_nb.problem.windows import make_windows

DATA = Path(__file__).parents[2] / "shared/data"


@pytest.mark.parametrize("horizon", [3, 4, 6])
def test_outputs_and_every_gradient_match_conv1d(horizon):
    plain, ours = (twin.double() for twin in unet_twins(PlannerConfig(7, horizon, 5, "unet", 16, tasks=2)))
    with seeded("inputs"):
        noisy, steps = torch.randn(6, horizon, 7).double(), torch.arange(6).double()
        conditions = Conditions(torch.randn(6, 2, 5).double(), torch.eye(2)[[0, 1] * 3].double())
    for twin in (plain, ours):
        twin.network.time.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    outputs = [twin(noisy, steps, conditions) for twin in (plain, ours)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()

    dropped = 0
    for name, layer in plain.named_modules():
        twin = ours.get_submodule(name)
        for kind, weight in layer.named_parameters(recurse=False):
            if isinstance(twin, ShortConv) and kind == "weight":
                expected = weight.grad.transpose(0, 1) if layer.transposed else weight.grad
                for tap, gradient in enumerate(expected.unbind(2)):
                    if str(tap) in twin.taps:
                        torch.testing.assert_close(twin.taps[str(tap)].grad, gradient)
                    else:
                        assert not gradient.any()
                        dropped += 1
            else:
                torch.testing.assert_close(twin.get_parameter(kind).grad, weight.grad)
    # Twelve convolutions see a length of 1 at T=3, and each loses its two outer taps.
    assert dropped == (24 if horizon == 3 else 0)


@pytest.mark.skipif(not DATA.exists(), reason="needs the real annotations")
def test_crosstask_plans_match_one_pass_a_window():
    dataset = read_benchmark("crosstask", DATA / "crosstask")
    plans = torch.tensor([window.actions for window in make_windows(dataset.split("test"), 3)[:150]])
    plain, ours = plan_ends_benchmark(plans[:, [0, -1]], len(dataset.actions), CPU, width=16)
    expected = plain()
    assert expected.shape == (150, 3)
    assert torch.equal(ours(), expected)
