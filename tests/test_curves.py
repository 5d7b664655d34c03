"""TensorBoard's own reader finds a run's curves, settings and scores."""

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

import lap_nb
from lap_nb.problem.training_data import TrainingData


def curves(folder):
    reader = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    tags = reader.PluginTagToContent("scalars")
    return {tag: {e.step: make_ndarray(e.tensor_proto).item() for e in reader.Tensors(tag)} for tag in tags}


class Logging(lap_nb.Method):
    class Options(lap_nb.Options):
        rate: float = 0.5

    def fit(self, data):
        for step in range(3):
            data.log(step, loss=self.options.rate**step)

    def plan(self, starts, goals):
        return [[0, 1, 3]] * len(starts)


def test_a_users_fit_logs_in_one_line(tiny, tmp_path):
    for _ in range(2):  # It is fitted again, and its curves are replaced.
        run = lap_nb.run(dataset="custom", data=tiny["data"], method=Logging, rate=0.25, out=tmp_path)
    found = curves(tmp_path)
    assert found["loss"] == {0: 1, 1: 0.25, 2: 0.0625} and len([*tmp_path.glob("*tfevents*")]) == 1
    assert found["test/sr"] == {0: run.metrics["sr"]} == {0: 12.5}
    stored = EventAccumulator(str(tmp_path)).Reload().PluginTagToContent("hparams")
    settings = metadata.parse_session_start_info_plugin_data(stored[metadata.SESSION_START_INFO_TAG]).hparams
    assert (settings["rate"].number_value, settings["method"].string_value) == (0.25, "Logging")


@pytest.mark.parametrize("method", ["lap", "pdpp", "kepp", "hsr", "schema", "viterbiplannet"])
def test_every_network_has_a_validation_curve_that_changes_nothing(method, tiny, tmp_path, monkeypatch):
    run = lap_nb.run(out=tmp_path / "watched", method=method, **tiny)
    folders = [file.parent for file in run.folder.glob("model/*/*tfevents*")]
    assert len(folders) == len([*run.folder.glob("model/*/weights.safetensors")]) > 0
    for folder in folders:
        watched = [points for tag, points in curves(folder).items() if tag.endswith(", validation")]
        assert watched and any([*points.values()][-1] < [*points.values()][0] for points in watched)
    monkeypatch.setattr(TrainingData, "watched", lambda *arguments, **options: None)
    plain = lap_nb.run(out=tmp_path / "plain", method=method, **tiny | {"cache": tmp_path / "cache"})
    assert plain.predictions == run.predictions


def test_the_smoke_preset_scores_a_few_videos_and_says_so(tiny, tmp_path):
    metrics = lap_nb.run(out=tmp_path / "few", method="probe", preset="smoke", **tiny).metrics
    assert metrics["videos"] == 3 and "Only 3 of the 4 test videos were scored." in metrics["caveats"]
    assert lap_nb.evaluate(tmp_path / "few", test_videos="none", out=tmp_path / "all").metrics["videos"] == 4
