"""Every question that `plan` and `next_steps` take, of runs and of written procedures."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import ACTIONS, SECONDS_A_STEP

import lap_nb
from lap_nb import LapError
from lap_nb.answering import loading, wording
from lap_nb.cli.main import main
from lap_nb.procedure import image_text
from lap_nb.video.decoding import write_video

DRINK = ["boil water", "drop teabag", "pour milk", "stir cup"]
SAID = [f"text:{name}" for name in DRINK]


@pytest.fixture(scope="module")
def run_of(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("asking")
    return lambda method: lap_nb.run(out=folder / method, method=method, **tiny)


@pytest.fixture(scope="module")
def run(run_of):
    return run_of("procedure")


@pytest.fixture(scope="module")
def filmed(tiny):
    """The features of a test video of `DRINK`, as (steps, seconds, width)."""
    return np.load(Path(tiny["data"], "features", "v20.npy")).reshape(4, SECONDS_A_STEP, -1)


@pytest.fixture(autouse=True)
def bag_of_words(monkeypatch):
    """Free wording is compared by the words it shares, so that nothing is downloaded."""
    known = sorted({word for name in ACTIONS for word in name.split()})

    def embed(texts, settings):
        counts = torch.tensor([[float(word in text.split()) for word in known] for text in texts])
        return torch.nn.functional.normalize(counts)

    monkeypatch.setattr(wording, "_embed", embed)
    yield
    wording._meanings.cache_clear()


@pytest.mark.parametrize("steps", [2, 3, 4])
def test_one_run_plans_any_length(run, filmed, steps):
    assert lap_nb.plan(run, filmed[0], filmed[steps - 1], horizon=steps).plans[0].names == DRINK[:steps]


def test_auto_gives_each_length_a_probability_and_names_the_task(run, filmed):
    answer = lap_nb.plan(run, filmed[1], filmed[3], horizon="auto")
    assert (answer.plans[0].names, answer.task) == (DRINK[1:], "drink")
    assert answer.lengths[3] > 0.5 and sum(answer.lengths.values()) == pytest.approx(1, abs=0.01)
    assert [answer.graph.steps[place] for place in answer.graph.plan] == DRINK[1:]


@pytest.mark.parametrize("method", ["procedure", "probe"])
def test_words_stand_for_either_end(run_of, filmed, method):
    for start, goal in ((SAID[1], filmed[3]), (filmed[1], SAID[3]), (SAID[1], "text:now stir the cup")):
        answer = lap_nb.plan(run_of(method), start, goal)
        assert answer.plans[0].names == DRINK[1:]
    assert "Took 'now stir the cup' to mean 'stir cup'." in repr(answer)


@pytest.mark.parametrize("method", ["lap-oracle", "lookup"])
def test_runs_on_true_ends_take_words_alone(run_of, filmed, method):
    assert lap_nb.plan(run_of(method), SAID[1], SAID[3]).plans[0].names == DRINK[1:]
    with pytest.raises(LapError, match="as text:WORDS"):
        lap_nb.plan(run_of(method), filmed[1], SAID[3])


def test_a_run_on_annotations_alone(tiny, tmp_path):
    shutil.copy(Path(tiny["data"], "steps.csv"), tmp_path)
    (tmp_path / "procedures.md").write_text("# salad\n1. wash leaves\n2. chop leaves\n3. add oil")
    given = tiny | {"data": str(tmp_path), "recogniser": "truth"}
    run = lap_nb.run(out=tmp_path / "run", method="procedure", **given)
    assert lap_nb.plan(run, SAID[0], SAID[3], horizon=4).plans[0].names == DRINK
    assert lap_nb.next_steps(run, SAID[:2], horizon=2).plans[0].names == DRINK[2:]
    assert lap_nb.plan(run, "text:wash leaves", "text:add oil").plans[0].names[1] == "chop leaves"


def test_a_task_narrows_the_plans(run, filmed):
    assert lap_nb.next_steps(run, [SAID[0]], task="Drink").tasks == {"drink": pytest.approx(1)}
    answer = lap_nb.plan(run, "text:warm toast", "text:stir cup", task="snack")
    assert answer.plans[0].names == ["warm toast", "spread jam", "stir cup"]
    assert lap_nb.plan(run, filmed[1], filmed[3], task="snack").task != "drink"
    with pytest.raises(LapError, match="Did you mean 'snack'"):
        lap_nb.plan(run, *SAID[:2], task="snak")


def test_what_comes_next(run, filmed, tmp_path):
    np.save(tmp_path / "uncut.npy", filmed[:2].reshape(2 * SECONDS_A_STEP, -1))
    for so_far in (tmp_path / "uncut.npy", [filmed[0], filmed[1]], [filmed[0], SAID[1]]):
        answer = lap_nb.next_steps(run, so_far, horizon=1)
        assert (answer.recognised, answer.plans[0].names, answer.finished) == (DRINK[:2], DRINK[2:3], False)
    assert lap_nb.next_steps(run, SAID[:1], horizon="auto").plans[0].names == DRINK[1:]
    answer = lap_nb.next_steps(run, np.concatenate(filmed))
    assert answer.finished and answer.recognised == DRINK and "seems finished" in repr(answer)


def test_the_unfamiliar_is_unknown_and_has_no_plan(run, filmed):
    noise = np.random.default_rng(1).normal(size=filmed[0].shape)
    for odd in (noise, 0 * noise, "text:launch the rocket"):
        answer = lap_nb.plan(run, SAID[1], odd)
        assert (answer.recognised, answer.plans) == ([DRINK[1], "unknown"], [])
        answer = lap_nb.next_steps(run, [odd])
        assert (answer.recognised, answer.plans, answer.finished) == (["unknown"], [], False)


def test_a_method_that_cannot_answer_names_one_that_can(run_of, filmed):
    probe = run_of("probe")
    for asked in ({"horizon": 4}, {"horizon": "auto"}, {"task": "drink"}):
        with pytest.raises(LapError, match="is a run of probe, which .* Use --method .*procedure"):
            lap_nb.plan(probe, filmed[0], filmed[3], **asked)
    with pytest.raises(LapError, match="cannot say what comes next. Use --method .*procedure"):
        lap_nb.next_steps(probe, filmed[0])
    assert lap_nb.plan(probe, filmed[1], filmed[3], horizon=3).plans[0].names == DRINK[1:]


@pytest.mark.parametrize("horizon", [0, 1, -3, 65, 2.5, "three", True])
def test_a_bad_horizon(run, horizon):
    with pytest.raises(LapError, match="Give auto, or 2 to 64"):
        lap_nb.plan(run, *SAID[:2], horizon=horizon)


def test_the_commands(run, tmp_path, capsys):
    folder, picture = str(run.folder), tmp_path / "drink.svg"
    assert main(["plan", folder, SAID[0], SAID[3], "--horizon", "4", "--graph", str(picture)]) == 0
    assert " -> ".join(DRINK) in capsys.readouterr().out and "drop teabag" in picture.read_text()
    assert main(["next", folder, *SAID[:3], "--json"]) == 0
    expected = json.dumps(asdict(lap_nb.next_steps(run, SAID[:3])))
    assert json.loads(capsys.readouterr().out) == json.loads(expected)


COLOURS = {"Boil": (250, 0, 0), "Steep": (0, 250, 0), "Pour": (0, 0, 250), "Sip": (250, 250, 0)}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A recipe with a picture of each step, and a random SigLIP whose steps' vectors are their pictures'."""
    from transformers import SiglipConfig, SiglipImageProcessorPil, SiglipModel

    from lap_nb.core.device import CPU
    from lap_nb.video.encoding import load_frame_encoder

    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = SiglipConfig(text_config=size | {"vocab_size": 8}, vision_config=size | {"image_size": 32})
    SiglipModel(config).save_pretrained(tmp_path / "siglip")
    SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "siglip")
    pictures = {name: np.full((32, 32, 3), colour, np.uint8) for name, colour in COLOURS.items()}
    pictures["black"] = 0 * pictures["Boil"]
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")

    def embed(sentences, name, hardware):
        shown = [pictures.get(sentence, pictures["black"]) for sentence in sentences]
        vectors = np.stack(list(load_frame_encoder(name, CPU).encode(shown)))
        return torch.nn.functional.normalize(torch.from_numpy(vectors))

    monkeypatch.setattr(image_text, "embed_sentences", embed)
    monkeypatch.setattr(loading, "IMAGE_TEXT_MODEL", str(tmp_path / "siglip"))
    monkeypatch.chdir(tmp_path)
    Path("tea.md").write_text("# Tea\n" + "".join(f"- {name}\n" for name in COLOURS))
    write_video(Path("so_far.mp4"), [pictures["Boil"]] * 12 + [pictures["Steep"]] * 12, rate=2)
    return "tea.md"


