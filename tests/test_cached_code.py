"""An edit rebuilds the stage that it touches and no other, and release 0.1.0's stages are still found."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tiny import as_arguments

import lap_nb
from lap_nb.core.cache import Cache
from lap_nb.core.code import code_digest, source_digest
from lap_nb.pretrained.s3d import S3dEncoding
from lap_nb.video.encoding import Encoding

PACKAGE = Path(lap_nb.__file__).parent
RESULT_HAS_CHANGED: set[str] = set()  # Stages for which 0.1.0's results must no longer be used.
BRIEF = {
    "captioner_steps": 2,
    "planner_steps": 2,
    "hsr_steps": 2,
    "captions": 2,
    "precision": "fp32",
    "device": "cpu",
}


def stages(cache):
    return {path.relative_to(cache) for path in cache.glob("*/*") if path.is_dir()}


def test_an_edit_to_one_of_our_modules_rebuilds_that_stage_alone(tiny, tmp_path):
    package, cache = shutil.copytree(PACKAGE, tmp_path / "code/lap_nb"), tmp_path / "cache"
    options = tiny | BRIEF | {"method": "lap-fused", "cache": cache}
    lap_nb.run(out=tmp_path / "run", **options)
    before = stages(cache)
    for module, old, new in [
        ("lap/pair_prior.py", "range(100)", "range(3)"),
        ("lap/gated.py", "import torch\n", "import torch  # A remark changes nothing.\n\n\n"),
        ("lap/decoding.py", "13.8", "13.9"),  # It is used in planning, and not in training.
    ]:
        source = (package / module).read_text(encoding="utf-8")
        assert old in source
        (package / module).write_text(source.replace(old, new), encoding="utf-8")
    command = [sys.executable, "-m", "lap_nb", "run", "--out", tmp_path / "run", *as_arguments(options)]
    ended = subprocess.run(command, cwd=package.parent, capture_output=True, text=True, check=True)
    assert "as its code has changed" in ended.stderr and "Training" not in ended.stderr
    # The calibration is fitted with the prior, so it follows.
    assert sorted(path.parts[0] for path in stages(cache) - before) == ["calibration", "prior"]


def test_a_users_digest_follows_helpers_closures_and_constants():
    def make(shift, table):
        def helper(x):
            return x + shift

        class Mine(lap_nb.Method):
            def never_named_by_us(self):
                return helper(table["k"])

        return code_digest([Mine])

    assert make(1, {"k": 1}) == make(1, {"k": 1})
    assert len({make(1, {"k": 1}), make(2, {"k": 1}), make(1, {"k": 2})}) == 3


def test_the_first_releases_stage_is_found_until_its_code_is_edited(tiny, tmp_path, monkeypatch):
    from lap_nb.baselines import probe

    options = tiny | BRIEF | {"method": "probe", "cache": tmp_path / "cache"}
    lap_nb.run(out=tmp_path / "first", **options)
    (stage,) = tmp_path.glob("cache/probe/*/")
    stage.rename(stage.with_name("93a507dd53bd160fabaf5ddc"))  # The name that 0.1.0 gave it.
    lap_nb.run(out=tmp_path / "found", **options)
    assert len(stages(tmp_path / "cache") - {Path("digests")}) == 1
    monkeypatch.setattr(probe, "count_plans", lambda plans, own=probe.count_plans: own(plans.flip(0)))
    lap_nb.run(out=tmp_path / "edited", **options)
    assert len(stages(tmp_path / "cache") - {Path("digests")}) == 2


def test_the_code_of_every_released_stage_is_listed(tiny, tmp_path, monkeypatch):
    used, folder = {}, Cache.folder

    def spy(cache, name, inputs, code):
        used.setdefault(name, {})[code_digest(code)] = code
        return folder(cache, name, inputs, code)

    monkeypatch.setattr(Cache, "folder", spy)
    for method in ("lap", "lap-fused", "hsr", "pdpp", "probe", "lookup"):
        lap_nb.run(out=tmp_path / method, method=method, **tiny | BRIEF)
    lap_nb.load_dataset("demo", demo_videos=3)
    used["frames"] = dict(enumerate([[Encoding.vectors], [S3dEncoding.vectors]]))
    assert len(used) == 15
    digests = {
        source_digest(code): name
        for name, found in sorted(used.items())
        for code in found.values()
        if name not in RESULT_HAS_CHANGED
    }
    listed = PACKAGE / "assets/released_code.json"
    if os.environ.get("LAP_NB_RELIST"):
        listed.write_text(json.dumps(digests, indent=1) + "\n", encoding="utf-8")
    known = json.loads(listed.read_text(encoding="utf-8"))
    edited = {name for digest, name in digests.items() if digest not in known}
    assert not edited, (
        "If these stages still give what tests/test_pinned.py expects, run this test with LAP_NB_RELIST=1. "
        "If their results were meant to change, add them to RESULT_HAS_CHANGED."
    )
