"""Questions that have no answer get no plan and a reason, in Python and in the explorer alike."""

import numpy as np
import pytest
import torch

import lap_nb
from lap_nb.answering import wording
from lap_nb.answering.verdicts import BACKWARDS
from lap_nb.explorer.footage import Footage
from lap_nb.explorer.what_if import Question, WhatIf

TEA = ["boil", "warm", "steep", "pour", "serve"]
EGG = ["crack", "fry"]
LOOKS = dict(zip(TEA + EGG, np.random.default_rng(0).normal(size=(7, 16)), strict=True))


def shown(step):
    return np.tile(LOOKS[step], (3, 1)) + 0.3 * np.random.default_rng(1).normal(size=(3, 16))


@pytest.fixture(scope="module")
def run_of(tiny, tmp_path_factory):
    """Runs on videos that always go one way. The egg is too short for a window, and so is padded."""
    folder, random = tmp_path_factory.mktemp("fixed"), np.random.default_rng(0)
    (folder / "features").mkdir()
    rows = ["video,task,split,action,start,end"]
    for video, split in enumerate(["train"] * 8 + ["val"] * 4 + ["test"] * 2):
        task, steps = ("egg", EGG) if video % 2 else ("tea", TEA)
        if (task, split) == ("egg", "test"):
            steps = ["crack", "fry", "serve"]  # No training video has these ends.
        rows += [f"v{video:02},{task},{split},{step},{8 * n + 2},{8 * n + 5}" for n, step in enumerate(steps)]
        features = np.repeat([LOOKS[step] for step in steps], 8, axis=0)
        np.save(folder / "features" / f"v{video:02}.npy", features + 0.3 * random.normal(size=features.shape))
    (folder / "steps.csv").write_text("\n".join(rows))

    def run(method, **settings):
        out = folder / "-".join([method, *settings])
        return lap_nb.run(out=out, **tiny | {"data": str(folder), "method": method} | settings)

    return run


def refusal(run, start, goal, **asked):
    answer = lap_nb.plan(run, start, goal, **asked)
    assert answer.plans == []
    return answer.notes[-1]


@pytest.mark.parametrize("method", ["procedure", "counts", "probe", "lookup", "lap-oracle"])
def test_named_ends_that_nothing_joins(run_of, method):
    run = run_of(method)
    assert refusal(run, "text:serve", "text:boil") == BACKWARDS
    assert "No task has both" in refusal(run, "text:warm", "text:fry")
    assert "the same step" in refusal(run, "text:warm", "text:warm")
    assert "the task has at most 2" in refusal(run, "text:crack", "text:fry")
    assert lap_nb.plan(run, "text:warm", "text:pour").plans[0].names == TEA[1:4]

    ids = [action["name"] for action in run.actions].index
    for start, goal in (("serve", "boil"), ("warm", "fry")):
        outcome = WhatIf(Footage(run)).outcome(Question(0, overrides=(ids(start), ids(goal))))
        assert (outcome.plans, outcome.notes) == ({}, [refusal(run, f"text:{start}", f"text:{goal}")])
    explorer = lap_nb.explore(run)
    explorer.start.value, explorer.goal.value = ids("warm"), ids("fry")
    page = "".join(panel.value for panel in explorer.panels.values())
    assert "No task has both" in page and "0.0%" not in explorer.panels["plans"].value
    assert "lap-error" not in page


@pytest.mark.parametrize("method", ["procedure", "counts"])
def test_pictures_are_not_reread_to_fit_the_question(run_of, method):
    run = run_of(method)
    assert refusal(run, shown("serve"), shown("boil")) == BACKWARDS
    assert "at most 5" in refusal(run, shown("boil"), shown("serve"), horizon=7)
    assert "The likeliest plan has 3 steps" in refusal(run, shown("steep"), shown("serve"), horizon=5)
    assert lap_nb.plan(run, shown("steep"), shown("serve")).plans[0].names == TEA[2:]


