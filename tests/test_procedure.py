"""The procedure model on data that is scarce, odd or large."""

import random
import shutil

import numpy as np
import pytest
import torch

import lap_nb
from lap_nb.answering.loading import load_method
from lap_nb.problem.tasks import Task
from lap_nb.procedure.method import counting_search
from lap_nb.procedure.model import fit_network
from lap_nb.video.clips import Clips

SNACK = "# snack\n1. slice bread\n2. warm toast\n3. spread jam\n4. stir cup\n"


def named(actions, size):
    return torch.eye(size)[actions].log()


def learned_search(tasks, actions):
    search = counting_search(tasks, actions)
    search.planner.use(tasks, fit_network([*search.planner.models.values()], seed=0).state_dict())
    return search


def run(tiny, out, **changes):
    return lap_nb.run(out=out, **tiny | {"method": "procedure"} | changes)


def test_one_training_serves_every_question(tiny, tmp_path):
    cache = tmp_path / "cache"
    questions = [
        {"horizon": 2},
        {"question": "length"},
        {"question": "next", "horizon": 1},
        {"give_task": True},
    ]
    for number, question in enumerate(questions):
        assert run(tiny, tmp_path / str(number), cache=cache, **question).metrics["sr"] >= 40
    assert [len(list(cache.glob(f"{stage}/*/stage.json"))) for stage in ("network", "centres")] == [1, 1]


def test_a_held_out_task_changes_nothing_that_is_learned(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    (data / "procedures.md").write_text(SNACK)
    before = run(tiny, tmp_path / "before", data=data, unseen_fold=1)
    for number in range(1, 20, 2):  # The snack's training and validation videos.
        path = data / "features" / f"v{number:02}.npy"
        np.save(path, np.load(path)[::-1])
    rows = (data / "steps.csv").read_text().splitlines()
    (data / "steps.csv").write_text(
        "\n".join(row for row in rows if not row.startswith("v01,snack,train,warm"))
    )
    after = run(tiny, tmp_path / "after", data=data, unseen_fold=1)
    learned = [
        {path.relative_to(one.folder): path.read_bytes() for path in one.folder.glob("model/*/**/*.*")}
        for one in (before, after)
    ]
    assert len(learned[0]) == 6 and learned[0] == learned[1]
    assert {action for record in after.predictions for action in record["plan"]} <= {4, 5, 6, 7}


def test_editing_a_written_procedure_makes_a_finished_run_stale(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    (data / "procedures.md").write_text(SNACK)
    run(tiny, tmp_path / "run", data=data, method="counts")
    (data / "procedures.md").write_text(SNACK.replace("4. stir cup\n", ""))
    with pytest.raises(lap_nb.LapError, match="run"):
        run(tiny, tmp_path / "run", data=data, method="counts")


def test_strange_features_are_unknown_and_real_ones_are_not(tiny, tmp_path):
    result = run(tiny, tmp_path / "run")
    real = torch.from_numpy(np.load(f"{tiny['data']}/features/v20.npy")[1:4])
    noise = torch.randn(16, generator=torch.Generator().manual_seed(0)).expand(3, -1)
    clips = Clips(torch.stack([real, noise, torch.zeros(3, 16)]), torch.zeros(3, dtype=torch.bool))
    method = load_method(result, "cpu")
    assert method.plan(clips, clips).ends[:, 0].tolist() == [0, -1, -1]
    assert method.plan_next([clips], horizon=1, tasks=None).done == [[0, -1, -1]]
    assert result.metrics["unknown_rate"] == 0


def test_a_column_that_was_constant_in_training_is_ignored(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    for number, path in enumerate(sorted(data.glob("features/*.npy"))):
        np.save(path, np.pad(np.load(path), ((0, 0), (0, 1)), constant_values=0.1 if number < 20 else 9))
    metrics = run(tiny, tmp_path / "run", data=data).metrics
    assert (metrics["start_accuracy"], metrics["unknown_rate"]) == (100, 0)


@pytest.mark.parametrize("videos", [1, 2, 5])
def test_with_few_videos_it_repeats_every_plan_that_counts_are_sure_of(videos):
    chance = random.Random(videos)
    orders = [chance.sample(range(first, first + 6), 6) for first in (0, 6)]
    tasks = {str(number): Task([order] * videos) for number, order in enumerate(orders)}
    torch.manual_seed(0)
    planner = learned_search(tasks, 12)
    truth = torch.tensor([order[first : first + 4] for order in orders for first in range(3)])
    answer = planner.between(named(truth[:, 0], 12), named(truth[:, -1], 12), horizon=4)
    assert torch.equal(answer.proposals.plans[:, 0], truth)


def test_a_very_large_task_keeps_the_learned_planner():
    """Each of 150 recipes does its middle steps in any order, which counts cannot learn from three videos."""
    chance = random.Random(0)
    recipes = [range(first, first + 7) for first in range(0, 1050, 7)]
    task = Task([[r[0], *chance.sample(r[1:6], 5), r[6]] for r in recipes for _ in range(3)])
    torch.manual_seed(0)
    learned, counted = learned_search({"": task}, 1050), counting_search({"": task}, 1050)
    assert not learned.planner.models[""].is_small
    orders = [[r[0], *chance.sample(r[1:6], 5)] for r in recipes[:40]]
    right = []
    for search in (learned, counted):
        answer = search.after([named(order[:-1], 1050) for order in orders], horizon=1)
        right.append(sum(answer.proposals.plans[n, 0, 0] == order[-1] for n, order in enumerate(orders)))
    assert right[0] >= 36 and right[1] <= 28
    ends = torch.tensor([(order[1], order[3]) for order in orders[:8]])
    plans = learned.between(named(ends[:, 0], 1050), named(ends[:, 1], 1050), horizon=3).proposals.plans[:, 0]
    assert torch.equal(plans[:, [0, 2]], ends) and torch.equal(plans[:, 1] // 7, torch.arange(8))


def test_an_answer_does_not_depend_on_the_other_questions():
    chance = random.Random(1)
    search = learned_search({"": Task([chance.sample(range(40), 12) for _ in range(12)])}, 40)
    start, goal = 4 * torch.randn(2, 6, 40, generator=torch.Generator().manual_seed(0))
    together = search.between(start, goal, horizon=4).proposals
    alone = search.between(start[:1], goal[:1], horizon=4).proposals
    assert alone.ranked(0) == pytest.approx(together.ranked(0), rel=1e-4)


def test_a_step_that_is_written_twice_is_followed_both_times():
    steps = [0, 1, 2, 1, 3]
    planner = counting_search({"": Task((), steps, [(0, 1), (1, 2), (2, 3), (3, 4)])}, 4)
    answer = planner.after([named(steps[:done], 4) for done in range(1, 6)], horizon=1)
    assert [[*answer.proposals.ranked(n)][0] for n in range(5)] == [(1,), (2,), (1,), (3,), ()]
