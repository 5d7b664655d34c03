"""`lap-nb compare`: what it pools, what it keeps apart, and what it writes."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import lap_nb
from lap_nb.cli.main import main
from lap_nb.problem.scoring import distribution_scores
from lap_nb.problem.windows import make_windows
from lap_nb.reports import tables

CROSSTASK = Path(__file__).parents[2] / "shared/data/crosstask"


@pytest.fixture
def write(tmp_path):
    """Writes a run in which each of `videos` has ten windows, the first `right` of them planned rightly."""

    def write(method, right, videos=range(8), labels=False, about=None, **settings):
        folder = tmp_path / "runs" / f"{len(list(tmp_path.glob('runs/*'))):02}"
        folder.mkdir(parents=True)
        records = [
            {"video": f"v{video}", "task": ["tea", "50% $jam_"][video % 2], "first_step": step}
            | {"truth": [0, 1, 2], "plan": [0, int(step < right + video % 2), 2]}
            for video in videos
            for step in range(10)
        ]
        usual = {"dataset": "niv", "method": method, "horizon": 3, "seed": 0, "evaluate_on": "test"}
        metrics = {
            "format": "lap_nb.run",
            "version": 1,
            "settings": usual | settings,
            "windows": len(records),
        }
        metrics |= {"uses_test_labels": labels, "synthetic": False, "caveats": []}
        metrics |= {"sr": 0, "intervals": {"sr": [0, 0]}} | (about or {})
        (folder / "metrics.json").write_text(json.dumps(metrics))
        (folder / "predictions.jsonl").write_text("\n".join(map(json.dumps, records)))
        return folder

    return write


def cells(*runs, name="sr", **options):
    return {(row["column"], row["row"]): row.get(name) for row in lap_nb.compare(*runs, **options).rows}


def test_the_command_pools_seeds_pairs_differences_and_marks_the_best(write, tmp_path, capsys):
    write("mine", 4), write("mine", 6, seed=1), write("probe", 3), write("lookup", 9, labels=True)
    write("mine", 1, horizon=4), write("probe", 2, horizon=4)
    out = tmp_path / "out"
    assert main(["compare", str(tmp_path / "runs"), "--against", "probe", "--bare", "--out", str(out)]) == 0
    with (out / "comparison.csv").open(newline="") as file:
        lines = {(line["method"], line["horizon"]): line for line in csv.DictReader(file)}
    mine = [lines["mine", "3"][name] for name in ("seeds", "sr", "sr_difference", "sr_difference_low")]
    assert list(map(float, mine)) == pytest.approx([2, 55, 20, 10])
    assert float(lines["mine", "4"]["sr_difference"]) == -10 and not lines["probe", "3"]["sr_difference"]
    markdown, latex = ((out / f"comparison.{kind}").read_text() for kind in ("md", "tex"))
    assert markdown.strip() == capsys.readouterr().out.strip()
    assert [value for value in ("55.0", "35.0", "95.0", "15.0", "25.0") if f"**{value}" in markdown] == [
        "55.0",
        "25.0",
    ]
    assert r"\textbf{55.0}" in latex and r"\midrule lookup (uses test labels)" in latex
    assert Image.open(out / "comparison-bare.png").width == 660 < Image.open(out / "comparison.png").width
    assert "ranked only among themselves" in (out / "comparison-caption.txt").read_text()


@pytest.mark.parametrize(
    ("other", "column"),
    [
        ({"question": "next"}, "niv, T=3, next steps"),
        ({"question": "length"}, "niv, length not given"),
        ({"give_task": True}, "niv, T=3, task given"),
        ({"train_videos": 4}, "niv, T=3, train_videos=4"),
        ({"unseen_fold": 0}, "niv, T=3, unseen fold 0"),
        ({"evaluate_on": "val"}, "niv, T=3, validation"),
        ({"videos": range(6)}, "niv, T=3, windows=60"),
        ({"videos": range(2, 10)}, "niv, T=3, digest="),
    ],
)
def test_other_questions_and_windows_get_a_column_of_their_own(write, other, column):
    comparison = lap_nb.compare(write("probe", 3), write("probe", 5, seed=1, **other), write("lap", 1))
    (apart,) = (row for row in comparison.rows if row["sr"] == 55)
    assert (
        apart["column"].startswith(column) and "**55" not in repr(comparison) and "**35" in repr(comparison)
    )
    assert [row["column"] for row in comparison.rows].count(apart["column"]) == 1


@pytest.mark.parametrize(
    ("other", "row"),
    [
        ({"k": 3}, "Mine, k=3"),
        ({"recogniser": "truth", "labels": True}, "Mine, recogniser=truth (uses test labels)"),
        ({"preset": "smoke", "k": 3}, "Mine, preset=smoke"),
        ({"about": {"classes": {"method": {"code": "edited"}}}}, "Mine, code="),
        ({"about": {"data_fingerprint": "12345678"}}, "Mine, data digest=12345678"),
        ({"seed": 0}, "Mine, folder=01"),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_are_not_pooled(write, other, row):
    usual = {"k": 1, "recogniser": "own", "preset": "fast"}
    found = cells(write("Mine", 3, **usual), write("Mine", 5, **usual | {"seed": 1} | other))
    assert sorted(found.values()) == [35, 55]
    assert max(found, key=found.get)[1].startswith(row)


def test_a_copy_counts_once_and_the_order_of_lines_does_not_matter(write):
    runs = [write("probe", 3, cache="here"), write("probe", 3, cache="there"), write("theirs", 5)]
    file = runs[2] / "predictions.jsonl"
    file.write_text("\n".join(reversed(file.read_text().splitlines())))
    assert list(cells(runs, name="seeds").values()) == [1, 1]
    assert cells(runs, name="sr_difference_low", against="probe")["niv, T=3", "theirs"] == pytest.approx(20)


def test_folds_are_pooled_by_their_windows_and_said_to_be(write):
    videos = [range(2), range(2, 4), range(4, 6), range(6, 12)]
    runs = [write("procedure", fold, videos[fold], unseen_fold=fold) for fold in range(4)]
    comparison = lap_nb.compare(runs)
    (row,) = comparison.rows
    assert (row["column"], row["windows"], row["sr"]) == ("niv, T=3, unseen folds 0+1+2+3", 120, 25)
    assert "Unseen folds are pooled" in repr(comparison)


@pytest.mark.parametrize("page", [40, 5])
def test_by_task_breaks_figures_down_and_the_latex_compiles(write, tmp_path, monkeypatch, page):
    monkeypatch.setattr(tables, "ROWS_ON_A_PAGE", page)
    runs = [write(f"=my_method#{number}", number) for number in range(2)]
    comparison = lap_nb.compare(runs, by="task", against="=my_method#1", out=tmp_path)
    first = {row["task"]: (row["sr"], row["windows"], row["sr_difference"]) for row in comparison.rows[:3]}
    assert first == {None: (5, 80, -10), "tea": (0, 40, -10), "50% $jam_": (10, 40, -10)}
    assert (tmp_path / "comparison.csv").read_text().splitlines()[1].startswith("'=my_method#0")
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(paper + r"\begin{document}\input{comparison}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, capture_output=True)


def test_released_runs_compare():
    stored = Path(__file__).parent / "stored/0.1.0/runs"
    rows = lap_nb.compare(stored, by="task", against="probe").rows
    assert {row["task"] for row in rows} == {None, "drink", "snack"}
    whole = {row["method"]: row["macc"] for row in rows if row["task"] is None}
    assert whole == {run.name: lap_nb.open_run(run).metrics["macc"] for run in stored.iterdir()}


@pytest.mark.parametrize("content", ["{", "{}\n" * 80, "3\n" * 80])
def test_a_damaged_run_is_named_and_left_out(write, content):
    good, damaged = write("probe", 3), write("lap", 5)
    (damaged / "predictions.jsonl").write_text(content)
    comparison = lap_nb.compare(good, damaged)
    assert len(comparison.rows) == 1 and f"Left out {damaged}" in comparison.table.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": "prob"}, "Did you mean 'probe'"),
        ({"against": "lap"}, "'lap, threshold=0.5' or 'lap, threshold=0.9'"),
        ({"metrics": "mac"}, "Did you mean 'macc'"),
        ({"by": "video"}, "Use task"),
    ],
)
def test_bad_options_write_nothing(write, tmp_path, options, message):
    runs = write("probe", 3), write("lap", 1, threshold=0.5), write("lap", 2, threshold=0.9)
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.compare(runs, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not CROSSTASK.exists(), reason="needs CrossTask's annotations")
def test_nll_minus_kl_is_what_pdpp_publishes():
    windows = make_windows(lap_nb.load_dataset("crosstask", CROSSTASK).split("test"), 6)
    guess = {"plan": [0] * 6, "probability": 1, "alternatives": []}
    scores = distribution_scores(
        [guess | {"truth": window.actions} for window in windows], actions=105, draws=1500
    )
    assert (scores["nll"] - scores["kl"]).mean() == pytest.approx(1.315, abs=0.001)


def test_a_table_for_a_paper_needs_no_editing(write, tmp_path):
    for seed, right in enumerate((3, 5, 7)):
        write("mine", right, seed=seed)
    write("probe", 2), write("lookup", 9, labels=True)
    (tmp_path / "theirs.csv").write_text(
        "Method,Dataset,Horizon,SR,Source\nTheirs,NIV,3,99.9 ± 0.35,Doe (2025)\nFar,COIN,3,1,"
    )
    command = ["compare", str(tmp_path / "runs"), "--out", str(tmp_path / "out"), "--spread", "sd"]
    command += ["--name", "mine", "Ours & co", "--name", "lookup", "Counts", "--against", "probe"]
    command += [
        "--label",
        "tab:main",
        "--caption",
        "Main results",
        "--quoted",
        "lap",
        str(tmp_path / "theirs.csv"),
    ]
    assert main(command) == 0
    latex, markdown = ((tmp_path / f"out/comparison.{kind}").read_text() for kind in ("tex", "md"))
    assert (
        r"Ours \& co & 3 & \textbf{55.0} {\scriptsize $\pm$ 20.0}" in latex and latex.count(r"\textbf") == 1
    )
    assert r"\label{tab:main}" in latex and r"\caption{Main results. " in latex
    assert "Counts (uses test labels)" in markdown and "Far" not in markdown
    assert (
        r"Theirs (quoted) &  & 99.9 {\scriptsize $\pm$ 0.35}" in latex
        and "LAP (quoted) &  & 56.51" in latex
        and "Doe (2025)" in latex
    )
    assert r"\midrule PDPP (quoted)" in latex
    with (tmp_path / "out/comparison.csv").open() as file:
        sources = {row["row"]: row["quoted_from"] for row in csv.DictReader(file)}
    assert (sources["Ours & co"], sources["Theirs (quoted)"]) == ("", "Doe (2025)")


def test_a_quote_stays_out_of_another_questions_column(write):
    runs = [write("probe", 2), write("probe", 5, give_task=True)]
    assert {row["column"] for row in lap_nb.compare(runs, quoted="lap").rows if "quoted_from" in row} == {
        "niv, T=3"
    }
    with pytest.raises(lap_nb.LapError, match="are for other datasets, horizons or questions"):
        lap_nb.compare(runs[1], quoted="lap")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("method,sr\nTheirs,30", "has no single place"),
        ("method,horizon,sr\nTheirs,3,30\nTheirs,3,31", "has no single place"),
        ("method,horizon,sr\nTheirs,3,30,5", "row 2: has a cell with no heading"),
        ("method,horizon,sr\nTheirs,3,high", "row 2: has 'high' for a figure"),
        ("method,horizon,T=3 SR\nTheirs,4,30", "one horizon in its row and another"),
        ("method,dataset,horizon,sr\nTheirs,nib,3,30", "Did you mean 'niv'"),
        ("method,horizon,sr\nTheirs,3,0.3724", "look like fractions"),
        ("name,sr\nTheirs,30", "has no column 'method'"),
    ],
)
def test_a_doubtful_quote_is_refused(table, message, write, tmp_path):
    (tmp_path / "theirs.csv").write_text(table)
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.compare(write("probe", 2), write("probe", 2, horizon=4), quoted=tmp_path / "theirs.csv")


def test_two_rows_cannot_get_one_name(write):
    with pytest.raises(lap_nb.LapError, match="does not tell its row apart"):
        lap_nb.compare(write("probe", 2), write("mine", 3), names={"mine": "probe"})


def test_a_task_has_its_counts_and_no_interval_from_a_few_videos(write):
    runs = write("mine", 3, videos=range(9)), write("probe", 2, videos=range(9))
    comparison = lap_nb.compare(runs, by="task", against="probe")
    rows = {row["task"]: row for row in comparison.rows if row["row"] == "mine"}
    assert [(row["videos"], row["windows"]) for row in (rows["tea"], rows["50% $jam_"])] == [(5, 50), (4, 40)]
    assert (rows["tea"]["sr_low"], rows["50% $jam_"]["sr_low"], rows["50% $jam_"]["sr_difference_low"]) == (
        30,
        None,
        None,
    )
    assert comparison.table.frame.iloc[2].tolist()[3:5] == [4, 40]


def test_every_figure_of_a_run_can_be_shown(tiny, tmp_path):
    run = lap_nb.run(out=tmp_path, method="probe", **tiny)
    figures = {name: value for name, value in run.metrics.items() if isinstance(value, float)}
    figures |= {f"sr_at_coverage_{percent}": sr for percent, sr in run.metrics["sr_at_coverage"].items()}
    assert {"calibration_error", "unknown_rate", "blind_sr"} <= figures.keys()
    cells = lap_nb.compare(run, metrics=list(figures)).table.frame.iloc[0, 2:]
    assert [cell.value for cell in cells] == pytest.approx(list(figures.values()))
