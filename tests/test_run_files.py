"""A run whose files were damaged or edited gets one error, which names the file, when it is opened."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lap_nb.core.messages import LapError
from lap_nb.runs.run_folder import open_run

STORED = Path(__file__).parent / "stored/0.1.0/runs"


def edited(tmp_path, file, change):
    folder = shutil.copytree(STORED / "lap", tmp_path / "run")
    text = (folder / file).read_text()
    parts = [json.loads(line) for line in (text.splitlines() if file.endswith("l") else [text])]
    change(parts[0])
    (folder / file).write_text("\n".join(map(json.dumps, parts)))
    return folder


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("metrics.json", lambda m: m.pop("observations"), "no valid 'observations'"),
        ("metrics.json", lambda m: m["observations"].update(shape=[3]), "observations.shape"),
        ("metrics.json", lambda m: m["settings"].pop("method"), "settings.method"),
        ("metrics.json", lambda m: m["intervals"].pop("macc"), "'macc', with its interval"),
        ("metrics.json", lambda m: m.update(uses_test_labels="no"), "uses_test_labels"),
        ("actions.json", lambda a: a["actions"].pop(0), "has 7 actions, and the run needs 8"),
        ("actions.json", lambda a: a["actions"][2].pop("name"), "actions.2.name"),
        ("predictions.jsonl", lambda record: record.update(plan="0 1 2"), "0.plan"),
        ("captions.json", lambda c: c["clips"].pop(), "lacks the captions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edited_file_is_named(file, change, message, tmp_path):
    with pytest.raises(LapError, match=f"{file}: .*{message}"):
        _ = open_run(edited(tmp_path, file, change)).captions


def test_an_action_that_no_window_shows_is_missed_too(tmp_path):
    with pytest.raises(LapError, match="has 8 actions, and the run needs 9"):
        open_run(edited(tmp_path, "metrics.json", lambda m: m.update(action_count=9)))
    with pytest.raises(LapError, match="lacks action 8"):
        open_run(STORED / "lap").names([0, 8])


@pytest.mark.parametrize("place", ["settings", "data_notes"])
def test_new_features_are_read_as_the_runs_were(place, tmp_path):
    def change(metrics):
        metrics[place]["feature_rate"] = 2
        metrics["settings"]["feature_layout"] = "width-first"

    run = open_run(edited(tmp_path, "metrics.json", change))
    np.save(tmp_path / "new.npy", np.arange(6)[None])
    assert run.features(tmp_path / "new.npy").tolist() == [[0.5], [2.5], [4.5]]
