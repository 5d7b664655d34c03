"""A user's method, recogniser, denoiser or text encoder works wherever a built-in one does."""

import json
import re
import traceback

import numpy as np
import pytest
import torch
from tiny import as_arguments

import lap_nb
from lap_nb.cli.main import main
from lap_nb.explorer.footage import Footage
from lap_nb.explorer.what_if import Question, WhatIf

MINE = """
from pathlib import Path
import torch
from safetensors.torch import load_file, save_file
import lap_nb

def note(what):
    with Path(__file__).with_suffix(".log").open("a") as log:
        print(what, file=log)

class Nearest(lap_nb.Method):
    class Options(lap_nb.Options):
        k: int = 1
        samples: int = 7
    def fit(self, data):
        note("method")
        self.known = {"ends": self.join(*data.ends()), "plans": data.plans()}
    def join(self, starts, goals):
        return torch.cat([starts.features.mean(1), goals.features.mean(1)], 1)
    def plan(self, starts, goals):
        distances = torch.cdist(self.join(starts, goals), self.known["ends"])
        nearest = distances.topk(self.options.k, largest=False)
        return self.known["plans"][nearest.indices].mode(1).values
    def save(self, folder):
        save_file(self.known, folder / "known.safetensors")
    def restore(self, folder):
        self.known = load_file(folder / "known.safetensors")

class Centroids(lap_nb.Recogniser):
    def fit(self, data):
        note("recogniser")
        clips, actions = data.steps()
        self.means = torch.stack([clips.features[actions == a].mean((0, 1)) for a in actions.unique()])
    def scores(self, clips):
        return -1.0 * torch.cdist(clips.features.mean(1), self.means)
    def save(self, folder):
        save_file({"means": self.means}, folder / "means.safetensors")
    def restore(self, folder):
        self.means = load_file(folder / "means.safetensors")["means"]

class Linear(lap_nb.Denoiser):
    class Options(lap_nb.Options):
        hidden: int = 32
    def __init__(self, config, options):
        super().__init__(config.actions, config.diffusion_steps)
        self.first = torch.nn.Linear(2 * config.condition_width, options.hidden)
        self.second = torch.nn.Linear(options.hidden, config.horizon * config.actions)
    def forward(self, noisy, steps, conditions):
        return self.second(self.first(conditions.pairs.flatten(1)).relu()).view_as(noisy)

class Letters(lap_nb.TextEncoder):
    def embed(self, texts):
        return [[text.count(letter) + 0.0 for letter in "abeiorst"] for text in texts]
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.py").write_text(MINE)
    return path


@pytest.fixture
def common(tiny, tmp_path):
    return {"dataset": "custom", "data": tiny["data"], "cache": tmp_path / "cache"}


def observations(tiny, folder):
    features = np.load(f"{tiny['data']}/features/v20.npy")
    for name, rows in (("start", features[1:4]), ("goal", features[33:36])):
        np.save(folder / f"{name}.npy", rows)
    return [str(folder / "start.npy"), str(folder / "goal.npy")]


def test_a_method_in_a_file_runs_with_its_options_and_plans_when_named_again(
    mine, common, tiny, tmp_path, capsys
):
    out, spec = str(tmp_path / "run"), f"{mine}:Nearest"
    assert (
        main(["run", "--out", out, "--method", spec, "--preset", "smoke", *as_arguments(common | {"k": 3})])
        == 0
    )
    run = lap_nb.open_run(out)
    assert run.metrics["options"] == {"k": 3, "samples": 7} and run.metrics["settings"]["k"] == 3
    assert main(["plan", out, *observations(tiny, tmp_path)]) == 1
    assert "Name it again, as --method FILE.py:Class" in capsys.readouterr().err
    assert main(["plan", out, *observations(tiny, tmp_path), "--method", spec]) == 0
    assert " -> ".join(run.names(run.predictions[0]["plan"])) in capsys.readouterr().out
    assert main(["settings", "--method", spec]) == 0
    assert "| `k` | `1` |" in capsys.readouterr().out


@pytest.mark.parametrize("setting", ["method", "recogniser", "denoiser", "text_encoder"])
def test_a_run_folder_never_decides_what_is_imported(setting, common, tiny, tmp_path):
    (trap := tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    run = lap_nb.run(out=tmp_path / "run", method="probe", **common)
    metrics = run.metrics | {"settings": run.metrics["settings"] | {setting: f"{trap}:Trap"}}
    for classes in ({}, {setting: {"name": f"{trap}:Trap", "code": ""}}):
        (run.folder / "metrics.json").write_text(json.dumps(metrics | {"classes": classes}))
        assert lap_nb.explore(run.folder).what_if is not None
        if classes or setting == "method":
            with pytest.raises(lap_nb.LapError):
                lap_nb.plan(run.folder, *observations(tiny, tmp_path))
        else:
            assert (
                lap_nb.plan(run.folder, *observations(tiny, tmp_path)).plans[0].ids
                == run.predictions[0]["plan"]
            )


def test_all_three_parts_swap_and_with_versions_an_edit_rebuilds_only_its_own_stage(
    mine, common, tiny, tmp_path
):
    parts = {
        "recogniser": f"{mine}:Centroids",
        "denoiser": f"{mine}:Linear",
        "text_encoder": f"{mine}:Letters",
    }
    options = common | parts | {"method": "lap-marginal", "planner_steps": 60, "samples": 2, "hidden": 24}
    versioned = re.sub(r"(?m)^(class .*)$", r"\1\n    version = 1", MINE)
    mine.write_text(versioned)

    def built():
        run = lap_nb.run(out=tmp_path / "run", **options)
        names = ("recogniser", "planner", "embeddings", "captioner")
        return run, [len([*common["cache"].glob(f"{name}/*/stage.json")]) for name in names]

    run, counts = built()
    assert counts == [1, 1, 1, 0] and run.metrics["start_accuracy"] == 100 and run.metrics["sr"] >= 50
    assert run.metrics["options"]["hidden"] == 24 and "decoder" not in run.metrics["options"]
    assert lap_nb.plan(run, *observations(tiny, tmp_path), **parts).plans[0].ids == run.predictions[0]["plan"]
    assert "name your class" in WhatIf(Footage(run)).limits["override"]
    assert [*WhatIf(Footage(run), **parts).outcome(Question(0, overrides=(2, 6))).plans][0][::2] == (2, 6)
    assert built()[1] == [1, 1, 1, 0] and mine.with_suffix(".log").read_text() == "recogniser\n"
    mine.write_text(versioned.replace("-1.0 *", "+1.0 *"))
    run, counts = built()
    assert counts == [2, 1, 1, 0] and run.metrics["start_accuracy"] < 100
    mine.write_text(versioned.replace(".relu()", ".tanh()"))
    assert built()[1] == [2, 2, 1, 0]


def test_a_sweep_takes_files_and_classes_and_gives_each_its_own_options(mine, common, tmp_path):
    class First(lap_nb.Method):
        def fit(self, data):
            self.plan_ = data.plans()[0]

        def plan(self, starts, goals):
            return self.plan_.expand(len(starts), -1)

    given = {"out": tmp_path / "sweep", "grid": {"method": [f"{mine}:Nearest", First], "k": [2]}, **common}
    swept = lap_nb.sweep(**given)
    assert swept.failures == {}
    found = {run.metrics["settings"]["method"]: run.metrics["options"] for run in swept.runs.values()}
    assert found == {"Nearest": {"k": 2, "samples": 7}, "First": {}}
    assert all("def plan(" in run.metrics["classes"]["method"]["source"] for run in swept.runs.values())
    lap_nb.sweep(**given | {"grid": {"method": [f"{mine}:Nearest"], "k": [2]}})
    assert mine.with_suffix(".log").read_text() == "method\nmethod\n", "Its helpers may have changed"


def test_an_ignored_option_gets_a_warning(common, tmp_path, capsys):
    lap_nb.run(out=tmp_path / "quiet", method="probe", **common)
    assert "Warning" not in capsys.readouterr().err
    lap_nb.run(out=tmp_path / "warned", method="probe", hsr_qa=False, **common)
    assert "Warning: probe ignores hsr_qa" in capsys.readouterr().err
    quiet, warned = (lap_nb.open_run(tmp_path / name).metrics["settings"] for name in ("quiet", "warned"))
    assert warned == quiet


@pytest.mark.parametrize(
    "wrong",
    [
        {"horizon": 0},
        {"short_videos": "padd"},
        {"observation": "schema"},
        {"media": "films"},
        {"demo_videos": 2},
        {"frames_per_glimpse": 0},
        {"frame_size": -1},
        {"captioner_frames": 0},
        {"lora_rank": 0},
        {"method": "hsr", "hsr_states": "graphs"},
        {"method": "hsr", "graph_corruption": 30},
    ],
)
def test_a_bad_value_is_refused_before_anything_is_read(wrong, tmp_path):
    with pytest.raises(lap_nb.LapError, match=f"setting '{list(wrong)[-1]}': cannot be"):
        lap_nb.run(dataset="niv", data=tmp_path / "absent", out=tmp_path, **wrong)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (torch.zeros(8, 2, dtype=torch.long), r"returned the shape \(8, 2\).*\(8 windows, 3 steps\)"),
        (torch.zeros(8, 3), "returned torch.float32 plans"),
        (torch.full((8, 3), 8), "action id 8. Return ids from 0 to 7"),
        (torch.tensor([[-2, 0, 1]] * 8), "action id -2"),
        (None, "returned a NoneType"),
        (lap_nb.Proposals(torch.zeros(8, 1, 3, dtype=torch.long), torch.full((8, 1), torch.nan)), "NaN"),
        (lap_nb.Proposals(torch.zeros(8, 1, 3, dtype=torch.long), torch.full((8, 1), 3.0)), "above 1"),
    ],
)
def test_a_wrong_answer_names_the_class(answer, message, common, tmp_path):
    class Faulty(lap_nb.Method):
        def plan(self, starts, goals):
            return answer

    with pytest.raises(lap_nb.LapError, match=f"method 'Faulty'.*{message}"):
        lap_nb.run(out=tmp_path / "run", method=Faulty, **common)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "self.means)\n    def save",
            "self.means).T\n    def save",
            "recogniser 'Centroids': returned the shape",
        ),
        ("-1.0 *", "torch.nan *", "recogniser 'Centroids': returned NaN"),
        (".view_as(noisy)", "", "denoiser 'Linear': returned the shape"),
        (".view_as(noisy)", ".view_as(noisy) * torch.nan", "denoiser 'Linear': the loss became NaN"),
        ("for text in texts]", "for text in texts[1:]]", "text encoder 'Letters': returned the shape"),
        ("hidden: int", "seed: int", "has an option 'seed', which every run has"),
        ("(lap_nb.Denoiser)", "", "Make it a subclass of lap_nb.Denoiser"),
    ],
)
def test_a_faulty_part_names_the_class(old, new, message, mine, common, tmp_path):
    mine.write_text(MINE.replace(old, new))
    parts = {
        "recogniser": f"{mine}:Centroids",
        "denoiser": f"{mine}:Linear",
        "text_encoder": f"{mine}:Letters",
    }
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.run(out=tmp_path / "run", method="lap", planner_steps=2, **common | parts)


def test_an_exception_in_their_code_keeps_its_traceback(mine, common, tmp_path):
    mine.write_text(MINE.replace('note("method")', "1 / 0"))
    with pytest.raises(ZeroDivisionError) as caught:
        main(["run", "--out", str(tmp_path / "run"), "--method", f"{mine}:Nearest", *as_arguments(common)])
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.line) == (str(mine), "1 / 0")


@pytest.mark.parametrize("name", ["model/probe/tensors.safetensors", "model/stage.json", "predictions.jsonl"])
def test_repeating_a_run_repairs_its_folder(name, common, tmp_path):
    path = lap_nb.run(out=tmp_path / "run", method="probe", **common).folder / name
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    lap_nb.run(out=tmp_path / "run", method="probe", **common)
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    "wrong",
    [
        {"planner_width": 7},
        {"denoiser": "unet", "sampler": "beam"},
        {"captioner": "hub:a/b"},
        {"horizon": 9, "short_videos": "drop"},
    ],
)
def test_what_can_be_known_is_refused_before_any_training(wrong, tiny, tmp_path):
    with pytest.raises(lap_nb.LapError):
        lap_nb.run(out=tmp_path / "run", **tiny | wrong | {"cache": tmp_path / "cache"})
    assert not [*tmp_path.glob("cache/*/*/*.safetensors")]
