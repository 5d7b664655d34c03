"""An edit never gets an old result, and never loses one."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from tiny import as_arguments

import lap_nb
from lap_nb.core.fingerprints import code_digest, is_reusable
from lap_nb.problem.metrics import success

BRIEF = {"captioner_steps": 2, "planner_steps": 2, "captions": 2, "precision": "fp32", "device": "cpu"}
MINE = """
import torch
from safetensors.torch import load_file, save_file
import lap_nb

squash = torch.tanh

class Means(lap_nb.Recogniser):
    def fit(self, data):
        print("fitting")
        clips, actions = data.steps()
        means = [clips.features[actions == a].mean((0, 1)) for a in actions.unique()]
        self.means = squash(torch.stack(means))
    def scores(self, clips):
        return 1.0 * clips.features.mean(1) @ self.means.T
    def save(self, folder):
        save_file({"means": self.means}, folder / "means.safetensors")
    def restore(self, folder):
        self.means = load_file(folder / "means.safetensors")["means"]
"""


def stages(cache):
    return {path.relative_to(cache) for path in cache.glob("*/*") if path.is_dir()}


def test_an_edit_to_one_of_our_modules_rebuilds_only_the_stages_that_import_it(tiny, tmp_path):
    package, cache = (
        shutil.copytree(Path(lap_nb.__file__).parent, tmp_path / "code/lap_nb"),
        tmp_path / "cache",
    )
    options = tiny | BRIEF | {"cache": cache}
    lap_nb.run(out=tmp_path / "run", **options)
    before = stages(cache)
    for module, old, new in [
        ("lap/planner/mlp.py", "_LATER_WEIGHT = 0.3", "_LATER_WEIGHT = 0.4"),
        ("lap/captioner/gated.py", "import torch\n", "import torch  # A remark changes nothing.\n\n\n"),
        ("lap/captioner/gated.py", "The MLP term.", "Nor does a docstring."),
        ("lap/matcher/matching.py", "2**23", "2**22"),
        ("problem/pair_search.py", "range(100)", "range(3)"),
    ]:
        source = (package / module).read_text(encoding="utf-8")
        assert old in source
        (package / module).write_text(source.replace(old, new), encoding="utf-8")
    command = [sys.executable, "-m", "lap_nb", "run", "--out", tmp_path / "run", *as_arguments(options)]
    ended = subprocess.run(command, cwd=package.parent, capture_output=True, text=True, check=True)
    assert "as its code has changed" in ended.stderr and (tmp_path / "run/earlier/1/metrics.json").exists()
    assert [path.parts[0] for path in stages(cache) - before] == ["planner"]


def test_a_kernel_that_was_started_before_an_export_shares_no_stage(monkeypatch):
    fresh, path = code_digest([success]), Path(lap_nb.__file__).parent / "problem/metrics.py"
    monkeypatch.setitem(lap_nb._SOURCES, path, path.read_bytes().replace(b"1e-6", b"1e-5"))
    assert code_digest([success]) != fresh


@pytest.fixture
def run_with(tiny, tmp_path):
    def run(source, out="run", **settings):
        (path := tmp_path / "mine.py").write_text(source)
        given = {"dataset": "custom", "data": tiny["data"], "method": "probe", "recogniser": f"{path}:Means"}
        return lap_nb.run(out=out and tmp_path / out, **given, **settings)

    return run


def test_an_edit_outside_the_class_gives_a_new_fit_and_keeps_the_earlier_run(run_with, tmp_path, capsys):
    runs = run_with(MINE), run_with(MINE.replace("torch.tanh", "torch.abs"))
    first, second = (run.metrics for run in runs)
    assert len(lap_nb.compare(*runs).rows) == 2
    assert first["start_accuracy"] == 100 > 50 > second["start_accuracy"]
    assert f"kept in {tmp_path / 'run/earlier/1'}" in capsys.readouterr().err
    assert lap_nb.open_run(tmp_path / "run/earlier/1").metrics == first
    run_with(MINE.replace("torch.tanh", "torch.abs"))
    assert [path.name for path in tmp_path.glob("run/earlier/*")] == ["1"], "The same result is kept once"


def test_each_run_holds_the_source_that_made_it(run_with, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Begin"]):
        subprocess.run([*git, *command], check=True)
    run_with(MINE)
    later = run_with(MINE.replace("1.0 *", "2.0 *")).metrics["classes"]["recogniser"]
    earlier = lap_nb.open_run(tmp_path / "run/earlier/1").metrics["classes"]["recogniser"]
    assert earlier["source"] == MINE[MINE.index("class Means") :].strip() and "2.0 *" in later["source"]
    assert later["file"] == "mine.py"
    assert later["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Go on"], check=True)
    other_seed = run_with(MINE.replace("1.0 *", "2.0 *"), "other", seed=1)
    assert [row["seeds"] for row in lap_nb.compare(tmp_path / "run", other_seed).rows] == [2]


def test_a_version_lets_a_fit_be_used_again(run_with, tmp_path, capsys):
    def fits(source):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        run_with(source)
        return capsys.readouterr().out.count("fitting")

    versioned = MINE.replace("    def fit", "    version = 1\n    def fit")
    assert [fits(MINE), fits(MINE), fits(versioned), fits(versioned)] == [1, 1, 1, 0]
    assert [
        fits(versioned.replace(*edit)) for edit in (("version = 1", "version = 2"), ("1.0 *", "3.0 *"))
    ] == [1, 1]


def test_an_edited_default_gives_another_folder(run_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = MINE.replace(
        "    def fit", "    class Options(lap_nb.Options):\n        k: int = 1\n    def fit"
    )
    runs = [run_with(text, None) for text in (source, source.replace("int = 1", "int = 2"))]
    assert [run.metrics["options"]["k"] for run in runs] == [1, 2]


def test_a_class_is_known_by_the_text_that_python_ran(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = MINE.replace("    def fit", "    version = 1\n    def fit")
    (path := tmp_path / "reloaded.py").write_text(source)
    module = importlib.import_module("reloaded")
    before = code_digest([module.Means])
    path.write_text(source.replace("1.0 *", "22.0 *"))
    assert code_digest([module.Means]) == before != code_digest([importlib.reload(module).Means])
    exec(source, piped := {"__name__": "piped"})
    assert is_reusable([module.Means]) and not is_reusable([piped["Means"]])


CELL = """
import lap_nb

