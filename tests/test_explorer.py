"""The explorer's callbacks, called directly, on real runs of the tiny dataset."""

import json
import shutil
from html import escape

import pytest
import torch

import lap_nb
from lap_nb.answering import loading
from lap_nb.explorer.footage import Footage
from lap_nb.explorer.what_if import Question, WhatIf, saved_outcome
from lap_nb.lap import controls
from lap_nb.lap.captioner.from_features import FastCaptioner
from lap_nb.runs.catalogue import METHODS
from lap_nb.video.decoding import read_frames

WITH_THRESHOLD = {"lap", "lap-reference"}
WITHOUT_OVERRIDE = {"hsr"}
WITH_DENOISER = [name for name in METHODS if name.startswith("lap")] + ["pdpp"]


@pytest.fixture(scope="module")
def run_of(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")

    def run(method, **settings):
        name = "-".join(map(str, [getattr(method, "__name__", method), *settings.values()]))
        return lap_nb.run(**tiny | settings, method=method, out=folder / name)

    return run


def page(explorer, *names):
    return "".join(explorer.panels[name].value for name in names or explorer.panels)


def copied(run, tmp_path, **settings):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    metrics = json.loads((folder / "metrics.json").read_text())
    metrics["settings"] |= settings
    (folder / "metrics.json").write_text(json.dumps(metrics))
    return folder


@pytest.mark.parametrize("method", [*WITH_DENOISER, "hsr", "probe", "lookup"])
def test_every_method_can_be_explored_without_a_captioner(run_of, method, monkeypatch):
    run = run_of(method)
    loading._load.cache_clear()
    monkeypatch.setattr(FastCaptioner, "build", lambda *_: pytest.fail("GPT-2 was loaded"))
    explorer = lap_nb.explore(run)
    assert explorer.threshold.disabled == (method not in WITH_THRESHOLD)
    assert explorer.goal.disabled == (method in WITHOUT_OVERRIDE)
    assert ("uses test labels" in page(explorer, "heading")) == (
        method in ("lap-reference", "lap-oracle", "lookup")
    )
    assert "has no video file" in page(explorer, "start-frames")
    explorer.next.click()
    assert explorer.window.value == 1 and "as saved" in page(explorer, "plans")

    if method in WITH_DENOISER:
        for sampler in explorer.what_if.samplers:
            explorer.sampler.value = sampler
            assert f"pass {explorer.step.max} of" in page(explorer, "denoising")
        explorer.sampler.value = "ddim"
        last = page(explorer, "denoising")
        explorer.step.value = 1
        assert "pass 1 of 10" in page(explorer, "denoising") and "pass 10 of 10" in last
    if method not in WITHOUT_OVERRIDE:
        start, *_, goal = run.predictions[-1]["truth"]
        explorer.start.value, explorer.goal.value = start, goal
        best = next(iter(explorer.what_if.outcome(Question(1, overrides=(start, goal))).plans))
        assert (best[0], best[-1]) == (start, goal)
        assert "with your changes" in page(explorer, "plans") and "Set by you" in page(explorer, "goal-end")
        explorer.next.click()
        assert (explorer.start.index, explorer.goal.index) == (0, 0) and "as saved" in page(explorer, "plans")
    assert "lap-error" not in page(explorer)


@pytest.mark.parametrize("method", WITH_DENOISER)
def test_the_denoising_ends_in_the_saved_plan(run_of, method):
    run = run_of(method)
    questions = WhatIf(Footage(run))
    for window, record in enumerate(run.predictions):
        guesses = questions.trajectory(Question(window), questions.samplers[0])
        assert guesses[-1].argmax(1).tolist() == record["plan"]


@pytest.mark.parametrize("method", sorted(WITH_THRESHOLD))
def test_the_slider_gives_what_a_run_at_that_threshold_gives(run_of, method):
    lenient, strict = run_of(method), run_of(method, threshold=1.01)
    assert all(record["recognised"] == [-1, -1] for record in strict.predictions)
    for source, target in ((lenient, strict), (strict, lenient)):
        questions, threshold = WhatIf(Footage(source)), target.metrics["settings"]["threshold"]
        for window, record in enumerate(target.predictions):
            found, expected = questions.outcome(Question(window, threshold)), saved_outcome(record)
            assert found.ends == expected.ends and not found.is_saved
            unpadded = {plan: p for plan, p in expected.plans.items() if plan[0] != plan[1]}
            assert found.plans.keys() <= unpadded.keys() and found.best == next(iter(unpadded))
            assert found.plans == pytest.approx({plan: unpadded[plan] for plan in found.plans}, abs=0.02)

    explorer = lap_nb.explore(lenient)
    explorer.threshold.value = 1.01
    assert "✗ unknown" in page(explorer, "start-end")
    explorer.reset.click()
    assert explorer.threshold.value == 0.5 and "as saved" in page(explorer, "plans")


def test_a_random_end_stays_the_one_that_the_run_drew(run_of):
    run = run_of("lap", threshold=1.01, below_threshold="random")
    questions = WhatIf(Footage(run))
    assert all(questions.outcome(Question(n, 1.05)).is_saved for n in range(len(run.predictions)))


def test_a_unet_run_by_ddpm_is_planned_again_by_ddim(run_of):
    settings = {
        "denoiser": "unet",
        "sampler": "ddpm",
        "planner_steps": 2,
        "diffusion_steps": 12,
        "samples": 1,
    }
    explorer = lap_nb.explore(run_of("lap-oracle", **settings))
    explorer.start.label = "(unknown)"
    assert "by DDIM" in page(explorer, "plans")
    explorer.sampler.value = "ddpm"
    assert "pass 12 of 12" in page(explorer, "denoising")


class AlwaysZero(lap_nb.Method):
    def plan(self, starts, goals):
        return torch.zeros(len(starts), self.settings.horizon, dtype=torch.long)


def test_an_own_method_shows_its_saved_plans_and_switching_keeps_the_window(run_of):
    explorer = lap_nb.explore(run_of("lap"), str(run_of(AlwaysZero).folder))
    explorer.window.value, explorer.threshold.value, explorer.start.value = 3, 1.02, 2
    explorer.run.index = 1
    assert explorer.window.value == 3 and explorer.threshold.disabled and explorer.start.disabled
    assert "name your class again" in page(explorer, "limits") and not page(explorer, "denoising")
    assert page(explorer, "plans").count("boil water") >= 3 and "lap-error" not in page(explorer)
    explorer.run.index = 0
    assert explorer.threshold.value == 0.5 and "as saved" in page(explorer, "plans")


def test_the_failure_filter(run_of, tmp_path):
    perfect = copied(run_of("probe"), tmp_path)
    lines = [json.dumps(record | {"plan": record["truth"]}) for record in run_of("probe").predictions]
    (perfect / "predictions.jsonl").write_text("\n".join(lines))
    run = run_of("lap", threshold=1.01)
    explorer = lap_nb.explore(run, perfect)
    explorer.failures.value = True
    wrong = [n for n, record in enumerate(run.predictions) if record["plan"] != record["truth"]]
    assert wrong and [index for _, index in explorer.window.options] == wrong
    explorer.previous.click()
    assert explorer.window.value == wrong[-1]

    explorer.run.index = 1  # This run got the window right, and keeps it in view.
    assert explorer.window.value == wrong[-1] and explorer.window.label.startswith("✓")
    explorer.run.index = 0
    assert explorer.window.value == wrong[-1] and len(explorer.window.options) == len(wrong)

    explorer = lap_nb.explore(perfect)
    explorer.failures.value = True
    explorer.next.click()
    assert "no failures" in page(explorer, "plans") and not page(explorer, "start-end", "denoising")
    explorer.failures.value = False
    assert "as saved" in page(explorer, "plans")


def shown_plan(explorer):
    return explorer.what_if.outcome(explorer._asked()).best


def test_one_procedure_run_is_asked_every_question(run_of):
    run = run_of("procedure")
    explorer = lap_nb.explore(run)
    explorer.window.value = 1
    assert "<svg" in page(explorer, "graph") and "as saved" in page(explorer, "plans")
    explorer.horizon.value = 2
    assert "No plan of 2 steps fits" in page(explorer, "plans")
    explorer.goal.value = run.predictions[1]["truth"][1]
    assert len(shown_plan(explorer)) == 2
    explorer.goal.index = 0
    explorer.horizon.value = "auto"
    assert "3 steps" in page(explorer, "plans") and "4 steps" in page(explorer, "plans")
    explorer.question.value = "next"
    assert explorer.goal.disabled and page(explorer, "start-end").count("✓") == 1
    explorer.horizon.value = 1
    assert list(shown_plan(explorer)) == run.predictions[1]["truth"][:1]
    explorer.window.value = 0
    assert "nothing is done yet" in page(explorer, "plans") and not page(explorer, "graph")
    explorer.reset.click()
    assert "as saved" in page(explorer, "plans") and "lap-error" not in page(explorer)


def test_plans_are_marked_only_where_there_is_a_truth(run_of):
    run = run_of("procedure")
    explorer = lap_nb.explore(run)
    explorer.window.value = 1
    explorer.goal.value, explorer.horizon.value = run.predictions[1]["truth"][1], 2
    shown = page(explorer, "plans")
    assert "not marked" in shown and not any(word in shown for word in ("✓", "✗", "Truth", "Before"))
    explorer.goal.index, explorer.horizon.value = 0, "auto"
    rows = [row for row in page(explorer, "plans").split("<tr>") if "%</td>" in row]
    assert {(row.count("<td") == 4, "✓" in row or "✗" in row) for row in rows} == {
        (True, True),
        (False, False),
    }
    explorer.question.value = "next"
    for steps in (1, 2):
        explorer.horizon.value = steps
        assert list(shown_plan(explorer)) == run.predictions[1]["truth"][:steps]
        best = page(explorer, "plans").split("<tr>")[3]
        assert best.count("✓") == steps and "no longer right" not in page(explorer)


def test_a_run_that_cannot_answer_says_so_and_keeps_the_question(run_of):
    explorer = lap_nb.explore(run_of("procedure"), run_of("lap"), run_of("procedure", question="length"))
    explorer.window.value, explorer.question.value, explorer.horizon.value = 1, "next", 2
    answer = page(explorer, "plans")
    explorer.run.index = 1
    assert "lap: cannot say what comes next" in page(explorer, "plans")
    explorer.run.index = 0
    assert (explorer.question.value, explorer.horizon.value, page(explorer, "plans")) == ("next", 2, answer)
    explorer.run.index, explorer.question.value = 1, "ends"
    assert "plans only the 3 steps" in page(explorer, "plans")
    explorer.reset.click()
    for index, steps in ((2, "auto"), (1, 3)):  # What nobody chose follows the run.
        explorer.run.index = index
        assert explorer.horizon.value == steps and "as saved" in page(explorer, "plans")
    explorer.run.index, explorer.horizon.value = 0, "auto"
    for index in (2, 0):  # A choice outlasts a run whose own it happens to be.
        explorer.run.index = index
        assert explorer.horizon.value == "auto"


@pytest.mark.parametrize("settings", [{"question": "length"}, {"question": "next"}, {"give_task": True}])
def test_a_run_of_a_wider_question_is_asked_again_as_it_was_scored(run_of, settings):
    run = run_of("procedure", short_videos="drop", **settings)  # Only scoring pads a plan.
    explorer = lap_nb.explore(run)
    explorer.previous.click()
    record, questions = run.predictions[-1], explorer.what_if
    assert "as saved" in page(explorer, "plans") and "lap-error" not in page(explorer)
    assert ("Done so far" in page(explorer)) == (settings == {"question": "next"})
    again = questions._plan(explorer._asked(), saved_outcome(record).ends)
    saved = saved_outcome(record).plans
    assert again.best == next(iter(saved))
    for plan, probability in again.plans.items():  # The explorer lists more plans than a run saves.
        assert probability == pytest.approx(saved.get(plan, min(probability, *saved.values())), abs=1e-4)
    explorer.question.value = "ends"
    explorer.goal.value = record["truth"][-2]
    assert shown_plan(explorer)[-1] == record["truth"][-2]


def test_a_run_without_the_window_does_not_lose_it(run_of):
    explorer = lap_nb.explore(run_of("procedure", question="length"), run_of("procedure", question="next"))
    explorer.previous.click()
    chosen = explorer.window.label
    explorer.run.index = 1
    assert explorer.window.label != chosen
    explorer.run.index = 0
    assert explorer.window.label == chosen


def test_a_search_narrows_the_ends_and_keeps_the_override(run_of):
    run = run_of("lookup")
    explorer = lap_nb.explore(run)
    assert explorer.goal.options[1][1] == run.predictions[0]["truth"][-1]
    explorer.goal_search.value = "TOAST"
    assert [label for label, _ in explorer.goal.options] == ["(not changed)", "warm toast"]
    explorer.goal.index = 1
    explorer.goal_search.value = "jam"
    assert explorer.goal.label == "warm toast" and len(explorer.goal.options) == 3
    assert "No task has both" in page(explorer, "plans")
    explorer.start.value, explorer.goal.value = 4, 5  # From "slice bread" to "spread jam".
    assert "Before" in page(explorer, "plans") and "The best plan" in page(explorer, "plans")
    explorer.reset.click()
    assert (explorer.goal_search.value, explorer.goal.index) == ("", 0)


@pytest.mark.parametrize("method", ["lap", "pdpp"])
def test_a_run_copied_away_from_its_data(run_of, tiny, tmp_path, method):
    elsewhere = tmp_path / "elsewhere"
    folder = copied(run_of(method), tmp_path, data=str(elsewhere / "data"), cache=str(elsewhere / "cache"))
    explorer = lap_nb.explore(folder)
    assert "is not here" in page(explorer, "start-frames") and "as saved" in page(explorer, "plans")
    assert ("No denoising" in page(explorer, "denoising")) == (method == "pdpp")
    assert "guess at pass" in page(lap_nb.explore(folder, data=tiny["data"]), "denoising")
    assert not elsewhere.exists()


def test_frames_are_those_of_the_two_observations(tmp_path):
    run = lap_nb.run(dataset="demo", method="lookup", demo_videos=3, out=tmp_path / "run")
    footage = Footage(run)
    assert run.predictions[1]["span"] == [6, 18]
    expected = read_frames(footage.window(1).video.video_file, [5.5, 6.5, 7.5, 17.5, 18.5, 19.5])
    assert [frames.tolist() for frames in footage.frames(1)] == [expected[:3].tolist(), expected[3:].tolist()]
    explorer = lap_nb.explore(tmp_path)
    assert page(explorer).count("<img") == 6 and "synthetic data" in page(explorer, "heading")


@pytest.mark.parametrize(
    ("lost", "panel", "message"),
    [
        ("model/stage.json", "limits", "folder is missing"),
        ("model/planner/config.json", "denoising", "missing, cut off or changed"),
        ("captions.json", "limits", "captions.json, which is missing"),
        ("predictions.jsonl", "error", "cannot be read"),
        ("actions.json", "error", "actions.json"),
    ],
)
def test_a_damaged_run_says_what_is_wrong_and_shows_nothing_stale(run_of, tmp_path, lost, panel, message):
    folder = copied(run_of("lap"), tmp_path)
    (folder / lost).unlink()
    explorer = lap_nb.explore(run_of("probe"), folder)
    explorer.run.index = 1
    explorer.next.click()
    assert message in page(explorer, panel) and "Unexpected" not in page(explorer)
    assert ("as saved" in page(explorer, "plans")) == (panel != "error")
    explorer.run.index = 0
    assert "as saved" in page(explorer, "plans") and "lap-error" not in page(explorer)


def test_a_fault_in_a_callback_is_shown(run_of, monkeypatch):
    explorer = lap_nb.explore(run_of("lap"))
    monkeypatch.setattr(controls.LapControls, "ends_at", lambda *given, **options: 1 / 0)
    explorer.threshold.value = 0.9
    assert "ZeroDivisionError" in page(explorer, "plans") and "as saved" not in page(explorer)
    explorer.reset.click()
    assert "lap-error" not in page(explorer)


def test_text_stays_text(run_of, tmp_path):
    folder, text = copied(run_of("lap"), tmp_path), "<i>pay</i> $5 & $6"
    for name, old in (("actions.json", '"name": "'), ("captions.json", '"texts": ["')):
        compact = json.dumps(json.loads((folder / name).read_text()))
        (folder / name).write_text(compact.replace(old, old + text))
    explorer = lap_nb.explore(folder)
    for panel in ("start-end", "goal-captions", "plans", "denoising"):
        assert escape(text) in page(explorer, panel)
    assert "<i>" not in page(explorer)


def test_bad_sources_are_refused_and_one_bad_run_hides_no_others(run_of, tmp_path):
    for source, message in (
        (tmp_path / "nowhere", "holds no finished run"),
        ([], "is empty"),
        (3, "not a run"),
    ):
        with pytest.raises(lap_nb.LapError, match=message):
            lap_nb.explore(source)
    copied(run_of("probe"), tmp_path)
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "metrics.json").write_text('{"accuracy": 1}')
    explorer = lap_nb.explore(tmp_path)
    assert len(explorer.run.options) == 1 and "Left out" in page(explorer, "heading")