def test_no_plan_for_a_user_is_padded(run_of):
    assert "No plan of 3 steps" in refusal(run_of("procedure"), "text:pour", "text:serve")
    for method in ("procedure", "counts"):
        for plan in lap_nb.plan(run_of(method), "text:crack", "text:fry", horizon="auto").plans:
            assert plan.names[:2] != ["crack", "crack"]


@pytest.mark.parametrize("method", ["procedure", "counts", "probe", "lookup", "lap-oracle", "lap-marginal"])
def test_every_scored_plan_keeps_the_given_ends(run_of, method):
    for record in run_of(method, recogniser="truth").predictions:
        for listed in (record, *record["alternatives"]):
            assert listed["plan"][::2] == record["truth"][::2]


def test_steps_out_of_order_or_not_seen_get_a_remark(run_of):
    run = run_of("procedure")
    assert lap_nb.next_steps(run, ["text:boil", "text:warm"]).notes == []
    assert lap_nb.next_steps(run, ["text:warm", "text:boil"]).notes == [
        "Out of order: 'boil' is expected before 'warm'."
    ]
    assert lap_nb.next_steps(run, ["text:boil", "text:pour"]).notes == [
        "Not seen, and taken as done: warm; steep."
    ]


SOCKET = ["Turn off the power", "Unscrew the cover", "Connect the wires", "Turn on the power"]


def recipe(folder, steps):
    (folder / "recipe.md").write_text("".join(f"- {step}\n" for step in steps), encoding="utf-8")
    return folder / "recipe.md"


def test_words_that_fit_two_steps_name_both_unless_the_order_settles_it(tmp_path):
    path = recipe(tmp_path, SOCKET)
    answer = lap_nb.next_steps(path, "text:kill the power")
    assert (
        not answer.plans
        and not answer.finished
        and SOCKET[0] in answer.notes[-1]
        and SOCKET[3] in answer.notes[-1]
    )
    assert lap_nb.plan(path, "text:kill the power", f"text:{SOCKET[2]}").plans[0].names == SOCKET[:3]
    assert lap_nb.next_steps(path, [f"text:{SOCKET[2]}", "text:power it up again"]).finished


@pytest.mark.parametrize(
    ("steps", "reworded", "off_topic"),
    [
        (["Zwiebeln schneiden", "Reis kochen", "Servieren"], "die Zwiebel klein hacken", "Fahrrad flicken"),
        (["切洋葱", "煮米饭", "上菜"], "把洋葱切碎", "修自行车"),
        (["หั่นหัวหอม", "หุงข้าว", "จัดจาน"], "ซอยหัวหอมให้ละเอียด", "🚲"),
    ],
)
def test_words_in_other_languages(tmp_path, steps, reworded, off_topic):
    path = recipe(tmp_path, steps)
    assert lap_nb.next_steps(path, f"text:{reworded}").recognised == steps[:1]
    assert "unlike every step" in lap_nb.next_steps(path, f"text:{off_topic}").notes[-1]


class Backwards(lap_nb.TextEncoder):
    """Takes a word and its reverse to mean the same."""

    def embed(self, texts):
        return torch.tensor([[float(step in (text, text[::-1])) for step in LOOKS] + [0.1] for text in texts])


def test_a_run_reads_words_with_its_own_encoder(run_of, monkeypatch):
    run = run_of("procedure", text_encoder=Backwards)
    monkeypatch.setattr(wording, "embed_texts", lambda *_: pytest.fail("Another encoder was used"))
    assert lap_nb.next_steps(run, "text:liob", text_encoder=Backwards).recognised == ["boil"]


def test_a_few_of_a_steps_own_words_are_enough_and_any_topic_can_be_a_step(tmp_path):
    steps = ["Whisk until smooth", "Serve the pancakes with jam", "Flip the pancakes", "Reboot the server"]
    path = recipe(tmp_path, steps)
    for text, step in {"whisk": 0, "whisk it": 0, "serve the pancakes": 1, "restart the server": 3}.items():
        assert lap_nb.next_steps(path, f"text:{text}").recognised == [steps[step]]
