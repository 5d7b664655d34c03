"""Files that earlier releases wrote must open whole. Add a folder for each release, and never edit one.

The runs were trained on the synthetic dataset of tiny.py, with the random GPT-2 that lies beside them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import ACTIONS
from torch import nn

import lap_nb
from lap_nb.authoring.drafts import Drafts
from lap_nb.core.device import CPU
from lap_nb.core.training import Schedule, TrainingState, load_checkpoint
from lap_nb.problem.dataset import Action, Dataset
from lap_nb.problem.descriptions import describe_actions
from lap_nb.problem.graphs import load_graphs

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def release(monkeypatch):
    """The first release's folder, which has a sample of every format that has not changed since."""
    monkeypatch.chdir(STORED / "0.1.0")
    return STORED / "0.1.0"


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/runs/*")), ids=lambda f: f"{f.parts[-3]}-{f.name}")
def test_a_stored_run_opens_and_plans_as_it_did(folder, monkeypatch):
    monkeypatch.chdir(folder.parents[1])  # The runs name their GPT-2 by a relative path.
    run = lap_nb.open_run(folder)
    first, method = run.predictions[0], run.metrics["settings"]["method"]
    assert lap_nb.score(run.folder)["sr"] == run.metrics["sr"] and method in repr(run)
    assert len(run.captions) == (len(run.predictions) if method == "lap" else 0)
    if folder.name == "next":
        answer = lap_nb.next_steps(run, "start.npy", task=first["task"], device="cpu")
    elif folder.name == "length":
        ends = [f"text:{name}" for name in run.names(first["truth"])]
        answer = lap_nb.plan(run, ends[0], ends[-1], horizon=len(first["plan"]), device="cpu")
        assert answer.recognised == run.names(first["recognised"])
    else:
        own = {slot: f"mine.py:{kind['name']}" for slot, kind in run.metrics.get("classes", {}).items()}
        answer = lap_nb.plan(run, "start.npy", "goal.npy", device="cpu", **own)
    assert answer.plans[0].ids == first["plan"]
    if folder.name != "length":  # Its run shared the probability among four lengths.
        assert answer.plans[0].probability == pytest.approx(first["probability"], abs=0.03)


def test_the_second_releases_new_files_open(tmp_path):
    folder = STORED / "0.2.0"
    assert lap_nb.open_run(folder / "scored").metrics["sr"] == 50
    assert lap_nb.read_written(folder / "procedures.md")[0].steps[1] == "Drop the teabag in"
    assert len(lap_nb.read_written(folder / "task_graph.json")[0].edges) == 2
    dataset = Dataset("custom", tuple(Action(name, "drink") for name in ACTIONS), ())
    out = shutil.copy(STORED / "0.1.0/graphs.json", tmp_path)
    shutil.copy(folder / "drafts.json", tmp_path / f".graphs.json.{Path.home().name}.drafts")
    assert Drafts(dataset, Path(out)).open(0).form["answer"] == "Half a thou"


def test_the_third_releases_new_files_open(tmp_path):
    folder = STORED / "0.3.0"
    evaluated = lap_nb.open_run(folder / "evaluated")
    assert evaluated.metrics["evaluated"]["horizon"] == 3 and len(evaluated.predictions[0]["truth"]) == 4
    assert lap_nb.score(evaluated.folder)["sr"] == evaluated.metrics["sr"]
    uncut = np.concatenate([np.load(folder / "start.npy")] * 3)
    assert lap_nb.next_steps(folder / "runs/procedure", uncut, device="cpu").timeline

    tables = shutil.copytree(folder / "tables", tmp_path / "tables")
    lap_nb.compare(folder / "runs/probe", out=tables)  # It knows the earlier table for its own.
    assert "probe" in (tables / "comparison.md").read_text(encoding="utf-8")

    out = Path(shutil.copy(STORED / "0.1.0/graphs.json", tmp_path))
    shutil.copy(folder / "drafts.json", tmp_path / f".graphs.json.{Path.home().name}.drafts")
    drafts = Drafts(Dataset("custom", tuple(Action(name, "drink") for name in ACTIONS), ()), out)
    for answer in ("From the second", "From the first tab"):
        draft = drafts.open(0)
        assert draft.form["answer"] == answer
        drafts.notes.keep(drafts.as_stored(0), settled=draft.form)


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
