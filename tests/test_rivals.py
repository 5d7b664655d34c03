"""SCHEMA, KEPP and ViterbiPlanNet learn, and refuse what they cannot do before they train."""

import pytest

import lap_nb
from lap_nb.baselines import state_method

RIVALS = ["schema", "kepp", "viterbiplannet"]


@pytest.mark.parametrize("method", RIVALS)
def test_each_learns_the_tiny_dataset(method, tiny, tmp_path):
    metrics = lap_nb.run(out=tmp_path, method=method, **tiny).metrics
    assert metrics["sr"] >= 50 > metrics["blind_sr"] and metrics["mode_precision"] > 50


@pytest.mark.parametrize("method", RIVALS)
def test_too_many_actions_are_refused_before_any_training(method, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(state_method, "MOST_ACTIONS", 7)
    with pytest.raises(lap_nb.LapError, match="at most 7 actions, and the dataset has 8"):
        lap_nb.run(out=tmp_path / "run", method=method, **tiny | {"cache": tmp_path / "cache"})
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_paper_preset_has_schemas_own_sizes(tiny, tmp_path):
    given = tiny | {"method": "schema", "preset": "paper", "schema_steps": 1, "schema_batch": 4}
    metrics = lap_nb.run(out=tmp_path / "run", **given).metrics
    assert metrics["options"]["schema_heads"] == 32
    assert {"memory", "schedule"} <= {swap.split(":")[0] for swap in metrics["swaps"]}
    with pytest.raises(lap_nb.LapError, match="does not divide 128"):
        lap_nb.run(out=tmp_path / "other", schema_heads=3, **given)
