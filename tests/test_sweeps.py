"""Whole sweeps through papermill, locally and through stand-ins for Slurm's commands."""

import csv
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
import pytest

# It closes all log handlers on import. Under capsys, absl's handler would then close pytest's stream.
import submitit  # noqa: F401
from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

import lap_nb
from lap_nb.batch import launching
from lap_nb.batch.launching import run_on_slurm, slurm_options
from lap_nb.cli.main import main
from lap_nb.core.cache import locked
from lap_nb.jupyter.notebooks import execute_notebook, notebooks_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and shell scripts")


def table(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def in_this_process(path, output, parameters, **options):
    """Stands in for a kernel where the test is about the grid, since each one has to import torch."""
    lap_nb.run(**parameters)
    output.write_text(json.dumps({"metadata": {"papermill": {"end_time": "now", "exception": None}}}))


def wait_for(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    raise TimeoutError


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


def test_what_is_saved_in_the_run_notebook_reaches_no_sweep(tiny, tmp_path, monkeypatch):
    notebook = nbformat.read(notebooks_folder() / "run.ipynb", 4)
    (place,) = (n for n, cell in enumerate(notebook.cells) if cell.metadata.get("tags") == ["parameters"])
    notebook.cells[place].source += "\nhorizon = 4\nshort_videos = 'drop'"
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell("seed = 7"))
    nbformat.write(notebook, path := tmp_path / "edited.ipynb")
    monkeypatch.setattr(launching, "execute_notebook", lambda _, *a, **k: execute_notebook(path, *a, **k))
    swept = lap_nb.sweep(
        out=tmp_path / "out", grid={"seed": [0]}, method="lookup", dataset="custom", data=tiny["data"]
    )
    (settings,) = (run.metrics["settings"] for run in swept.runs.values())
    assert (settings["horizon"], settings["short_videos"], settings["seed"]) == (3, "pad", 0)


def test_a_run_that_is_not_the_one_asked_for_gets_no_row(tiny, tmp_path, monkeypatch):
    def at_another_horizon(path, output, parameters, **options):
        in_this_process(path, output, parameters | {"horizon": 4})

    monkeypatch.setattr(launching, "execute_notebook", at_another_horizon)
    swept = lap_nb.sweep(
        out=tmp_path, grid={"seed": [0]}, method="lookup", dataset="custom", data=tiny["data"]
    )
    assert "horizon was 4" in str(swept.failures) and swept.rows[0]["sr"] is None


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


def test_an_interrupt_ends_the_kernel_and_starts_no_more(tmp_path, monkeypatch, request):
    code = "import os, pathlib, time\npathlib.Path(out, str(os.getpid())).touch()\ntime.sleep(600)"
    use_notebook(code, tmp_path, monkeypatch)

    def interrupt():
        wait_for(lambda: list(tmp_path.glob("first/[0-9]*")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A job that a shell started in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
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


def test_a_job_gives_up_its_slot_while_another_run_builds_its_stage(tmp_path, monkeypatch, capsys):
    code = "import pathlib\nif lock:\n    from lap_nb.core.cache import locked\n"
    code += "    with locked(pathlib.Path(lock), 'it'):\n        pathlib.Path(out, 'built').touch()"
    use_notebook(code, tmp_path, monkeypatch)
    monkeypatch.setattr(launching, "PATIENCE_SECONDS", 0)
    lock = tmp_path / "odd: name. here" / "captioner" / "key.lock"
    needy, other = ({"out": str(tmp_path / name), "lock": lock} for name in ("needy", "other"))
    other["lock"] = None
    outcomes = launching.run_locally([needy, other], at_once=1)
    with locked(lock, "it"):
        assert next(outcomes) == (other, None) and not (tmp_path / "needy" / "built").exists()
    assert list(outcomes) == [(needy, None)] and (tmp_path / "needy" / "built").exists()
    assert capsys.readouterr().err.count("needy steps aside while another run builds captioner") == 1


# Slurm, for a few jobs. Each command lies in the folder where they all keep their notes.
SLURM = {
    "sbatch": """
        cp "$1" submitted
        echo "JobID|State|NodeList" > states
        for task in 0 1; do ./start $task; done
        echo "Submitted batch job 7"
    """,
    "start": """
        export SLURM_JOB_ID=7$1 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$1
        bash submitted >> log 2>&1 &
    """,
    "srun": f"""
        while [ "$1" != "-u" ]; do shift; done
        echo $$ > "process-$SLURM_ARRAY_TASK_ID"
        exec '{sys.executable}' "$@"
    """,
    "scontrol": 'echo "$@" >> requests',
    "sacct": "cat states",
    "squeue": "echo 7_0 RUNNING; echo 7_1 RUNNING",
}
STALLING = """
import time
from pathlib import Path

import torch

import lap_nb
from lap_nb.core import training
from lap_nb.core.training import Schedule

HERE = Path(__file__).parent


class Stalling(lap_nb.Method):
    def fit(self, data):
        model, training.CHECKPOINT_SECONDS = torch.nn.Linear(1, 1), 0

        def loss(indices, step):
            if step in (2, 4) and not (HERE / f"at-{step}").exists():
                (HERE / f"at-{step}").touch()
                time.sleep(600)
            with (HERE / "steps").open("a") as file:
                print(step, file=file)
            return {"error": model.weight.sum()}

        training.train(model, loss, 1, Schedule(6, 1, 0.1), name="toy", folder=HERE)

    def plan(self, starts, goals):
        return torch.tensor([[0, 1, 3, 6]] * len(starts))
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    for name, script in SLURM.items():
        (tools / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{script}')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    return tools


def pre_empt(slurm, folder):
    """Do to job 0 what Slurm does: SIGTERM to all its processes, and later submitit's signal to the first."""
    wait_for((folder / "at-2").exists)
    job = psutil.Process(int((slurm / "process-0").read_text()))
    for process in [job, *job.children(recursive=True)]:
        process.terminate()
    wait_for(lambda: (folder / "at-4").exists() or not job.is_running())
    kernels = job.children(recursive=True)
    job.send_signal(signal.SIGUSR2)
    left = psutil.wait_procs([job, *kernels], timeout=120)[1]
    subprocess.run([slurm / "start", "0"], check=True)
    return left


def test_a_slurm_array_is_pre_empted_requeued_and_resumed(slurm, tiny, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(STALLING)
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
    command += ["--method", f"{tmp_path}/mine.py:Stalling", "--horizon", "4", "--out", str(tmp_path / "out")]
    with ThreadPoolExecutor() as pool:
        scheduler = pool.submit(pre_empt, slurm, tmp_path)
        assert main([*command, "--slurm", "partition=gpu", "timeout_min=90", "mem_gb=3"]) == 1
    assert scheduler.result() == [] and (slurm / "requests").read_text() == "requeue 7_0\n"
    assert (tmp_path / "steps").read_text().split() == list("012345")
    assert "1 of 2 runs failed" in capsys.readouterr().err
    rows = table(tmp_path / "out")
    assert [(Path(row["data"]).name, row["sr"]) for row in rows] == [("data", "25.0"), ("absent", "")]
    for line in ("partition=gpu", "time=90", "mem=3GB", "job-name=lap-nb", "gpus-per-node=1", "array=0-1%2"):
        assert f"#SBATCH --{line}\n" in (slurm / "submitted").read_text()
    assert "wckey" not in (slurm / "submitted").read_text()

    (slurm / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2\nexit 1\n")
    assert main([*command, "--slurm", "partition=nowhere"]) == 1
    assert "could not submit (sbatch: error: invalid partition" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answers", "accounting", "state"),
    [
        ("SUSPENDED SUSPENDED SUSPENDED STOPPED RUNNING OUT_OF_MEMORY gone", "exit 1", "OUT_OF_MEMORY"),
        ("PREEMPTED PENDING NODE_FAIL REQUEUE_HOLD RUNNING PREEMPTED PREEMPTED", "exit 1", "PREEMPTED"),
        ("RUNNING down down down RUNNING gone gone", "exit 1", "UNKNOWN"),
        ("gone gone", "echo 'JobID|State|NodeList'; echo '7|CANCELLED by 12|node'", "CANCELLED by 12"),
    ],
)
def test_a_job_is_waited_for_until_it_is_dead(answers, accounting, state, slurm, tmp_path, monkeypatch):
    scripts = {"sbatch": 'cp "$1" submitted; echo "Submitted batch job 7"', "sacct": accounting}
    scripts["squeue"] = """
        state=$(head -1 answers); tail -n +2 answers > rest; mv rest answers
        case $state in down) exit 1;; gone) echo 77 RUNNING;; *) echo 7 $state;; esac
    """
    for name, script in scripts.items():
        (slurm / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{script}')
    (slurm / "answers").write_text(answers.replace(" ", "\n") + "\nnot asked\n")
    monkeypatch.setattr(launching, "POLL_SECONDS", 0)
    monkeypatch.setattr(SlurmJob, "watcher", SlurmInfoWatcher())
    ((_, outcome),) = run_on_slurm([{"out": "x"}], tmp_path / "logs", slurm_options({"wckey": "ours"}))
    assert f"job 7 ended with no result, in the state {state}. See" in outcome
    assert (slurm / "answers").read_text() == "not asked\n"
    assert "--wckey=ours" in (slurm / "submitted").read_text()


def test_a_local_cluster_obeys_jobs_and_keeps_the_gpus(tmp_path, monkeypatch):
    code = "import os, pathlib, time\nbegan = time.time()\ntime.sleep(2)\n"
    code += "gpu = os.environ['CUDA_VISIBLE_DEVICES']\n"
    code += "pathlib.Path(out, 'seen').write_text(f'{began} {time.time()} {gpu}')"
    use_notebook(code, tmp_path, monkeypatch)
    monkeypatch.setattr(launching, "_visible_gpus", lambda: ["4", "7"])
    jobs = [{"out": str(tmp_path / name)} for name in "ab"]
    outcomes = run_on_slurm(jobs, tmp_path / "logs", slurm_options({"cluster": "local"}), at_once=1)
    assert [outcome for _, outcome in outcomes] == [None, None]
    first, second = ([*map(float, (tmp_path / name / "seen").read_text().split())] for name in "ab")
    assert first[1] < second[0] and first[2] == second[2] == 4


def test_a_job_that_submitit_gives_up_on_says_why(slurm, tmp_path):
    (slurm / "sbatch").write_text('#!/bin/sh\necho "Submitted batch job 7"')
    (tmp_path / "logs").mkdir()
    trace = "Traceback (most recent call last):\n  File 'x'\nUncompletedJobError: timed-out too many times.\n"
    (tmp_path / "logs" / "7_0_result.pkl").write_bytes(pickle.dumps(("error", trace)))
    ((_, outcome),) = run_on_slurm([{"out": "x"}], tmp_path / "logs", slurm_options({}))
    assert outcome.startswith("Slurm job 7 failed (UncompletedJobError: timed-out too many times.). See")
