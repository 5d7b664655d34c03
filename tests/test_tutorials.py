"""The tutorials show no tests, so what they claim is checked here, on the variables that they leave."""

import re
from contextlib import chdir
from types import SimpleNamespace

import pytest
import torch
from notebook_runner import NBS, TUTORIALS, execute, load
from PIL import Image

import lap_nb
from lap_nb.lap.matcher.matchers import rouge_scores
from lap_nb.lap.planner.diffusion import cosine_signal


@pytest.fixture
def after(notebook_cache, tmp_path):
    with chdir(tmp_path):
        yield lambda name: SimpleNamespace(**execute(load(TUTORIALS[name]), tmp_path))


def beats_guessing(run):
    return run.metrics["sr"] >= run.metrics["blind_sr"] + 20


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_shows_no_tests(name):
    code = "\n".join(cell.source for cell in load(TUTORIALS[name]).cells if cell.cell_type == "code")
    assert not re.search(r"\bassert\b|test_eq|#\|", code)


def test_lap_in_one_page_agrees_with_lap(after):
    page = after("lap_in_one_page")
    assert page.truths == [tuple(record["truth"]) for record in page.run.predictions]
    assert page.scores["SR"] >= page.run.metrics["sr"] - 15 and beats_guessing(page.run)
    same_ends = [
        plan[::2] == tuple(r["recognised"]) for plan, r in zip(page.plans, page.run.predictions, strict=True)
    ]
    assert sum(same_ends) >= 0.75 * len(same_ends)
    torch.testing.assert_close(page.signal, cosine_signal(200))
    ours = [[page.rouge(caption, text) for text in page.descriptions] for caption in page.captions]
    assert rouge_scores(page.captions, page.descriptions) == pytest.approx(
        torch.tensor(ours).numpy(), abs=1e-6
    )
    page.recognise.__globals__["threshold"] = 1.1
    assert (
        page.recognise(page.captions) == page.UNKNOWN
        and len(page.plan(page.demo.start, page.demo.goal)[0]) == 3
    )


def test_the_tour(after):
    tour = after("tour")
    assert beats_guessing(tour.run)
    assert tour.answer.recognised[1] == "add label" and len(tour.answer.lengths) > 1
    assert tour.upcoming.task == "make tea" and tour.upcoming.recognised == ["add tea bag", "pour water"]
    explorer = lap_nb.explore()
    explorer.threshold.value = 1.05
    assert "with your changes" in explorer.panels["plans"].value
    explorer.run.index, explorer.horizon.value = 1, "auto"
    assert "<svg" in explorer.panels["graph"].value
    assert not any("lap-error" in panel.value for panel in explorer.panels.values())


def test_a_method_of_your_own(after):
    page = after("own_method")
    assert not page.tuning.failures and page.mine.metrics["options"] == {"k": page.k}
    assert len(page.answer.plans[0].ids) == 3


def test_a_part_of_your_own(after):
    page = after("own_part")
    assert len(page.recited.captions[0][0]["texts"]) == 5 and page.flat.metrics["options"]["hidden"] == 256
    assert all(map(beats_guessing, (page.recited, page.letters, page.flat)))
    assert page.answer.recognised == [page.first_step] and page.answer.plans
    assert not (page.centroids.folder / "model/captioner").exists()


def test_the_readmes_example(notebook_cache, tmp_path):
    recipe, start, goal = (
        NBS.parent / "docs/example" / name for name in ("recipe.md", "start.png", "goal.png")
    )
    assert lap_nb.plan(recipe, start, goal).plans[0].ids == [2, 3, 4]
    assert "before the start" in lap_nb.plan(recipe, goal, start).notes[-1]
    assert not lap_nb.plan(recipe, start, goal, horizon=5).plans  # The whisk is not taken for the first step.
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    unknown = lap_nb.plan(recipe, tmp_path / "black.png", goal)
    assert (unknown.recognised[0], unknown.plans) == ("unknown", [])
    assert "The start matches none of the steps" in unknown.notes[-1]
