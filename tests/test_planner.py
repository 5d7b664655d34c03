"""The planner end to end: what it learns, what it depends on, and what it refuses."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch

from lap_nb.core.device import CPU, Hardware, generator
from lap_nb.core.messages import LapError
from lap_nb.core.training import Schedule
from lap_nb.core.weights import load_weights
from lap_nb.lap.planner import model as planner_module
from lap_nb.lap.planner.denoiser import PlannerConfig, Sampling
from lap_nb.lap.planner.model import PlanDiffusion

EMBEDDINGS = torch.nn.functional.normalize(torch.randn(12, 24, generator=generator("embeddings")))
PLANS = torch.tensor([[0, 1, 2], [3, 4, 5], [0, 6, 5], [3, 7, 2]])
CONFIG = PlannerConfig(actions=8, horizon=3, condition_width=24, width=32, diffusion_steps=20)
SAMPLINGS = [
    Sampling(sampler="beam"),
    Sampling(sampler="ddim", samples=3, sampling_steps=4),
    Sampling(sampler="ddpm", samples=2),
]


def ends_of(plans):
    return EMBEDDINGS[plans[:, 0]], EMBEDDINGS[plans[:, -1]]


def fitted(config=CONFIG, plans=PLANS, steps=120, **options):
    planner = PlanDiffusion(config)
    planner.fit(*ends_of(plans), plans, Schedule(steps, 32, 5e-3, warmup_steps=10), **options)
    return planner


@pytest.fixture(scope="module")
def mlp():
    return fitted()


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_mlp_learns_plans_with_every_sampler(mlp, sampling):
    assert mlp.propose(*ends_of(PLANS), sampling).plans[:, 0].tolist() == PLANS.tolist()


def test_the_unet_learns_plans_and_refuses_the_beam():
    plans = PLANS[:2]
    unet = fitted(replace(CONFIG, denoiser="unet", width=16), plans)
    for sampler in ("auto", "ddim", "ddpm"):
        assert (
            unet.propose(*ends_of(plans), Sampling(sampler=sampler, samples=1)).plans[:, 0].tolist()
            == plans.tolist()
        )
    with pytest.raises(LapError, match="cannot be 'beam'"):
        unet.propose(*ends_of(plans), Sampling(sampler="beam"))


@pytest.mark.parametrize("denoiser", ["mlp", "unet"])
def test_the_task_decides_when_the_conditions_say_nothing(denoiser):
    planner = PlanDiffusion(replace(CONFIG, denoiser=denoiser, width=16, tasks=2))
    blank, tasks = torch.ones(2, 24), torch.tensor([0, 1])
    planner.fit(blank, blank, PLANS[:2], Schedule(100, 32, 1e-2), tasks=tasks)
    found = planner.propose(blank, blank, Sampling(), tasks=tasks.flip(0))
    assert found.plans[:, 0].tolist() == PLANS[[1, 0]].tolist()


def test_it_composes_plans_for_pairs_that_lookup_lacks():
    # Actions 0-3 lead into 8 and actions 4-7 into 9, whatever the goal is.
    plans = torch.tensor([[a, 8 + a // 4, b] for a, b in permutations(range(8), 2)])
    unseen = (plans[:, 2] - plans[:, 0]) % 8 == 3
    planner = fitted(replace(CONFIG, actions=10), plans[~unseen], steps=200)
    assert planner.propose(*ends_of(plans[unseen]), Sampling()).plans[:, 0].tolist() == plans[unseen].tolist()


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_window_does_not_depend_on_its_company(sampling, monkeypatch):
    planner = PlanDiffusion(replace(CONFIG, dropout=0.5, end_dropout=0.5, condition_noise=1.0))
    pairs = torch.randint(4, (20, 2), generator=generator("pairs"))
    ends = torch.randint(-1, 2, (20, 2), generator=generator("ends"))
    starts, goals = ends_of(pairs)
    monkeypatch.setattr(planner_module, "BATCH_PLANS", 24)
    together = planner.propose(starts, goals, sampling, ends=ends)
    for index in range(20):
        alone = planner.propose(starts[[index]], goals[[index]], sampling, ends=ends[[index]])
        assert torch.equal(alone.plans[0], together.plans[index])
        torch.testing.assert_close(alone.probabilities[0], together.probabilities[index])


def test_repeated_conditions_cost_nothing_and_the_seed_matters():
    planner, sizes = PlanDiffusion(CONFIG), []
    planner.denoiser.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    first = planner.propose(
        *ends_of(PLANS.repeat(50, 1)), Sampling(sampler="ddim", sampling_steps=5, samples=1)
    )
    assert sizes == [4] * 5
    second = planner.propose(
        *ends_of(PLANS.repeat(50, 1)), Sampling(sampler="ddim", sampling_steps=5, seed=1, samples=1)
    )
    assert not torch.equal(first.plans, second.plans)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_known_ends_overrule_the_conditions(mlp, sampling):
    ends = torch.tensor([[7, 6], [-1, 0], [1, -1], [-1, -1]])
    found = mlp.propose(*ends_of(PLANS), sampling, ends=ends).plans[:, :, [0, -1]]
    assert ((found == ends[:, None]) | (ends[:, None] < 0)).all()


@pytest.mark.parametrize("horizon", [3, 4])
def test_a_beam_wide_enough_for_every_plan_sums_to_one(horizon):
    planner, count = PlanDiffusion(replace(CONFIG, actions=2, horizon=horizon)), 2**horizon
    found = planner.propose(*ends_of(PLANS[:1]), Sampling(top_plans=count + 3))
    assert len(found.ranked(0)) == count
    assert found.probabilities.sum().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("sampling", "frames"), list(zip(SAMPLINGS, (4, 4, 20), strict=True)))
def test_a_trajectory_ends_on_the_proposed_plan(sampling, frames):
    planner, (starts, goals) = PlanDiffusion(CONFIG), ends_of(PLANS[:1])
    guesses = planner.trajectory(starts[0], goals[0], sampling)
    assert guesses.shape == (frames, 3, 8)
    assert torch.equal(guesses[-1].argmax(1), planner.propose(starts, goals, sampling).plans[0, 0])


@pytest.mark.parametrize("denoiser", ["mlp", "unet"])
def test_training_repeats_and_reloads_with_its_scale(denoiser, tmp_path):
    config = replace(CONFIG, denoiser=denoiser, width=16, end_dropout=0.2, condition_dropout=0.2)
    trained, reloaded = fitted(config, steps=4, folder=tmp_path), PlanDiffusion(config)
    load_weights(reloaded, tmp_path)
    assert reloaded.standardise.deviation < 0.5
    torch.testing.assert_close(reloaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fitted(config, steps=4).state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("denoiser", ["mlp", "unet"])
def test_mixed_precision_trains_and_plans(denoiser):
    hardware = Hardware(CPU.device, torch.bfloat16)
    planner = fitted(replace(CONFIG, denoiser=denoiser, width=16), steps=2, hardware=hardware)
    for sampling in (Sampling(), Sampling(sampler="ddim", sampling_steps=2, samples=1)):
        found = planner.propose(*ends_of(PLANS), sampling, hardware)
        assert found.probabilities.dtype == torch.float32
        assert (found.probabilities[:, 0] > 0).all()


@pytest.mark.parametrize("denoiser", ["mlp", "unet"])
def test_no_tensor_is_left_behind_on_the_cpu(denoiser):
    # The meta device computes shapes only, and refuses to be mixed with the CPU as a GPU does.
    device = torch.device("meta")
    planner = PlanDiffusion(replace(CONFIG, denoiser=denoiser, width=16, tasks=2, end_dropout=0.3)).to(device)
    raw = planner_module.Conditions(torch.stack(ends_of(PLANS), dim=1), torch.eye(2)[[0, 1, 0, 1]])
    conditions = planner.prepare(raw, device)
    assert planner.denoiser.loss(PLANS.to(device), conditions).device == device
    assert planner.denoiser.predictor(conditions)(torch.zeros(4, 3, 8, device=device), 3).device == device


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": torch.zeros(4, 5), "goals": torch.zeros(4, 5)}, r"not \(windows, 24\)"),
        ({"goals": torch.full((4, 24), torch.nan)}, "NaN"),
    ],
)
def test_bad_input_is_named(mlp, change, message):
    starts, goals = ends_of(PLANS)
    with pytest.raises(LapError, match=message):
        mlp.propose(**{"starts": starts, "goals": goals, "sampling": Sampling(), **change})


@pytest.mark.parametrize(("draws", "setting"), [(None, "top_plans"), (20, "draws")])
def test_a_beam_that_does_not_fit_names_a_setting_that_narrows_it(draws, setting, monkeypatch):
    def too_large(*_):
        raise MemoryError

    monkeypatch.setattr(planner_module, "beam_search", too_large)
    with pytest.raises(LapError, match=rf"Lower {setting}\."):
        PlanDiffusion(CONFIG).propose(*ends_of(PLANS), Sampling(top_plans=20, draws=draws))