class Nearest(lap_nb.Method):
    class Options(lap_nb.Options):
        k: int = 1
    def fit(self, data):
        self.guess = data.plans()[self.options.k + self.settings.seed]
    def plan(self, starts, goals):
        return self.guess.expand(len(starts), -1)
    def save(self, folder):
        (folder / "guess.txt").write_text(" ".join(map(str, self.guess.tolist())))
    def restore(self, folder):
        self.guess = torch.tensor([*map(int, (folder / "guess.txt").read_text().split())])
"""


def test_a_notebooks_class_is_the_same_whatever_the_variables_around_it(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    given = {"dataset": "custom", "data": tiny["data"]}
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={"given": given, "folder": tmp_path})
    for cell in (
        "import torch" + CELL,
        "for k in (0, 1, 2):\n    run = lap_nb.run(out=folder / str(k), method=Nearest, seed=k, **given)",
        "k = 9\nlap_nb.plan(run, *[f\"{given['data']}/features/v20.npy\"] * 2, method=Nearest)",
    ):
        shell.run_cell(cell).raise_error()
    (row,) = lap_nb.compare(tmp_path).rows
    assert (row["row"], row["seeds"]) == ("Nearest", 3) and "has changed" not in capsys.readouterr().err
    assert lap_nb.open_run(tmp_path / "0").metrics["classes"]["method"]["source"] in CELL
    shell.run_cell(CELL.replace("+ self", "* self")).raise_error()
    shell.run_cell(cell).raise_error()
    assert "Nearest has changed" in capsys.readouterr().err
