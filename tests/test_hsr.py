"""HSR as a whole: what may reach the planner, its ablations, and training that repeats and resumes."""

from dataclasses import replace

import pytest
import torch

from lap_nb.core import training
from lap_nb.core.device import Hardware, seeded
from lap_nb.core.messages import LapError
from lap_nb.core.training import Schedule
from lap_nb.hsr.model import Hsr, HsrConfig
from lap_nb.video.clips import Clips

CONFIG = HsrConfig(actions=7, horizon=3, feature_width=5, text_width=8, width=8, heads=2)
SCHEDULE = Schedule(steps=4, batch_size=12, learning_rate=0.02, shards=2)

with seeded("hsr tests"):
    STATES = {"phrases": torch.randn(12, 8), "triplets": torch.randint(12, (7, 2, 3, 3))}
    STATES |= {"sentences": torch.randn(7, 2, 8), "qa": torch.randn(7, 2, 8)}
    STARTS, GOALS = (Clips(torch.randn(24, 3, 5), torch.full((24,), side)) for side in (False, True))
    PLANS, TASKS = torch.randint(6, (24, 6)), torch.randint(2, (24,))


def fitted(config=CONFIG, states=STATES, schedule=SCHEDULE, **options):
    model = Hsr(config, states)
    model.fit(STARTS, GOALS, PLANS[:, : config.horizon], TASKS, schedule, **options)
    return model


def answers(*arguments, **options):
    return fitted(*arguments, **options).propose(STARTS, GOALS).probabilities


def batch(plans):
    features = torch.stack([STARTS.features, GOALS.features], dim=1)
    return features, torch.tensor([False, True]).expand(24, 2), plans, TASKS, torch.full((2, 7), 1 / 7)


def test_the_true_plan_does_not_reach_the_decoder_in_training():
    model, scores = fitted().train(), []
    model.decoder.register_forward_hook(lambda module, inputs, output: scores.append(output))
    terms = []
    for plans in (PLANS[:, :3], PLANS[:, 3:]):
        with seeded("same noise"):
            terms.append(model.losses(*batch(plans)))
    assert scores[0].std() > 0 and torch.equal(*scores)
    assert all(terms[0][name] != terms[1][name] for name in ("contrastive", "matching"))


def test_the_states_that_are_aligned_have_not_seen_the_video():
    model, states = fitted(), []
    model.alignment.register_forward_pre_hook(lambda module, inputs: states.append(inputs[2]))
    features, *rest = batch(PLANS[:, :3])
    for shown in (features, features.flip(0)):
        model.losses(shown, *rest)
    assert torch.equal(*states)


def test_every_weight_is_trained():
    model = fitted().train()
    sum(model.losses(*batch(PLANS[:, :3])).values()).backward()
    assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []


@pytest.mark.parametrize(
    ("ablation", "read"),
    [
        ({}, {"phrases", "qa"}),
        ({"states": "sentences"}, {"sentences", "qa"}),
        ({"states": "none"}, {"qa"}),
        ({"use_qa": False}, {"phrases"}),
        ({"states": "none", "use_qa": False}, set()),
    ],
)
def test_an_ablation_reads_just_what_it_should(ablation, read):
    config = replace(CONFIG, **ablation)
    usual = answers(config)
    changed = {
        name: answers(config, STATES | {name: STATES[name].flip(0)})
        for name in ("phrases", "sentences", "qa")
    }
    assert {name for name, found in changed.items() if not torch.equal(found, usual)} == read


def test_the_alignment_settings_act():
    same = batch(PLANS[:1, :3].expand(24, 3))
    assert fitted().losses(*same)["contrastive"] == 0
    assert fitted(replace(CONFIG, mask_same_plan=False)).losses(*same)["contrastive"] > 0
    assert set(fitted(replace(CONFIG, alignment_weight=0)).losses(*same)) == {"plan", "task"}


def test_an_interrupted_fit_resumes_to_the_same_plans(tmp_path, monkeypatch):
    unbroken, save = answers(), training.save_checkpoint
    assert not torch.equal(unbroken, answers(schedule=replace(SCHEDULE, seed=1)))

    def save_and_stop(state, path):
        save(state, path)
        if state.step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "save_checkpoint", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        fitted(folder=tmp_path)
    assert torch.equal(answers(folder=tmp_path), unbroken)


@pytest.mark.parametrize("horizon", [2, 6])
def test_other_horizons_in_mixed_precision(horizon):
    hardware = Hardware(dtype=torch.bfloat16)
    model = fitted(replace(CONFIG, horizon=horizon), hardware=hardware)
    proposals = model.propose(STARTS, GOALS, hardware)
    assert proposals.plans.shape == (24, 10, horizon)
    assert (proposals.probabilities.diff() <= 1e-6).all() and (proposals.probabilities.sum(1) <= 1.0001).all()
    assert len(model.propose(STARTS[:0], GOALS[:0])) == 0


def test_nothing_is_left_on_the_cpu_when_the_model_moves():
    # On the meta device, mixing in a CPU tensor is an error, as it is on a GPU.
    model = Hsr(CONFIG, STATES).to("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *arguments, **options: torch.enable_grad())
        terms = model.losses(*(part.to("meta") for part in batch(PLANS[:, :3])))
    assert {term.device.type for term in terms.values()} == {"meta"}


def test_constant_features_give_finite_probabilities():
    flat = Clips(torch.ones(24, 3, 5), STARTS.is_goal)
    model = Hsr(CONFIG, STATES)
    model.fit(flat, flat, PLANS[:, :3], TASKS, SCHEDULE)
    assert model.propose(flat, flat).probabilities.isfinite().all()


def test_states_of_another_vocabulary_give_a_message():
    with pytest.raises(LapError, match="not for 8 actions"):
        Hsr(replace(CONFIG, actions=8), STATES)
