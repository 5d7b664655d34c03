"""No command replaces a file that it did not write."""

import shlex

import pytest

import lap_nb
from lap_nb.cli.main import main

DATA = "--dataset custom --data {data}"
FIGURES = f"figures {DATA} --cached-only --out out --set only=comparison"
GRAPH = "plan recipe.md text:boil text:pour --graph out/plan.svg"
COMMANDS = {
    "results.csv": f"sweep {DATA} --method lookup --out out",
    "results.md": f"sweep {DATA} --method lookup --out out",
    "comparison.tex": "compare run --out out",
    "comparison.png": "compare run --out out",
    "comparison-caption.txt": "compare run --bare --out out",
    "README.md": FIGURES,
    "custom-comparison.csv": FIGURES,
    "index.json": FIGURES,
    "plan.svg": GRAPH,
    "scores.json": "score run --out out/scores.json",
    "bench.json": "bench --only video --out out/bench.json",
    "steps.csv": "import {data}/steps.csv --out out/steps.csv",
    "predictions.jsonl": f"run {DATA} --method lookup --out out",
}


@pytest.fixture
def call(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lap_nb.run(dataset="custom", data=tiny["data"], method="lookup", out="run")
    (tmp_path / "recipe.md").write_text("1. boil\n2. pour")
    (tmp_path / "out").mkdir()
    return lambda command: main(shlex.split(command.format(data=shlex.quote(tiny["data"]))))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_stops_the_command_before_it_writes(call, tmp_path, capsys, name):
    (mine := tmp_path / "out" / name).write_text("a week's work")
    assert call(COMMANDS[name]) == 1 and name in capsys.readouterr().err
    assert mine.read_text() == "a week's work"
    assert [path for path in (tmp_path / "out").iterdir() if not path.name.startswith(".")] == [mine]


@pytest.mark.parametrize("name", ["comparison.tex", "plan.svg", "scores.json"])
def test_our_own_file_is_replaced_until_the_user_edits_it(call, tmp_path, name):
    assert call(COMMANDS[name]) == call(COMMANDS[name]) == 0
    with (tmp_path / "out" / name).open("a") as file:
        file.write("% my remark")
    assert call(COMMANDS[name]) == 1
    assert (tmp_path / "out" / name).read_text().endswith("% my remark")
