"""Files that earlier releases wrote must open whole. Add a folder for each release, and never edit one.

The runs were trained on the synthetic dataset of tiny.py, with the random GPT-2 that lies beside them.
"""

from pathlib import Path

import pytest
from tiny import ACTIONS
from torch import nn

import lap_nb
from lap_nb.core.checkpoints import TrainingState, load_checkpoint
from lap_nb.core.device import CPU
from lap_nb.core.schedule import Schedule
from lap_nb.hsr.graphs import load_graphs
from lap_nb.problem.dataset import Action, Dataset
from lap_nb.problem.descriptions import describe_actions

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, monkeypatch):
    monkeypatch.chdir(request.param)  # The runs name their GPT-2 by a relative path.
    return request.param


@pytest.mark.parametrize("method", ["lap", "lap-fused", "hsr", "pdpp", "probe"])
def test_a_stored_run_opens_and_plans_as_it_did(release, method):
    run = lap_nb.open_run(release / "runs" / method)
    assert lap_nb.score(run.folder)["sr"] == run.metrics["sr"] and method in repr(run)
    assert len(run.captions) == (len(run.predictions) if method == "lap" else 0)
    best = lap_nb.plan(run, "start.npy", "goal.npy", device="cpu").plans[0]
    assert best.ids == run.predictions[0]["plan"]
    assert best.probability == pytest.approx(run.predictions[0]["probability"], abs=0.03)


def test_stored_descriptions_and_graphs_open(release):
    dataset = Dataset("custom", tuple(map(Action, ACTIONS)), ())
    assert load_graphs(dataset, release / "graphs.json")[0].question == "What happened to the water?"
    one_action = Dataset("custom", (Action("boil water", "drink"),), ())
    assert describe_actions(one_action, release / "descriptions.json") == ["Heat the water until it bubbles"]


def test_a_stored_checkpoint_continues(release):
    state = TrainingState(nn.Linear(1, 1), Schedule(20, 1, 0.1, cosine=False, ema_decay=0.9), CPU)
    load_checkpoint(state, release / "checkpoint.safetensors")
    state.model.weight.sum().backward()
    state.advance()
    assert (state.step, state.model.weight.item()) == (6, pytest.approx(1 - 6 * 0.1, abs=1e-5))
