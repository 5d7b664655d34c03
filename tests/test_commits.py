"""A run keeps to the commits of the hub's models that it was trained with."""

import shutil
from pathlib import Path

import pytest
from children import BRIEF
from filmed import write_filmed
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import lap_nb
from lap_nb.answering import loading
from lap_nb.core.pretrained import pinned
from lap_nb.reports.study import Study

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an empty, offline copy of the hub. The new commit has other weights."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(name, source, commit):
        repository = tmp_path / "hub" / f"models--us--{name}"
        shutil.copytree(source, snapshot := repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        if commit == NEW:
            weights = {
                key: value.roll(1, 0) if value.ndim else value
                for key, value in load_file(snapshot / "model.safetensors").items()
            }
            save_file(weights, snapshot / "model.safetensors", {"format": "pt"})
        return snapshot

    return publish


@pytest.mark.parametrize("setting", ["text_encoder", "decoder", "frame_encoder"])
def test_a_run_and_the_cache_know_the_commit(setting, publish, tiny, tmp_path):
    options = tiny | BRIEF | {"method": "lap-text", "cache": tmp_path / "cache"}
    if setting == "frame_encoder":
        options |= write_filmed(tmp_path) | {"method": "lap-vo", "horizon": 4}
    source, options[setting] = options[setting], "us/model"
    old = publish("model", source, OLD)
    run = lap_nb.run(out=tmp_path / "old", **options)
    assert run.metrics["commits"] == {setting: OLD} and run.metrics["settings"][setting] == "us/model"

    publish("model", source, NEW)
    later = lap_nb.run(out=tmp_path / "new", **options)
    assert later.metrics["commits"] == {setting: NEW} and later.predictions != run.predictions
    again = lap_nb.evaluate(run, out=tmp_path / "again", cache=tmp_path / "empty")
    assert again.predictions == run.predictions and again.metrics["commits"] == {setting: OLD}
    assert getattr(loading.load_method(run).settings, setting) == f"us/model@{OLD}"
    chosen = lap_nb.run(out=tmp_path / "chosen", **options | {setting: f"us/model@{OLD}"})
    assert chosen.predictions == run.predictions and old.is_dir()


def test_a_commit_that_is_gone_is_not_replaced_by_another(publish, tiny, tmp_path):
    old = publish("model", tiny["decoder"], OLD)
    run = lap_nb.run(
        out=tmp_path / "run", **tiny | BRIEF | {"decoder": "us/model", "cache": tmp_path / "cache"}
    )
    publish("model", tiny["decoder"], NEW)
    shutil.rmtree(old)
    with pytest.raises(lap_nb.LapError, match=f"us/model@{OLD}: cannot be loaded"):
        lap_nb.evaluate(run, out=tmp_path / "again", cache=tmp_path / "empty")


def test_a_folder_is_never_pinned(publish, tmp_path):
    Path(folder := f"{tmp_path}/model@work").mkdir()
    assert pinned(folder) == folder and pinned("us/absent") == "us/absent"


def test_runs_of_two_commits_are_never_taken_for_one(publish, tiny, tmp_path):
    given = tiny | BRIEF | {"text_encoder": "us/model", "cache": tmp_path / "cache"}
    publish("model", tiny["text_encoder"], OLD)
    first = lap_nb.run(out=tmp_path / "0", method="lap-oracle", **given)
    assert Study(given).run(method="lap-oracle").metrics["commits"] == {"text_encoder": OLD}
    publish("model", tiny["text_encoder"], NEW)
    second = lap_nb.run(out=tmp_path / "1", method="lap-oracle", seed=1, **given)
    assert [row["row"][:28] for row in lap_nb.compare(first, second).rows] == [
        f"lap-oracle, commits={c[:8]}" for c in (OLD, NEW)
    ]
    assert Study(given).run(method="lap-oracle").metrics["commits"] == {"text_encoder": NEW}
    assert lap_nb.run(out=tmp_path / "0", method="lap-oracle", **given).metrics["commits"] == {
        "text_encoder": NEW
    }


def test_a_pinned_default_encoder_still_understands_other_languages(tiny, tmp_path):
    given = {name: value for name, value in (tiny | BRIEF).items() if name != "text_encoder"}
    run = lap_nb.run(out=tmp_path, method="lap-oracle", **given)
    answer = lap_nb.plan(run, "text:Wasser kochen", "text:pour milk")
    assert run.metrics["commits"] and "Start: boil water" in repr(answer)
