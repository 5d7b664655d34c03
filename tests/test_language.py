"""Words, descriptions, the review tool, and the files that ship with the package."""

import json
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.tokenize import tokenize

from lap_nb.authoring.review import GraphReview
from lap_nb.core.messages import LapError
from lap_nb.core.words import words
from lap_nb.datasets.readers import read_benchmark
from lap_nb.demo.videos import DEMO_ACTIONS
from lap_nb.problem.dataset import Action, Dataset, Step, Video
from lap_nb.problem.descriptions import (
    ASSETS,
    DESCRIPTIONS,
    GRAPHS,
    describe_actions,
    make_distinct,
    match_entries,
    shipped_file,
)
from lap_nb.problem.graphs import graph_problems, load_graphs, parse_graph
from lap_nb.video.decoding import write_video

DATA = Path(__file__).parents[2] / "shared/data"
SIZES = {"niv": 48, "crosstask105": 105, "crosstask133": 133, "coin": 778, "captaincook4d": 350}
SIZES |= {"captaincook4d_short": 350, "demo": len(DEMO_ACTIONS)}
TIRE = Dataset("niv", tuple(Action(name, "Changing a car tire") for name in ("jack up", "jack down")), ())
seeded = settings(derandomize=True, deadline=None, database=None)


def bags(texts):
    return {tuple(sorted(words(text))) for text in texts}


@seeded
@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_words_are_rouge_scores(text):
    assert words(text) == tokenize(text, None)


@seeded
@given(st.lists(st.tuples(st.text("ab 12.切", max_size=4), st.sampled_from(["", "a", "1", "?"]))))
def test_descriptions_always_end_up_distinct(pairs):
    texts = make_distinct([text for text, _ in pairs], [task for _, task in pairs])
    assert len(bags(texts) - {()}) == len(pairs)
    assert all(new.startswith(old) for new, (old, _) in zip(texts, pairs, strict=True))


def test_a_users_file_is_matched_by_name_and_task(tmp_path):
    actions = (Action("stir", "Tea"), Action("stir", "Soup"), Action("茹でる", "Soup"))
    with DESCRIPTIONS.editing(tmp_path / "mine.json") as entries:
        for index, action in enumerate(reversed(actions)):
            text = f"{action.name} the {action.task}"
            entries.append({"id": index, "action": action.name, "task": action.task, "description": text})
    described = describe_actions(Dataset("custom", actions, ()), str(tmp_path / "mine.json"))
    assert described == ["stir the Tea", "stir the Soup", "茹でる the Soup"]


@pytest.mark.parametrize("entries", [None, {}, [None], [{"action": 3}], [{"action": "jack up", "task": []}]])
def test_misshapen_files_give_a_message(tmp_path, entries):
    path = tmp_path / "graphs.json"
    path.write_text(json.dumps({"format": "lap_nb.state_graphs", "version": 1, "graphs": entries}))
    with pytest.raises(LapError, match="graphs.json"):
        load_graphs(TIRE, path)


def shipped_entries(folder, name, entry_format):
    path = ASSETS / folder / f"{name}.json"
    assert json.loads(path.read_bytes())["written_by"] == "model"
    entries = entry_format.read(path)
    assert [entry["id"] for entry in entries] == list(range(SIZES[name]))
    return entries


@pytest.mark.parametrize("name", ["niv", "crosstask105", "crosstask133", "captaincook4d_short"])
def test_shipped_descriptions(name):
    entries = shipped_entries("descriptions", name, DESCRIPTIONS)
    assert all(words(entry["description"]) for entry in entries)
    if not name.endswith("_short"):  # Short names repeat, as real ones do; that is the ablation.
        assert len(bags(entry["description"] for entry in entries)) == len(entries)


@pytest.mark.parametrize("name", ["niv", "crosstask105", "crosstask133", "coin", "captaincook4d", "demo"])
def test_shipped_graphs(name):
    entries = shipped_entries("graphs", name, GRAPHS)
    graphs = [parse_graph(Action(entry["action"], entry["task"]), entry) for entry in entries]
    assert [(graph.action, graph_problems(graph)) for graph in graphs if graph_problems(graph)] == []
    assert all(entry["reviewed"] is False for entry in entries)
    assert len({(frozenset(graph.before), frozenset(graph.after)) for graph in graphs}) == len(graphs)


