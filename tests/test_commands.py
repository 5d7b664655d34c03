"""The command line, papermill and Python, as a user meets them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import ACTIONS, SECONDS_A_STEP, as_arguments

import lap_nb
from lap_nb.cli.main import main
from lap_nb.jupyter.notebooks import execute_notebook
from lap_nb.runs.catalogue import METHODS, default_settings, uses_labels

ROOT = Path(__file__).parents[1]


def test_papermill_and_the_command_line_agree(tiny, tmp_path):
    options = tiny | {"seed": 3, "threshold": 0.6}
    assert main(["run", "--out", str(tmp_path / "cli"), *as_arguments(options)]) == 0
    apart = {"out": str(tmp_path / "papermill"), "cache": str(tmp_path / "cache")}
    execute_notebook("run.ipynb", tmp_path / "run.ipynb", options | apart)
    cli, papermill = (lap_nb.open_run(tmp_path / name) for name in ("cli", "papermill"))
    assert papermill.predictions == cli.predictions
    assert (papermill.metrics["sr"], papermill.metrics["settings"]["threshold"]) == (cli.metrics["sr"], 0.6)


def test_a_misspelt_papermill_parameter_is_an_error(tmp_path):
    with pytest.raises(lap_nb.LapError, match="Did you mean 'dataset'"):
        execute_notebook("run.ipynb", tmp_path / "run.ipynb", {"datset": "niv", "out": str(tmp_path / "run")})
    assert not (tmp_path / "run").exists()


def test_the_run_folder_keeps_the_contract(tiny, tmp_path):
    lap_nb.run(out=tmp_path, method="lap-oracle", **tiny)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    # Six of the eight windows share their ends with another, in pairs, so three middles must be wrong.
    assert [metrics[name] for name in ("sr", "macc", "windows")] == [62.5, 87.5, 8]
    assert metrics["uses_test_labels"] and set(metrics["settings"]) == set(lap_nb.Settings.model_fields)
    expected = {"video": "v20", "first_step": 1, "span": [14, 46], "truth": [1, 3, 6], "plan": [1, 3, 6]}
    assert {name: lines[1][name] for name in expected} == expected
    assert lap_nb.score(tmp_path, dataset="custom", data=tiny["data"])["intervals"] == metrics["intervals"]


def test_flags_override_a_config_file(tiny, tmp_path):
    (tmp_path / "mine.toml").write_text('method = "lookup"\nhorizon = 5\ntop_plans = 2\n')
    arguments = ["--config", str(tmp_path / "mine.toml"), "--horizon", "4", *as_arguments(tiny)]
    assert main(["run", "--out", str(tmp_path / "run"), *arguments]) == 0
    settings = lap_nb.open_run(tmp_path / "run").metrics["settings"]
    assert [settings[name] for name in ("method", "horizon", "top_plans")] == ["lookup", 4, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "niv"], "lap-nb fetch niv"),
        (["--dataset", "demo", "--method", "lapp"], "Did you mean 'lap'"),
        (["--dataset", "demo", "--horizon", "2"], "setting 'horizon': cannot be 2"),
        (["--dataset", "demo", "--set", "treshold=1"], "Did you mean 'threshold'"),
        (["--dataset", "demo", "--set", "threshold=nan"], "setting 'threshold'"),
        (["--dataset", "demo", "--set", "out=elsewhere"], "is not a setting"),
        (["--dataset", "demo", "--device", "cuda:99"], "is not available"),
        (["--dataset", "demo", "--config", "absent.toml"], "absent.toml: cannot be read"),
        (["--dataset", "custom", "--data", "absent"], "absent"),
        ([], "setting 'dataset': is missing"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, tmp_path, capsys):
    assert main(["run", "--out", str(tmp_path / "run"), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "command",
    [
        "evaluate RUN --set run=other",
        "figures --out here --set cached_only=true",
        "reproduce --out here --set jobs=2",
        "score predictions.jsonl --set name=mine",
    ],
)
def test_set_does_not_stand_in_for_a_commands_own_arguments(command, capsys):
    assert main(command.split()) == 1
    assert "is not a setting" in capsys.readouterr().err


@pytest.mark.parametrize("method", [name for name in METHODS if not uses_labels(default_settings(name))])
def test_a_copied_run_plans_as_it_did_in_its_test(method, tiny, tmp_path, capsys):
    expected = lap_nb.run(out=tmp_path / "run", method=method, **tiny).predictions[0]
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    features = np.load(Path(tiny["data"], "features", f"{expected['video']}.npy"))
    start, goal = features[1:4], features[3 * SECONDS_A_STEP - 3 : 3 * SECONDS_A_STEP]
    best = lap_nb.plan(moved, start, goal).plans[0]
    assert (best.ids, best.names) == (expected["plan"], [ACTIONS[action] for action in expected["plan"]])
    assert best.probability == pytest.approx(expected["probability"], abs=1e-3)
    assert len(best.state_changes) == (3 if method == "hsr" else 0)
    for name, array in (("start", start), ("goal", goal)):
        np.save(tmp_path / f"{name}.npy", array)
    assert main(["plan", str(moved), str(tmp_path / "start.npy"), str(tmp_path / "goal.npy")]) == 0
    assert " -> ".join(best.names) in capsys.readouterr().out


def test_plan_refuses_what_it_cannot_do(tiny, tmp_path):
    observation = np.zeros((3, 16), np.float32)
    with pytest.raises(lap_nb.LapError, match="needs the true first and last action"):
        lap_nb.plan(lap_nb.run(out=tmp_path / "lookup", method="lookup", **tiny), observation, observation)
    run = lap_nb.run(out=tmp_path / "probe", method="probe", **tiny)
    weights = next(run.folder.glob("model/*/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(lap_nb.LapError, match="cut off or changed"):
        lap_nb.plan(run, observation, observation)


def test_score_holds_other_predictions_to_our_windows(tiny, tmp_path):
    records, path = lap_nb.run(out=tmp_path, method="lookup", **tiny).predictions, tmp_path / "theirs.jsonl"
    faults = {
        "lacks 1 windows": records[1:],
        "repeats a window": [*records, records[0]],
        "has the truth": [records[0] | {"truth": [7, 7, 7]}, *records[1:]],
    }
    for message, lines in faults.items():
        path.write_text("\n".join(map(json.dumps, lines)))
        with pytest.raises(lap_nb.LapError, match=message):
            lap_nb.score(path, dataset="custom", data=tiny["data"])


def test_ablations_recompute_only_what_they_change(tiny, tmp_path):
    options = tiny | {"cache": tmp_path / "cache", "captioner_steps": 5, "planner_steps": 5}

    def stages_after(name, **changes):
        lap_nb.run(out=tmp_path / name, **options | changes)
        kinds = ("captioner", "captions", "planner")
        return [sum(path.is_dir() for path in (tmp_path / "cache" / kind).iterdir()) for kind in kinds]

    assert stages_after("base") == [1, 1, 1]
    assert stages_after("threshold", threshold=0.9, below_threshold="random") == [1, 1, 1]
    assert stages_after("method", method="lap-text") == [1, 1, 1]
    assert stages_after("horizon", horizon=4) == [1, 1, 2]
    assert stages_after("forcing", forcing="teacher") == [2, 2, 2]
    assert stages_after("captioned", planner_input="captions") == [2, 2, 3]


def test_without_validation_videos_some_are_held_out_and_train_is_refitted(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    (data / "steps.csv").write_text((data / "steps.csv").read_text().replace(",val,", ",train,"))
    options = tiny | {"data": data, "cache": tmp_path / "cache", "horizon": 4}
    runs = [lap_nb.run(out=tmp_path / method, method=method, **options) for method in ("lap", "lap-marginal")]
    weights = [(run.folder / "model/captioner/weights.safetensors").read_bytes() for run in runs]
    assert weights[0] == weights[1] and runs[1].metrics["sr"] >= 75
    assert len(list((tmp_path / "cache/captioner").glob("*/weights.safetensors"))) == 2


def test_the_settings_command_lists_every_option_of_every_method(capsys):
    assert main(["settings"]) == 0
    listed = {line.split("`")[1] for line in capsys.readouterr().out.splitlines()[2:]}
    declared = {name for kind in METHODS.values() for name in kind.Options.model_fields}
    assert listed >= declared | set(lap_nb.Settings.model_fields)
