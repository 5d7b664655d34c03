"""`lap-nb reproduce` lists what is missing, runs the rest, and keeps quoted and measured figures apart."""

import csv
import json

import numpy as np
import pytest
from published_models import write_lavila, write_llava, write_milnce

import lap_nb
from lap_nb.batch import sweeps
from lap_nb.cli.main import main
from lap_nb.core.files import write_json, write_text
from lap_nb.problem.descriptions import ASSETS
from lap_nb.reports.quoted import QUOTED
from lap_nb.video.decoding import write_video

STEPS = ["CHECK RESPONSE", "OPEN AIRWAY", "CHECK PULSE", "GIVE BREATH"]
NAMES = [f"cpr_{number:04}" for number in range(3)]


@pytest.fixture
def data(tmp_path):
    write_json(tmp_path / "data/niv/train70.json", NAMES[:2])
    write_json(tmp_path / "data/niv/test30.json", NAMES[2:])
    for name in NAMES:
        table = "".join(f"{step},{3 * n + 1},{3 * n + 3}\n" for n, step in enumerate(STEPS))
        write_text(tmp_path / f"data/niv/csvs/{name}.csv", table)
    return tmp_path / "data"


@pytest.fixture
def started(monkeypatch):
    """Runs each job in this process, which spares a kernel for each, and lists them."""
    started = []

    def run_here(jobs, at_once):
        for job in jobs:
            started.append(lap_nb.run(**job))
            done = {"metadata": {"papermill": {"end_time": "now", "exception": None}}}
            write_json(started[-1].folder / sweeps.NOTEBOOK, done)
            yield job, None

    monkeypatch.setattr(sweeps, "run_locally", run_here)
    return started


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_annotations_alone_give_the_planners_rows_and_resume(data, tiny, started, tmp_path, capsys):
    command = [
        "reproduce",
        "--data",
        str(data),
        "--models",
        str(tmp_path / "models"),
        "--out",
        str(tmp_path / "out"),
    ]
    command += ["--set", f"text_encoder={tiny['text_encoder']}", "planner_steps=20"]
    assert main(command) == 0 and main(command) == 0
    assert len(started) == 4
    said = capsys.readouterr().err
    assert said.startswith("Missing:")
    assert all(text in said for text in ("lap-nb fetch coin", "narrator.pth", "S3D_HowTo100M", "niv videos"))
    table = {
        (row["Dataset"], row["Method"], row["Figures"]): row for row in rows(tmp_path / "out/comparison.csv")
    }
    assert "planner_steps=20" in table["NIV", "LAP", "quoted"]["Notes"]
    assert table["NIV", "LAP", "quoted"]["T=3 SR"] == "56.51"
    assert table["NIV", "LAP", "not run: lacks niv videos, narrator, milnce"]["T=3 SR"] == ""
    assert float(table["NIV", "Lookup", "measured (uses test labels)"]["T=4 SR"]) == 100


def test_the_whole_paper_with_tiny_models(data, tiny, started, tmp_path):
    for number, name in enumerate(NAMES):
        shades = np.arange(15, dtype=np.uint8).repeat(32 * 32 * 3).reshape(15, 32, 32, 3) * 15 + number
        write_video(data / f"niv/videos/{name}.mp4", shades, 1)
    models = tmp_path / "models"
    models.mkdir()
    write_lavila(models / "narrator.pth")
    entries = json.loads((ASSETS / "descriptions/niv.json").read_text())["actions"]
    write_milnce(models / "milnce", [entry["description"] for entry in entries])
    write_llava(models / "llava")
    short = {
        "captioner_steps": 1,
        "captioner_batch": 3,
        "captions": 1,
        "captioner_frames": 1,
        "frame_size": 32,
    }
    short |= {"planner_steps": 1, "planner_width": 32, "planner_batch": 2, "diffusion_steps": 10}
    short |= {"schema_steps": 1, "schema_batch": 2}
    result = lap_nb.reproduce(data=data, models=models, out=tmp_path / "out", datasets="niv", **short)
    assert not result.missing and not result.failures and result.tables.keys() == QUOTED.keys()
    for name in QUOTED:
        kinds = [row["Figures"] for row in rows(tmp_path / f"out/{name}.csv")]
        assert {kind.split()[0].rstrip(",") for kind in kinds} == {"quoted", "measured"}, name

    def only(**wanted):
        usual = {
            "method": "lap",
            "horizon": 3,
            "threshold": 0.5,
            "planner_input": "truth",
            "forcing": "professor",
        }
        wanted = usual | {"below_threshold": "unknown", "descriptions": "elaborated"} | wanted
        (run,) = (run for run in started if wanted.items() <= run.metrics["settings"].items())
        return run.metrics

    def measured(table, column, **labels):
        (row,) = (
            r
            for r in rows(tmp_path / f"out/{table}.csv")
            if {**labels, "Figures": "measured"}.items() <= r.items()
        )
        return pytest.approx(float(row[column]), abs=1e-3)

    assert only()["settings"]["captioner"] == f"lavila:{models}/narrator.pth"
    assert (
        measured("unknown", "T=4 mSIoU", **{"A miss becomes": "random"})
        == only(below_threshold="random", horizon=4)["msiou"]
    )
    names = only(descriptions="names", planner_input="captions")
    assert measured("recognition", "T=3 goal", Descriptions="Names") == names["goal_accuracy"]
    llava = only(forcing="teacher", method="lap-text")
    assert llava["settings"]["captioner"] == f"hub:{models}/llava"
    assert measured("captioners", "T=3 mAcc", Method="LLaVA-NeXT-Video-Text") == llava["macc"]
    assert only(method="pdpp")["observations"]["source"] == "videos"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"treshold": 1}, "Did you mean"), ({"threshold": 0.7}, "tables"), ({"wrong_ends": 0.5}, "tables")],
)
def test_a_bad_setting_stops_it_at_once(settings, message, tmp_path):
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.reproduce(data=tmp_path, out=tmp_path / "out", **settings)
