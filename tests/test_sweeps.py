"""Whole sweeps through papermill, locally and through stand-ins for Slurm's commands."""

import csv
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import nbformat
import pytest

# It closes all log handlers on import. Under capsys, absl's handler would then close pytest's stream.
import submitit  # noqa: F401

import lap_nb
from lap_nb.batch import launching
from lap_nb.cli.main import main
from lap_nb.runs.notebooks import execute_notebook

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and shell scripts")


def table(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def in_this_process(path, output, parameters, **options):
    """Stands in for a kernel where the test is about the grid, since each one has to import torch."""
    lap_nb.run(**parameters)
    output.write_text(json.dumps({"metadata": {"papermill": {"end_time": "now", "exception": None}}}))


def use_notebook(code, folder, monkeypatch):
    """Have the launcher execute `code` in place of run.ipynb."""
    cells = [
        nbformat.v4.new_code_cell("", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(code),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path := folder / "stand-in.ipynb")
    monkeypatch.setattr(launching, "execute_notebook", lambda _, *a, **k: execute_notebook(path, *a, **k))


def test_a_sweep_goes_past_a_failure_and_skips_what_is_done(tiny, tmp_path, capsys):
    shutil.copytree(tiny["data"], tmp_path / "it's, {odd}" / "custom")
    out = tmp_path / "{seed} 100%"
    command = ["sweep", "--dataset", "custom", "--data", f"{tmp_path}/it's, {{odd}}", "--out", str(out)]
    command += ["--method", "lookup", "--set", "short_videos=drop"]
    assert main([*command, "--horizon", "5,4"]) == 1
    printed = capsys.readouterr()
    assert "1 of 2 runs failed" in printed.err and "has no test window of 5 steps" in printed.err
    assert "lookup (uses test labels)" in printed.out and "0 (1 failed)" in printed.out
    assert [(row["horizon"], row["failed"], row["sr"]) for row in table(out)] == [
        ("5", "1", ""),
        ("4", "0", "100.0"),
    ]
    finished, failed = sorted(out.glob("*/run.ipynb"))
    assert "boil water -> drop teabag" in finished.read_text() and "LapError" in failed.read_text()

    before = finished.read_bytes()
    assert main([*command, "--horizon", "4"]) == 0
    assert "Skipping" in capsys.readouterr().err and finished.read_bytes() == before

    steps = tmp_path / "it's, {odd}" / "custom" / "steps.csv"
    steps.write_text(steps.read_text().replace("v20,drink,test,boil water", "v20,drink,test,spread jam"))
    assert main([*command, "--horizon", "4"]) == 1
    assert "data fingerprint differs" in capsys.readouterr().err
    assert table(out)[0]["sr"] == "" and finished.read_bytes() == before


def test_the_table_pools_seeds_and_the_grid_can_grow(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(launching, "execute_notebook", in_this_process)
    (config := tmp_path / "fixed.toml").write_text('method = "lap-vo"\ndevice = "cpu"\nhorizon = 9')
    options = {name: tiny[name] for name in ("dataset", "data", "cache", "planner_width")}
    options |= {"out": tmp_path, "config": config, "horizon": 3}
    lap_nb.sweep(grid={"seed": [0]}, planner_steps=1, **options)
    result = lap_nb.sweep(grid={"seed": range(3), "planner_steps": [1, 5]}, **options)
    assert capsys.readouterr().err.count("Skipping") == 1 and len(result.runs) == 6 and not result.failures
    for row in table(tmp_path):
        runs = [result.runs[name].metrics for name in row["runs"].split()]
        assert [run["settings"]["seed"] for run in runs] == [0, 1, 2]
        assert {str(run["settings"]["planner_steps"]) for run in runs} == {row["planner_steps"]}
        assert len({run["macc"] for run in runs}) > 1, "Seeds that agree would hide a wrong mean"
        assert float(row["macc"]) == pytest.approx(sum(run["macc"] for run in runs) / 3)
        assert float(row["macc_low"]) < float(row["macc"]) < float(row["macc_high"])
        assert (row["uses_test_labels"], row["synthetic"], row["windows"]) == ("False", "False", "8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method lap hrs", "Did you mean 'hsr'?"),
        ("--grid treshold=0.1,0.2", "Did you mean 'threshold'?"),
        ("--grid threshold=", "has no values"),
        ("--seed 0 1 --set seed=2", "both varied and fixed"),
        ("--set out=elsewhere", "is not a setting"),
        ("--jobs 0", "Give 1 or more"),
        ("--slurm partiton=gpu", "Did you mean 'partition'?"),
    ],
)
def test_a_bad_grid_starts_nothing(arguments, message, tmp_path, capsys):
    assert main(["sweep", "--dataset", "demo", "--out", str(tmp_path / "out"), *arguments.split()]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_each_job_has_a_gpu_and_a_crash_costs_one_job(tmp_path, monkeypatch):
    code = "import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'], flush=True)\nos._exit(1) if crash else 1 / 0"
    use_notebook(code, tmp_path, monkeypatch)
    monkeypatch.setattr(launching, "_visible_gpus", lambda: ["4", "7"])
    jobs = [{"out": str(tmp_path / str(crash)), "crash": crash} for crash in (True, False)]
    outcomes = {job["crash"]: outcome for job, outcome in launching.run_locally(jobs)}
    assert "It was killed" in outcomes[True] and outcomes[False].startswith("ZeroDivisionError")
    assert (tmp_path / "False" / "run.log").read_text().split()[-1] in ("4", "7")


def test_an_interrupt_ends_the_kernel_and_starts_no_more(tmp_path, monkeypatch):
    code = "import os, pathlib, time\npathlib.Path(out, str(os.getpid())).touch()\ntime.sleep(600)"
    use_notebook(code, tmp_path, monkeypatch)

    def interrupt():
        for _ in range(3000):
            if list(tmp_path.glob("first/[0-9]*")):
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        list(
            launching.run_locally(
                [{"out": str(tmp_path / name), "device": "cpu"} for name in ("first", "next")]
            )
        )
    assert not (tmp_path / "next").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(next(tmp_path.glob("first/[0-9]*")).name), 0)


SBATCH = """#!/bin/sh
here=$(dirname "$0")
cp "$1" "$here/submitted"
echo "JobID|State|NodeList" > "$here/states"
for task in 0 1; do
    SLURM_JOB_ID=7$task SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task bash "$here/submitted"
    echo "7_$task|COMPLETED|node" >> "$here/states"
done > "$here/log" 2>&1 &
echo "Submitted batch job 7"
"""
SACCT = """#!/bin/sh
cat "$(dirname "$0")/states"
"""
SRUN = f"""#!/bin/sh
while [ "$1" != "-u" ]; do shift; done
exec '{sys.executable}' "$@"
"""


def test_a_slurm_array(tiny, tmp_path, monkeypatch, capsys):
    (tools := tmp_path / "bin").mkdir()
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": SACCT}.items():
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    command = [
        "sweep",
        "--dataset",
        "custom",
        "--data",
        tiny["data"],
        str(tmp_path / "absent"),
        "--jobs",
        "2",
    ]
    command += ["--method", "lookup", "--horizon", "4", "--out", str(tmp_path / "out")]
    assert main([*command, "--slurm", "partition=gpu", "timeout_min=90"]) == 1
    assert "1 of 2 runs failed" in capsys.readouterr().err
    assert [(Path(row["data"]).name, row["sr"]) for row in table(tmp_path / "out")] == [
        ("data", "100.0"),
        ("absent", ""),
    ]
    for line in ("partition=gpu", "time=90", "gpus-per-node=1", "array=0-1%2"):
        assert f"#SBATCH --{line}\n" in (tools / "submitted").read_text()

    # What Slurm would put back in the queue after pre-emption is the same job.
    job = cloudpickle.loads((tmp_path / "out" / "slurm" / "7_0_submitted.pkl").read_bytes())
    assert job._checkpoint_function().args == job.args

    (tools / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2\nexit 1\n")
    assert main([*command, "--slurm", "partition=nowhere"]) == 1
    assert "could not submit (sbatch: error: invalid partition" in capsys.readouterr().err
