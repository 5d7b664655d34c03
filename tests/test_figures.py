"""`lap-nb figures`: what it writes, what it names as missing, and what it must never do."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny import ACTIONS, as_arguments

import lap_nb
from lap_nb.cli.main import main
from lap_nb.reports import study as study_module
from lap_nb.reports.quoted import QUOTED, quoted_table
from lap_nb.reports.report import make_report, questions, run_cells
from lap_nb.reports.study import Missing, Study
from lap_nb.reports.tables import Table

PAPER = Path(__file__).parents[2] / "shared/papers/lap.txt"


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def entries(folder):
    return json.loads((folder / "index.json").read_text(encoding="utf-8"))["entries"]


@pytest.fixture
def own(tiny, tmp_path):
    """The tiny settings, with a copy of the data to change and a cache of their own."""
    shutil.copytree(tiny["data"], tmp_path / "my $data")
    return tiny | {"data": str(tmp_path / "my $data"), "cache": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def drawn(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("figures")
    only = "labels,threshold,unknown,examples,descriptions,captioners"
    assert (
        lap_nb.figures(out=out, quick=True, bare=True, only=only, notebooks=out / "nbs", **tiny)
        == out / "README.md"
    )
    return out


def test_the_index_lists_every_file_and_no_other(drawn):
    linked = set(re.findall(r"\]\(([\w-]+\.\w+)\)", (drawn / "README.md").read_text(encoding="utf-8")))
    assert linked == {file.name for file in drawn.glob("[!.]*-*")}
    assert {f"custom-labels.{kind}" for kind in ("pdf", "png", "csv", "md", "tex")} <= linked


def test_every_plot_is_also_saved_bare_at_a_columns_width(drawn):
    plots = [file for file in drawn.glob("*.png") if not file.stem.endswith("-bare")]
    assert len(plots) >= 4
    for plot in plots:
        assert Image.open(drawn / f"{plot.stem}-bare.png").width == 660
        assert "Measured on custom" in (drawn / f"{plot.stem}-caption.txt").read_text()


def test_a_method_of_the_users_joins_the_comparison(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import lap_nb\n"
        "class Constant(lap_nb.Method):\n"
        "    class Options(lap_nb.Options):\n"
        "        action: int = 0\n"
        "    def plan(self, starts, goals):\n"
        "        return [[self.options.action] * 3] * len(starts)\n"
    )
    command = ["figures", "--method", f"{tmp_path}/mine.py:Constant", "--out", str(tmp_path / "out")]
    assert (
        main(
            command
            + as_arguments(
                tiny | {"action": 6, "methods": "probe", "quick": True, "only": "comparison,confidence"}
            )
        )
        == 0
    )
    probe, mine = rows(tmp_path / "out/custom-comparison.csv")
    assert (mine["Run"], mine["Against"]) == ("Constant", "probe")
    assert float(mine["Difference in SR"]) == -float(probe["SR"]) and float(mine["mAcc"]) == 25
    assert "mine.py:Constant" in entries(tmp_path / "out")["custom-comparison"]["command"]


def test_tables_hold_the_figures_of_an_ordinary_run(drawn, tiny, tmp_path):
    table = {row["Run"].split()[0]: row for row in rows(drawn / "custom-labels.csv")}
    metrics = lap_nb.run(out=tmp_path, method="lap-reference", **tiny).metrics
    assert float(table["lap-reference"]["mAcc"]) == pytest.approx(metrics["macc"], abs=1e-3)
    for name in ("lap-reference", "lap-oracle", "lookup"):
        assert table[name]["Run"] == f"{name} (uses test labels)"
        difference = float(table[name]["SR"]) - float(table["lap"]["SR"])
        assert float(table[name]["Difference in SR"]) == pytest.approx(difference, abs=1e-3)
    split = [row for row in rows(drawn / "custom-unknown-by-end.csv") if row["Matching"] == "lap"]
    assert sum(int(row["Windows"]) for row in split) == metrics["windows"]


def test_measured_and_quoted_tables_are_kept_apart(drawn):
    for file in drawn.glob("*.csv"):
        (source,) = {row["Source"].split()[0] for row in rows(file)}
        assert source == ("Quoted" if file.name.startswith("paper-") else "Measured")


def test_comparisons_that_do_not_exist_are_named_and_not_drawn(drawn):
    for name, remedy in (("descriptions", "lap-nb describe"), ("captioners", "lavila:FILE")):
        assert not list(drawn.glob(f"custom-{name}.*"))
        assert remedy in entries(drawn)[f"custom-{name}"]["gaps"][0]["command"]


def test_executed_notebooks_keep_their_cheap_parameters(drawn):
    kept, source = (nbformat.read(path, 4) for path in (drawn / "nbs/20_labels.ipynb", questions()["labels"]))
    nbformat.validate(kept)
    assert [(c.source, c.metadata) for c in kept.cells] == [(c.source, c.metadata) for c in source.cells]
    shown = [output.data for cell in kept.cells for output in cell.get("outputs", ())]
    assert any("image/png" in data and "custom" in data["text/plain"] for data in shown)


@pytest.mark.parametrize("name", questions())
def test_every_notebook_has_parameters_that_write_nothing_by_default(name):
    cells = nbformat.read(questions()[name], 4).cells
    (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    assert "out = None" in parameters.source
    code = "".join(cell.source for cell in cells if cell.cell_type == "code")
    assert f'open_report("{name}"' in code
    assert "fastcore" not in code  # An installed copy runs these, and does not have it.


@pytest.mark.usefixtures("drawn")  # It fills the shared cache, which is copied below.
def test_cached_only_starts_nothing_and_names_a_command_that_works(own, tiny, tmp_path):
    out = tmp_path / "out"
    lap_nb.figures(out=out, cached_only="true", **own | {"only": list(questions())[1:]})
    assert not list(out.glob("custom-*")) and not list(Path(own["cache"]).glob("runs/*/metrics.json"))
    command = shlex.split(entries(out)["custom-examples"]["gaps"][0]["command"])
    shutil.copytree(tiny["cache"], own["cache"], dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    assert main([*command[1:], "only=examples"]) == 0
    assert (out / "custom-examples.png").exists() and not entries(out)["custom-examples"]["gaps"]


def test_annotations_alone_give_the_methods_that_need_no_pictures(tiny, tmp_path):
    report = make_report(out=tmp_path, quick=True, **tiny)
    study = report.study
    bare = tuple(replace(video, feature_file=None) for video in study.dataset.videos)
    study.dataset = replace(study.dataset, videos=bare, synthetic=True)
    for path in questions("labels,latent_spaces,hsr").values():
        run_cells(nbformat.read(path, 4), report, path.name)
    table = rows(tmp_path / "custom-labels.csv")
    assert [row["Against"] for row in table] == ["lookup (uses test labels)", ""]
    (gap,) = entries(tmp_path)["custom-labels"]["gaps"]
    assert gap["parts"] == ["lap at T=3", "lap-reference at T=3"] and "features=" in gap["command"]
    (space,) = rows(tmp_path / "custom-separability.csv")
    # Of the 16 clips, two show an action that no other test video has.
    assert float(space["Same action (%)"]) == 100 * 14 / 16 and "uses test labels" in space["Space"]
    assert (tmp_path / "custom-latent-spaces.pdf").exists() and not list(tmp_path.glob("custom-hsr*"))
    assert all(
        "synthetic" in (tmp_path / f"custom-labels.{kind}").read_text() for kind in ("csv", "md", "tex")
    )


def test_the_command_of_a_bare_figure_can_be_pasted(drawn, tmp_path):
    _, *command = shlex.split(entries(drawn)["custom-labels"]["command"])
    assert main([*command, "--out", str(tmp_path)]) == 0
    assert (tmp_path / "custom-labels-bare.png").exists()


def test_a_run_is_not_found_after_its_data_or_the_code_changes(own, monkeypatch):
    folder = Study(own).run(method="probe").folder
    assert Study(own, cached_only=True).run(method="probe").folder == folder
    with monkeypatch.context() as patch, pytest.raises(Missing):
        patch.setattr(study_module, "run_code", lambda settings: "edited")
        Study(own, cached_only=True).run(method="probe")
    file = Path(own["data"], "features/v00.npy")
    np.save(file, np.load(file) + 1)
    with pytest.raises(Missing):
        Study(own, cached_only=True).run(method="probe")


def test_a_damaged_run_is_made_again_and_weights_are_stored_once(own):
    run = Study(own).run(method="probe")
    before = run.predictions
    (run.folder / "predictions.jsonl").write_text("{")
    study = Study(own)
    runs = study.run(method="probe"), study.run(method="probe", threshold=0.9)
    assert runs[0].predictions == before
    first, second = (next(run.folder.glob("model/*/*.safetensors")) for run in runs)
    assert first != second and first.samefile(second)


def test_a_missing_figure_keeps_its_earlier_files(drawn, own, tmp_path):
    out = shutil.copytree(drawn, tmp_path / "out")
    lap_nb.figures(out=out, cached_only=True, only="labels", **own)
    assert (out / "custom-labels.png").read_bytes() == (drawn / "custom-labels.png").read_bytes()
    assert entries(out)["custom-labels"]["kept"] and entries(out).keys() == entries(drawn).keys()


def test_names_stay_text(own, tmp_path):
    sheet, awkward = Path(own["data"], "steps.csv"), r"=1 $\oops{ | <b> 5% $ "
    text = sheet.read_text()
    for action in ACTIONS:
        text = text.replace(action, awkward + action)
    sheet.write_text(text)
    lap_nb.figures(
        out=tmp_path, only="examples", **own | {"captioner_steps": 1, "planner_steps": 1, "captions": 1}
    )
    assert all(row["Truth"].startswith("'" + awkward) for row in rows(tmp_path / "custom-examples.csv"))
    assert r"=1 \$\\oops{ \| \<b\> 5% \$" in (tmp_path / "custom-examples.md").read_text()
    assert r"\$\textbackslash{}oops\{ \textbar{}" in (tmp_path / "custom-examples.tex").read_text()


def test_a_line_break_cannot_start_a_spreadsheet_formula():
    table = Table(pd.DataFrame({"Name": ["a\r=1", "\t=2"]}), "Title", "Source")
    assert [row[0] for row in csv.reader(table.csv().splitlines(True))] == ["Name", "a\r=1", "'\t=2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treshold": 1}, "Did you mean 'threshold'"),
        ({"method": "hrs"}, "Did you mean 'hsr'"),
        ({"only": "label"}, "Did you mean 'labels'"),
        ({"cached_only": "perhaps"}, "true or false"),
        ({"captioners": "llava"}, "captioner"),
    ],
)
def test_bad_options_stop_before_anything_is_written(own, tmp_path, options, message):
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.figures(out=tmp_path / "out", **own | options)
    assert not (tmp_path / "out").exists()


def test_somebody_elses_readme_is_never_overwritten(own, tmp_path):
    (tmp_path / "README.md").write_text("# Mine")
    with pytest.raises(lap_nb.LapError, match="would be overwritten"):
        lap_nb.figures(out=tmp_path, **own)
    assert (tmp_path / "README.md").read_text() == "# Mine"


@pytest.mark.skipif(not PAPER.exists(), reason="needs the paper's text")
@pytest.mark.parametrize("name", [name for name in QUOTED if name != "cost"])
def test_each_quoted_row_is_a_line_of_the_paper(name):
    lines = [" ".join(re.findall(r"\d[\d.]*", line)) + " " for line in PAPER.read_text().splitlines()]
    frame = quoted_table(name).frame
    split = name in ("descriptions", "rouge")  # These two print each horizon on a line of its own.
    blocks = [frame.filter(like=columns) for columns in (("T=3", "T=4") if split else ("T=",))]
    for row in (row for block in blocks for row in block.itertuples(index=False)):
        numbers = " ".join(cell for cell in row if isinstance(cell, str))
        assert any(f" {numbers} " in f" {line}" for line in lines), row