def check_covered(dataset):
    entries = GRAPHS.read(shipped_file("graphs", dataset))
    assert match_entries(dataset.actions, entries) == entries
    assert len(load_graphs(dataset)) == len(dataset.actions)
    assert len(bags(describe_actions(dataset))) == len(dataset.actions)
    assert all(describe_actions(dataset, "names"))


def test_the_demo_is_covered():
    check_covered(Dataset("demo", tuple(DEMO_ACTIONS), ()))


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the benchmarks' annotations")
@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("niv", 105), ("crosstask", 105), ("crosstask", 133), ("coin", 105), ("captaincook4d", 105)],
)
def test_the_real_actions_are_covered(name, vocabulary, capsys):
    check_covered(read_benchmark(name, DATA / name, vocabulary=vocabulary))
    assert "not in the shipped" not in capsys.readouterr().err


def test_review_never_writes_into_the_package(tmp_path):
    shipped = ASSETS / "graphs/niv.json"
    (tmp_path / "link.json").symlink_to(shipped)
    for out in (shipped, tmp_path / "link.json"):
        with pytest.raises(LapError, match="part of the package"):
            GraphReview(TIRE, out)


class Tab:
    """A browser tab, as the kernel sees it. It shows no answer while `is_waiting` for a busy kernel."""

    def __init__(self, review, action=0):
        self.review, self.is_waiting, self.action, self.draft, self.form = review, False, action, None, {}
        self.name = uuid4().hex
        self.send("open")

    def send(self, request, **typed):
        self.form = self.form | typed
        answer = self.review.answer(self.name, 0, request, self.action, self.draft, self.form)
        if "error" in answer:
            return answer["error"]
        if not self.is_waiting:
            self.action, self.form, self.disabled = answer["action"], answer["form"], answer["disabled"]
            self.panels, self.draft = answer["panels"], answer["draft"]
        return answer["panels"]["status"]


@pytest.fixture(params=["one kernel", "two kernels"])
def tabs(request, tmp_path):
    reviews = [GraphReview(TIRE, tmp_path / "graphs.json") for _ in range(2)]
    return Tab(reviews[0]), Tab(reviews[request.param == "two kernels"])


def first_entry(folder):
    return match_entries(TIRE.actions, GRAPHS.read(folder / "graphs.json"))[0]


def test_two_reviewers_of_one_box_both_keep_their_words(tabs, tmp_path):
    first, second = tabs
    first.send("save", answer="Mine.")
    for _ in range(2):
        status = second.send("approve", answer="Theirs.")
        assert "Not saved" in status and "Mine." in status
        assert (first_entry(tmp_path)["answer"], second.form["answer"]) == ("Mine.", "Theirs.")
    second.send("checked")
    second.send("approve")
    entry = first_entry(tmp_path)
    assert (entry["answer"], entry["reviewed"], entry["history"][-1]["answer"]) == ("Theirs.", True, "Mine.")


def test_nobody_approves_or_replaces_words_they_have_not_seen(tabs, tmp_path):
    first, second = tabs
    first.send("save", answer="New.")
    second.is_waiting = True
    second.send("approve")
    second.send("save", question="Typed meanwhile?")
    second.is_waiting = False
    assert "someone else" in second.send("edit") and {"approve", "save"} <= {*second.disabled}
    assert (first_entry(tmp_path)["answer"], first_entry(tmp_path)["reviewed"]) == ("New.", False)
    assert (second.form["answer"], second.form["question"]) == ("New.", "Typed meanwhile?")
    assert "someone else" not in second.send("checked") and "approve" not in second.disabled


def test_clicks_that_wait_for_a_busy_kernel_all_take_effect(tabs, tmp_path):
    tab, _ = tabs
    tab.is_waiting = True
    tab.send("save", answer="One.")
    tab.send("approve", answer="Two  spaces.")
    tab.send("save")
    tab.send("edit", answer="A slip.")
    tab.send("discard", answer="Two spaces.")
    assert (first_entry(tmp_path)["answer"], first_entry(tmp_path)["reviewed"]) == ("Two spaces.", True)
    assert not list(tmp_path.glob("*.drafts"))


