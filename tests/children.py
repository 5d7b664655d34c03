"""Run `lap-nb` in forked children, which can be killed and need not import torch again."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile

import pytest
import torch
from tiny import as_arguments

from lap_nb.cli.main import main
from lap_nb.core.cache import cached_records
from lap_nb.lap.captioner import trained

needs_fork = [
    pytest.mark.forks,
    pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch"),
]
BRIEF = {"captioner_steps": 8, "planner_steps": 12, "hsr_steps": 6, "captions": 3}


class Child:
    """`lap-nb run` with `options`, started after calling `prepare()` in the child."""

    def __init__(self, out, options, prepare=lambda: None):
        # What children import late is imported once here instead.
        import accelerate  # noqa: F401
        import joblib  # noqa: F401
        import torch._dynamo  # noqa: F401
        from tensorboard.summary.writer import record_writer  # noqa: F401
        from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer  # noqa: F401

        import lap_nb.runs.runner  # noqa: F401

        self.log = tempfile.TemporaryFile("w+", buffering=1)  # noqa: SIM115
        arguments = ["run", "--out", str(out), *as_arguments(options)]
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(arguments, prepare)
        )
        self.process.start()

    def _run(self, arguments, prepare):
        gc.freeze()  # Or each collection would walk, and so copy, all that the parent has imported.
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = self.log
        prepare()
        sys.exit(main(arguments))

    def wait(self):
        """The exit status and everything that was printed."""
        self.process.join(180)
        if self.process.is_alive():
            self.process.kill()
            pytest.fail("The run hangs")
        with self.log:
            self.log.seek(0)
            return self.process.exitcode, self.log.read()


def finish(out, options, prepare=lambda: None):
    """What a run prints, after checking that it succeeds."""
    status, said = Child(out, options, prepare).wait()
    assert status == 0, said
    return said


def before_call(owner, name, action, *, count=1, when=lambda *arguments: True):
    """Do `action(*arguments)` before the `count`-th call of `owner.name` for which `when(*arguments)`."""
    original, calls = getattr(owner, name), []

    def patched(*arguments, **options):
        if when(*arguments):
            calls.append(None)
            if len(calls) == count:
                action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, patched)


def caption_in_fours():
    """Store captions four clips at a time, so that the tiny dataset has several blocks."""

    def in_fours(*arguments, **options):
        return cached_records(*arguments, **options | {"block_size": 4})

    trained.cached_records = in_fours


def send(number):
    """An action that sends this process the signal `number`."""
    return lambda *arguments: os.kill(os.getpid(), number)


def results(folder):
    """The bytes of a run's predictions, captions and weights, by file name."""
    files = [folder / "predictions.jsonl", *folder.glob("captions.json"), *folder.rglob("*.safetensors")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
