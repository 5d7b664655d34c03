"""A user's captioner, matcher or planner works wherever a built-in one does."""

from collections.abc import Callable
from itertools import product

import pytest
import torch
from tiny import ACTIONS, as_arguments

import lap_nb
from lap_nb.cli.main import main
from lap_nb.explorer.what_if import Question
from lap_nb.problem.parts import read_tensors
from lap_nb.runs.catalogue import PARTS, choose_classes
from lap_nb.runs.presets import ignored_options, resolve_settings

MINE = """
import json
import torch
from safetensors.torch import load_file, save_file
import lap_nb

class Keeps:
    def save(self, folder):
        save_file(self.known, folder / "known.safetensors")
    def restore(self, folder):
        self.known = load_file(folder / "known.safetensors")
    def fit_means(self, data):
        clips, actions = data.steps()
        means = [clips.features[actions == a].mean((0, 1)) for a in actions.unique()]
        self.known = {"means": torch.stack(means)}
    def distances(self, clips):
        return torch.cdist(clips.features.mean(1), self.known["means"])

class Reciter(Keeps, lap_nb.Captioner):
    class Options(lap_nb.Options):
        filler: str = "now"
    def fit(self, data):
        self.fit_means(data)
    def caption(self, clips):
        nearest = self.distances(clips).argmin(1).tolist()
        return [[f"{self.options.filler} {self.descriptions[a]}".strip()] * (1 + a % 2) for a in nearest]

class Within(lap_nb.Matcher):
    def scores(self, captions, descriptions):
        return [[0.75 * (wanted in said) for wanted in descriptions] for said in captions]

class Bigram(Keeps, lap_nb.Planner):
    class Options(lap_nb.Options):
        smoothing: float = 0.01
    def fit(self, data):
        boundary = len(data.dataset.actions)
        self.known = {}
        for task, videos in data.sequences().items():
            counts = self.known[task] = torch.full((boundary + 1, boundary + 1), self.options.smoothing)
            for video in videos:
                for before, after in zip([boundary, *video], [*video, boundary]):
                    counts[before, after] += 1
    def next_scores(self, histories, task):
        assert all(history and len(self.descriptions) not in history[1:] for history in histories)
        return self.known[task][[history[-1] for history in histories]].log()

class Straight(lap_nb.Planner):
    def propose(self, ends, is_sure):
        return ends[:, [0, 0, 1]]

class Doubtful(Keeps, lap_nb.Recogniser):
    def fit(self, data):
        self.fit_means(data)
    def scores(self, clips):
        return -0.1 * self.distances(clips)

class Wary(Doubtful):
    def is_unknown(self, clips):
        return self.distances(clips).argmin(1) == 0

class Together(Doubtful):
    def scores(self, clips):
        return torch.zeros(len(clips), len(self.descriptions))
    def pair_scores(self, starts, goals, first, last):
        return -self.distances(starts)[:, first] - self.distances(goals)[:, last]
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.py").write_text(MINE)
    return path


@pytest.fixture
def run(tiny, tmp_path):
    def run(name="run", **settings):
        return lap_nb.run(out=tmp_path / name, **tiny | settings)

    return run


def test_all_three_slots_from_the_command_line_and_in_the_explorer(mine, tiny, tmp_path, capsys):
    parts = {"captioner": f"{mine}:Reciter", "matcher": f"{mine}:Within", "planner": f"{mine}:Bigram"}
    given = {"dataset": "custom", "data": tiny["data"], "filler": "then"} | parts
    assert main(["run", "--out", str(tmp_path / "run"), "--method", "lap", *as_arguments(given)]) == 0
    run = lap_nb.open_run(tmp_path / "run")
    assert run.metrics["start_accuracy"] == 100 and run.metrics["sr"] >= 50
    assert run.predictions[0]["scores"] == [0.75, 0.75] and run.captions[0][0]["texts"][0].startswith("then ")
    assert {"captioner", "matcher", "planner"} <= {swap.split(":")[0] for swap in run.metrics["swaps"]}
    assert "ignores" not in capsys.readouterr().err and "decoder" not in run.metrics["options"]

    video = f"{tiny['data']}/features/v20.npy"
    assert main(["plan", str(run.folder), video, video, "--horizon", "4", *as_arguments(parts)]) == 0
    assert "boil water -> drop teabag -> pour milk -> stir cup" in capsys.readouterr().out

    explorer = lap_nb.explore(run, **parts)
    assert "0.75" in explorer.panels["start-captions"].value
    assert explorer.what_if.outcome(Question(0, threshold=0.8)).ends == (-1, -1)
    assert explorer.what_if.outcome(Question(0, overrides=(2, 6))).best == (2, 0, 6)
    explorer.threshold.value = 0.8
    assert not any("lap-error" in panel.value for panel in explorer.panels.values())
    assert "lap-error" not in lap_nb.explore(run).panels["start-captions"].value


def test_a_captioner_that_only_writes_serves_a_sum_too(mine, run):
    metrics = run(method="lap-marginal", captioner=f"{mine}:Reciter").metrics
    assert metrics["start_accuracy"] == 100 and "matcher" in metrics["options"]


def test_the_embedding_matcher_obeys_the_threshold(mine, run):
    given = {"captioner": f"{mine}:Reciter", "matcher": "embedding", "planner": "lookup"}
    lenient, strict = (
        run("lenient", filler="", **given),
        run("strict", filler="x" * 30, threshold=0.999, **given),
    )
    assert (lenient.metrics["start_accuracy"], strict.metrics["unknown_rate"]) == (100, 100)


@pytest.mark.parametrize("method", ["lap", "procedure"])
@pytest.mark.parametrize(
    "question",
    [
        {"horizon": 4},
        {"horizon": 2},
        {"question": "length"},
        {"question": "next", "horizon": 1},
        {"give_task": True},
    ],
    ids=str,
)
def test_a_planner_answers_every_question(method, question, mine, run):
    metrics = run(method=method, planner=f"{mine}:Bigram", recogniser="truth", **question).metrics
    assert metrics["sr"] >= 25 and metrics["top5_sr"] >= 75 and metrics["uses_test_labels"]


def test_a_planners_probabilities_are_calibrated(mine, run):
    def confidence(name, **settings):
        records = run(name, method="probe", planner=f"{mine}:Bigram", **settings).predictions
        return [record["probability"] for record in records]

    doubtful = {"recogniser": f"{mine}:Doubtful"}
    assert min(confidence("fitted", calibrate=True, **doubtful)) > max(confidence("raw", **doubtful))


def test_a_planner_of_whole_plans_says_what_it_cannot_answer(mine, run):
    planner = f"{mine}:Straight"
    record = run(method="lookup", planner=planner).predictions[0]
    assert record["plan"] == [record["truth"][place] for place in (0, 0, 2)]
    with pytest.raises(lap_nb.LapError, match="cannot be 'next'.*Use --method procedure"):
        run("next", method="procedure", planner=planner, question="next")


@pytest.mark.parametrize("method", ["lap", "probe", "counts"])
def test_any_recogniser_can_say_unknown(method, mine, run):
    given = {"method": method, "calibrate": False, "recogniser": f"{mine}:Doubtful"}
    assert run("plain", **given).metrics["unknown_rate"] == 0
    assert run("strict", threshold=0.9, **given).metrics["unknown_rate"] == 100
    for record in run("wary", **given | {"recogniser": f"{mine}:Wary"}).predictions:
        assert [end == -1 for end in record["recognised"]] == [end == 0 for end in record["truth"][::2]]


def test_a_recogniser_may_score_both_ends_together(mine, run, capsys):
    given = {"method": "procedure", "recogniser": f"{mine}:Together"}
    apart, together = run("apart", ends_difference=False, **given), run("together", **given)
    assert together.metrics["start_accuracy"] == 100 > apart.metrics["start_accuracy"]
    assert "pair_scores" not in capsys.readouterr().err
    run("unused", **given | {"method": "probe"})
    assert "pair_scores is used only with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* (1 + a % 2)", "* (a % 2)", "captioner 'Reciter'.*one or more texts"),
        ("for a in nearest]", "for a in nearest[1:]]", "captioner 'Reciter'.*for each of the"),
        ("0.75 *", "75 *", "matcher 'Within': returned the score 75"),
        ("for said in captions]", "for said in captions[:1]]", "matcher 'Within': returned the shape"),
        (
            "histories]].log()",
            "histories]][:, :-1]",
            rf"planner 'Bigram'.*{len(ACTIONS) + 1} actions and the end",
        ),
        ("histories]].log()", "histories]] * torch.nan", "planner 'Bigram': returned NaN"),
        ("def next_scores", "def next_score", "planner 'Bigram': cannot plan"),
    ],
)
def test_a_faulty_part_is_named(old, new, message, mine, run):
    assert old in MINE
    mine.write_text(MINE.replace(old, new))
    with pytest.raises(lap_nb.LapError, match=message):
        run(captioner=f"{mine}:Reciter", matcher=f"{mine}:Within", planner=f"{mine}:Bigram")


@pytest.mark.parametrize(
    ("given", "ignored"),
    [
        ({"method": "lap", "pairs": 3, "threshold": 0.9}, ["pairs"]),
        ({"method": "lap-marginal", "matcher": "embedding", "fix_ends": False}, ["fix_ends", "matcher"]),
        ({"method": "lap-text", "fix_ends": False, "unseen_videos": 2}, ["fix_ends", "unseen_videos"]),
        ({"method": "lap-oracle", "threshold": 0.9}, ["threshold"]),
        ({"method": "lap-reference", "recogniser": "means", "captions": 3}, ["recogniser"]),
        ({"method": "probe", "learned_planner": False, "planner": "counts"}, []),
    ],
)
def test_a_setting_takes_effect_or_is_reported_and_left_at_its_default(given, ignored):
    settings, usual = (
        resolve_settings({"dataset": "demo", **one}) for one in (given, {"method": given["method"]})
    )
    assert ignored_options(settings, given) == ignored
    assert all(
        getattr(settings, name) == (getattr(usual, name) if name in ignored else given[name])
        for name in given
    )


def test_a_sweep_varies_the_parts(mine, tiny, tmp_path):
    given = {"dataset": "custom", "data": tiny["data"], "method": "lookup"}
    swept = lap_nb.sweep(
        out=tmp_path / "out", grid={"planner": [f"{mine}:Bigram", "lookup"]}, smoothing=0.5, **given
    )
    assert [(row["planner"], row["failed"]) for row in swept.rows] == [("Bigram", 0), ("lookup", 0)]
    assert [run.metrics["options"].get("smoothing") for run in swept.runs.values()] == [0.5, None]
    assert torch.tensor([row["sr"] for row in swept.rows]).min() >= 50


@pytest.mark.parametrize(("method", "name"), [("lap", "temperature"), ("procedure", "threshold")])
def test_two_options_never_share_a_value(method, name, mine, run):
    mine.write_text(MINE.replace("smoothing", name))
    with pytest.raises(lap_nb.LapError, match=f"option '{name}': belongs to both .* and 'Bigram'"):
        run(method=method, planner=f"{mine}:Bigram")


def test_any_built_in_parts_go_together():
    for parts in product(PARTS[lap_nb.Recogniser], PARTS[lap_nb.Planner], PARTS[lap_nb.Matcher]):
        assert choose_classes(dict(zip(("recogniser", "planner", "matcher"), parts, strict=True)))


def test_two_recognisers_are_kept_apart_and_either_may_reject(mine, run):
    given = {"method": "lap-fused", "recogniser": "described", "planner": "counts"}
    model = run(second_recogniser="means", **given).folder / "model"
    first, second = (read_tensors(model / name)["starts"] for name in ("centres", "second_recogniser"))
    assert not torch.equal(first, second)
    assert run("wary", second_recogniser=f"{mine}:Wary", **given).metrics["unknown_rate"] > 0
    with pytest.raises(lap_nb.LapError, match="same as the first"):
        run("same", second_recogniser="described", **given)


def test_a_replaced_part_is_named_wherever_the_run_is(mine, run):
    changed = run(method="probe", planner=f"{mine}:Straight")
    assert changed.title.startswith("probe with planner=Straight on")
    rows = lap_nb.compare(changed, run("counts", method="counts")).rows
    assert {row["row"] for row in rows} == {"probe, planner=Straight", "counts"}
    with pytest.raises(lap_nb.LapError, match="run of probe with planner=Straight, which cannot"):
        lap_nb.next_steps(changed, "text:boil water", planner=f"{mine}:Straight")


def test_an_option_is_text_numbers_or_lists_of_them():
    class Prompted(lap_nb.Method):
        class Options(lap_nb.Options):
            prompts: list[str] = []
            squash: Callable | None = None

    given = {"dataset": "demo", "method": Prompted}
    assert resolve_settings(given | {"prompts": "a photo of, a clip"}).prompts == ["a photo of", "a clip"]
    with pytest.raises(lap_nb.LapError, match="'squash': is not a value that a run can store"):
        resolve_settings(given | {"squash": torch.tanh})