def test_a_save_leaves_another_tabs_draft_which_then_yields_to_it(tabs, tmp_path):
    leaving, staying = tabs
    leaving.send("edit", answer="Mine.")
    staying.send("edit", question="Theirs?")
    staying.send("save")
    back = Tab(GraphReview(TIRE, tmp_path / "graphs.json"))
    assert back.form["answer"] == "Mine." and "1 unsaved (jack up)" in back.panels["status"]
    assert "someone else" in back.send("save") and back.form["question"] == "Theirs?"
    back.send("checked")
    back.send("save")
    assert first_entry(tmp_path)["answer"] == "Mine." and not list(tmp_path.glob("*.drafts"))


def test_discard_does_not_cancel_a_save_that_was_refused(tabs, tmp_path):
    tab, _ = tabs
    tab.is_waiting = True
    tab.send("save", answer="Careful words.", question="")
    tab.send("edit", answer="Careful words. A slip")
    assert "Not saved" in tab.send("discard", answer="Careful words.")
    assert Tab(GraphReview(TIRE, tmp_path / "graphs.json")).form["answer"] == "Careful words."


def test_a_tab_that_opens_anothers_draft_cannot_overwrite_it(tmp_path):
    review = GraphReview(TIRE, tmp_path / "graphs.json")
    Tab(review).send("edit", answer="Mine, unsaved.")
    later = Tab(review)
    later.send("edit", answer="Mine, unsaved. O")
    later.send("approve", answer="Other.")
    back = Tab(review)
    assert back.form["answer"] == "Mine, unsaved."
    back.form = review.answer("", 0, "open", 0, None, {})["seen"]  # As the page does on Discard.
    assert "0 unsaved" in back.send("discard") and back.form["answer"] == "Other."


def test_messages_that_arrive_late_go_to_the_draft_that_was_shown(tabs, tmp_path):
    late, other = tabs
    Tab(other.review, action=1).send("approve")
    other.send("save", answer="Theirs.")
    late.is_waiting = True
    late.send("skip")
    assert "someone else" in late.send("approve", question="Typed late?")
    assert (first_entry(tmp_path)["answer"], first_entry(tmp_path)["reviewed"]) == ("Theirs.", False)
    assert Tab(late.review).form["question"] == "Typed late?" != Tab(late.review, action=1).form["question"]


def test_namesakes_have_a_draft_each(tmp_path):
    twins = Dataset("custom", (Action("aim", "bowling"),) * 2, ())
    review = GraphReview(twins, tmp_path / "graphs.json")
    for action, text in ((1, "Second."), (0, "First.")):
        tab = Tab(review, action)
        assert tab.form["answer"] == ""
        tab.send("edit", answer=text)
    again = GraphReview(twins, tmp_path / "graphs.json")
    assert [Tab(again, action).form["answer"] for action in (0, 1)] == ["First.", "Second."]


def test_a_damaged_file_of_drafts_is_named_and_does_not_stop_a_save(tabs, tmp_path):
    tab, _ = tabs
    tab.review.drafts.notes.path.write_text("{")
    said = tab.send("save", answer="Mine.")
    assert "Saved to" in said and ".drafts" in said and first_entry(tmp_path)["answer"] == "Mine."
    with pytest.raises(LapError, match="drafts"):
        GraphReview(TIRE, tmp_path / "graphs.json")


def test_a_failed_save_keeps_the_draft(tmp_path):
    out = tmp_path / "graphs.json"
    tab = Tab(GraphReview(TIRE, out))
    out.write_text("{broken by hand")
    assert "not valid JSON" in tab.send("save", answer="Mine.") and out.read_text() == "{broken by hand"
    out.unlink()
    tab.send("save")
    assert load_graphs(TIRE, out)[0].answer == "Mine."


def test_review_shows_frames_and_can_write_a_graph_from_nothing(tmp_path):
    write_video(tmp_path / "a.mp4", [np.zeros((32, 32, 3), np.uint8)] * 8, 4)
    video = Video("a", "", "train", (Step(0, 0, 2),), video_file=tmp_path / "a.mp4")
    dataset = Dataset("custom", (Action("<b>stir</b>"),), (video,))
    tab = Tab(GraphReview(dataset, tmp_path / "graphs.json"))
    assert tab.panels["action"].count("<img") == 3 and "<b>stir" not in tab.panels["action"]
    assert "none of the objects" in tab.send("save", **{box: box for box in tab.form})
    assert not (tmp_path / "graphs.json").exists()
    tab.send("approve")
    assert load_graphs(dataset, tmp_path / "graphs.json")[0].after[2][1] == "after.2.1"