def test_a_recipe_needs_no_run(recipe):
    for start in ("Steep.png", "text:steep"):
        answer = lap_nb.plan(recipe, start, "Sip.png")
        assert (answer.plans[0].names, answer.graph.plan) == (["Steep", "Pour", "Sip"], [1, 2, 3])
    assert lap_nb.plan(recipe, "so_far.mp4", "so_far.mp4").plans[0].names == ["Boil", "Steep"]
    for so_far in ("so_far.mp4", "Steep.png", ["Boil.png", "Steep.png"]):
        assert lap_nb.next_steps(recipe, so_far).plans[0].names == ["Pour", "Sip"]
    assert lap_nb.next_steps(recipe, "Sip.png").finished


def test_a_recipe_says_when_there_is_no_plan(recipe):
    answer = lap_nb.plan(recipe, "Pour.png", "Boil.png")
    assert (answer.recognised, answer.plans) == (["Pour", "Boil"], [])
    assert "The goal seems to come before the start." in answer.notes
    answer = lap_nb.plan(recipe, "black.png", "Pour.png")
    assert (answer.recognised, answer.plans) == (["unknown", "Pour"], [])
    with pytest.raises(LapError, match="compared with pictures"):
        lap_nb.plan(recipe, np.zeros((3, 32)), "Pour.png")


def test_an_edited_recipe_is_read_again_and_a_step_may_repeat(tmp_path):
    path = tmp_path / "soup.txt"
    path.write_text("1. chop\n2. stir\n3. serve")
    assert lap_nb.plan(path, "text:chop", "text:serve").plans[0].names == ["chop", "stir", "serve"]
    path.write_text("1. stir\n2. chop\n3. boil\n4. stir\n5. serve")
    answer = lap_nb.plan(path, "text:stir", "text:serve", horizon=2)
    assert (answer.plans[0].names, answer.graph.plan) == (["stir", "serve"], [3, 4])
