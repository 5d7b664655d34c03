"""Every answer from a written graph keeps to its edges and leaves nothing out, as all its orders show."""

import json
import random
from itertools import combinations, product

import networkx as nx
import pytest
import torch

import lap_nb
from lap_nb.problem.tasks import Task
from lap_nb.procedure.method import counting_search


def random_graph(seed, most=7):
    """Steps, of which some are written twice in every third graph, and edges that point forwards."""
    chance = random.Random(seed)
    size, density = chance.randint(3, most), chance.choice([0.1, 0.3, 0.6])
    steps = [f"step {chance.randrange(size) if seed % 3 == 0 else n}" for n in range(size)]
    return steps, [edge for edge in combinations(range(size), 2) if chance.random() < density]


def written(folder, steps, edges):
    numbers = random.Random(0).sample(range(1000), len(steps))  # So that they say nothing of the order.
    graph = {
        "steps": dict(zip(numbers, steps, strict=True)),
        "edges": [[numbers[a], numbers[b]] for a, b in edges],
    }
    (folder / "graph.json").write_text(json.dumps(graph))
    return folder / "graph.json"


def network(steps, edges):
    graph = nx.DiGraph(edges)
    graph.add_nodes_from(range(len(steps)))
    return graph


def every_order(steps, edges):
    return {
        tuple(steps[place] for place in order) for order in nx.all_topological_sorts(network(steps, edges))
    }


@pytest.mark.parametrize("seed", range(24))
def test_what_comes_next_completes_an_allowed_order(seed, tmp_path):
    steps, edges = random_graph(seed)
    path, orders = written(tmp_path, steps, edges), every_order(steps, edges)
    order = random.Random(seed).choice(sorted(orders))
    for cut in range(1, len(order) + 1):
        answer = lap_nb.next_steps(path, [f"text:{step}" for step in order[:cut]])
        assert answer.plans and {(*order[:cut], *plan.names) for plan in answer.plans} <= orders
        assert answer.finished == (cut == len(order)) and "Not seen" not in repr(answer)


@pytest.mark.parametrize("seed", range(12))
def test_there_is_a_plan_exactly_where_some_order_has_one(seed, tmp_path):
    steps, edges = random_graph(seed, most=6)
    path, orders = written(tmp_path, steps, edges), every_order(steps, edges)
    windows = {order[a : b + 1] for order in orders for a, b in combinations(range(len(steps)), 2)}
    for start, goal, horizon in product(sorted({*steps}), sorted({*steps}), ["auto", 2, 3, len(steps)]):
        right = {w for w in windows if (w[0], w[-1]) == (start, goal) and horizon in ("auto", len(w))}
        answer = lap_nb.plan(path, f"text:{start}", f"text:{goal}", horizon=horizon)
        assert {tuple(plan.names) for plan in answer.plans} <= right
        assert bool(answer.plans) == bool(right), (start, goal, horizon)


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_a_large_graph_is_finished_from_any_step(seed, tmp_path):
    chance = random.Random(seed)
    steps = [f"step {n}" for n in range(120)]
    edges = [edge for edge in combinations(range(120), 2) if chance.random() < 0.02]
    path, graph, first = written(tmp_path, steps, edges), network(steps, edges), chance.randrange(120)
    order = [*map(steps.index, lap_nb.next_steps(path, f"text:{steps[first]}").plans[0].names)]
    assert sorted(order) == sorted({*graph} - nx.ancestors(graph, first) - {first})
    assert all(order.index(a) < order.index(b) for a, b in edges if a in order and b in order)


class Contrary(lap_nb.Planner):
    def next_scores(self, histories, task):
        return 10.0 * torch.arange(len(self.descriptions) + 1).expand(len(histories), -1)


@pytest.mark.parametrize("seed", range(1, 9))
def test_no_planner_can_take_a_written_task_off_its_graph(seed):
    steps, edges = random_graph(seed)
    ids = [int(step[5:]) for step in steps]
    orders, named = every_order(ids, edges), torch.eye(7).log()
    search = counting_search({"": Task((), ids, edges)}, actions=7)
    search.planner = Contrary(search.settings, search.planner.hardware)
    search.planner.descriptions = [""] * 7
    order = min(orders)
    ways_on = search.after([named[[order[0]]]], horizon=7).proposals.ranked(0)
    assert {(order[0], *plan) for plan in ways_on} <= orders
    plans = search.between(named[[order[0]]], named[[order[-1]]], horizon=len(order)).proposals.ranked(0)
    assert {*plans} <= orders


def test_a_step_called_start_is_a_step_unless_it_only_marks_the_start(tmp_path):
    steps = ["START", "Close the door", "Start", "End", "Stir", "END"]
    (read,) = lap_nb.read_written(written(tmp_path, steps, [(n, n + 1) for n in range(5)]))
    assert (read.steps, read.edges) == (tuple(steps[1:5]), ((0, 1), (1, 2), (2, 3)))


@pytest.mark.parametrize("seed", range(0, 60, 3))
def test_steps_with_gaps_between_them_are_read_in_their_order(seed, tmp_path):
    steps, edges = random_graph(seed)
    path, orders, chance = written(tmp_path, steps, edges), every_order(steps, edges), random.Random(seed)
    order = chance.choice(sorted(orders))
    for _ in range(4):
        given = [order[place] for place in sorted(chance.sample(range(len(order)), 2))]
        plan = tuple(lap_nb.next_steps(path, [f"text:{step}" for step in given]).plans[0].names)
        beginnings = [
            iter(one[: len(one) - len(plan)]) for one in orders if one[len(one) - len(plan) :] == plan
        ]
        assert any(all(step in beginning for step in given) for beginning in beginnings), (given, plan)


@pytest.mark.parametrize("method", ["procedure", "counts"])
def test_advice_keeps_to_the_graph_of_a_filmed_task(method, tmp_path):
    steps = ["toast", "tomato", "cheese", "pile", "serve"]
    splits = ["train"] * 5 + ["val", "test"]
    rows = [
        f"v{v},lunch,{split},{step},{n},{n + 1}"
        for v, split in enumerate(splits)
        for n, step in enumerate(steps)
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["video,task,split,action,start,end", *rows]))
    (tmp_path / "procedures").mkdir()
    edges = [(0, 3), (1, 3), (2, 3), (3, 4)]
    written(tmp_path, steps, edges).rename(tmp_path / "procedures/lunch.json")
    run = lap_nb.run(out=tmp_path / "run", dataset="custom", data=tmp_path, method=method, recogniser="truth")
    answer = lap_nb.next_steps(run, ["text:toast", "text:cheese"], horizon="auto")
    assert [plan.names for plan in answer.plans] == [["tomato", "pile", "serve"]]
    assert lap_nb.next_steps(run, "text:toast", horizon=1).plans[0].names == ["tomato"], (
        "As the videos prefer"
    )
    for plan in lap_nb.plan(run, "text:cheese", "text:toast").plans:
        assert plan.names == ["cheese", "tomato", "toast"]
