"""Each method still predicts what release 0.1.0 predicted, on a small fixed dataset."""

import json
from pathlib import Path

import pytest

import lap_nb

PINNED = json.loads(Path(__file__).with_name("pinned_predictions.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", PINNED, ids=lambda case: " ".join(map(str, case["settings"].values())))
def test_predictions_are_those_of_the_first_release(case, tiny, tmp_path):
    run = lap_nb.run(out=tmp_path, **tiny | case["settings"], device="cpu", precision="fp32")
    assert [record["plan"] for record in run.predictions] == case["plans"]
    assert [record.get("recognised") for record in run.predictions] == case["recognised"]
    # Processors round differently, and training magnifies that a little.
    probabilities = [record["probability"] for record in run.predictions]
    assert probabilities == pytest.approx(case["probabilities"], abs=2e-3)
