"""SCHEMA, KEPP and ViterbiPlanNet learn, and refuse what they cannot do before they train."""

import shutil

import pytest
import torch

import lap_nb
from lap_nb.baselines import state_method
from lap_nb.baselines.viterbiplannet import ViterbiPlanNet
from lap_nb.problem.parts import read_part
from lap_nb.runs.presets import resolve_settings

BASELINES = ["schema", "kepp", "viterbiplannet"]


@pytest.mark.parametrize("method", BASELINES)
def test_each_learns_the_tiny_dataset(method, tiny, tmp_path):
    metrics = lap_nb.run(out=tmp_path, method=method, **tiny).metrics
    assert metrics["sr"] >= 50 > metrics["blind_sr"]


@pytest.mark.parametrize("method", BASELINES)
def test_too_many_actions_are_refused_before_any_training(method, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(state_method, "MOST_ACTIONS", 7)
    with pytest.raises(lap_nb.LapError, match="at most 7 actions, and the dataset has 8"):
        lap_nb.run(out=tmp_path / "run", method=method, **tiny | {"cache": tmp_path / "cache"})
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_paper_preset_has_schemas_own_sizes(tiny, tmp_path):
    given = tiny | {"method": "schema", "preset": "paper", "schema_steps": 1, "schema_batch": 4}
    metrics = lap_nb.run(out=tmp_path / "run", **given).metrics
    assert metrics["options"]["schema_heads"] == 32
    assert {"schema_batch", "schedule"} <= {swap.split(":")[0] for swap in metrics["swaps"]}
    with pytest.raises(lap_nb.LapError, match="does not divide 128"):
        lap_nb.run(out=tmp_path / "other", schema_heads=3, **given)


@pytest.mark.parametrize(
    ("method", "dataset", "published"),
    [
        ("pdpp", "coin", {"planner_batch": 256, "planner_lr": 1e-5, "sampler": "ddim", "sampling_steps": 10}),
        ("pdpp", "crosstask", {"planner_warmup": 4000, "planner_halve_at": (10_000, 16_000, 22_000)}),
        ("kepp", "niv", {"planner_batch": 256, "sampler": "ddim", "ema_decay": 0.995}),
        ("lap-vo", "coin", {"planner_batch": 128, "planner_lr": 1e-4, "sampler": "ddpm", "ema_decay": 0}),
        ("schema", "crosstask", {"schema_lr": 4e-3}),
        ("schema", "coin", {"schema_lr": 5e-3}),
        ("viterbiplannet", "niv", {"vpn_lr": 9e-4, "vpn_batch": 256}),
    ],
)
def test_the_paper_preset_is_each_methods_own(method, dataset, published):
    settings = resolve_settings({"dataset": dataset, "method": method, "preset": "paper"})
    assert settings.model_dump(include={*published}) == published


def test_a_baseline_lists_how_it_differs_from_its_own_recipe(tiny, tmp_path):
    given = tiny | {"method": "kepp", "preset": "paper", "planner_steps": 2, "planner_batch": 128}
    run = lap_nb.run(out=tmp_path, **given)
    assert "planner_batch: 128 instead of 256" in run.metrics["swaps"]
    assert not any(swap.startswith("sampler") for swap in run.metrics["swaps"])
    first, second = (read_part(tmp_path / "model" / name) for name in ("ends", "planner"))
    assert [(c["end_weight"], c["middle_weight"]) for c in (first, second)] == [(10, 0), (5, 1)]


def test_viterbiplannets_plan_loss_is_a_mean_over_actions():
    network = ViterbiPlanNet(torch.randn(50, 2, 3, 8), features=6, tasks=1, horizon=3)
    network.measure(pairs := torch.randn(4, 2, 6), torch.tensor([[0, 1, 2]] * 4))
    # It is sure of the only plan that it knows, so two entries of each row of 50 are wrong by 1.
    loss = network.losses(pairs, torch.tensor([[3, 4, 5]] * 4), torch.zeros(4, dtype=torch.long))["plan"]
    assert loss.item() == pytest.approx(2 / 50, abs=1e-4)


@pytest.mark.parametrize("method", ["schema", "viterbiplannet"])
def test_without_state_graphs_the_descriptions_stand_in(method, tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data", ignore=shutil.ignore_patterns("graphs.json"))
    metrics = lap_nb.run(out=tmp_path / "run", method=method, **tiny | {"data": data}).metrics
    assert metrics["sr"] >= 50 and "no state graphs" in metrics["caveats"][0]
    assert not lap_nb.run(out=tmp_path / "graphs", method=method, **tiny).metrics["caveats"]
    with pytest.raises(lap_nb.LapError, match="no state graphs"):
        lap_nb.run(out=tmp_path / "named", method=method, graphs=tmp_path / "absent.json", **tiny)
