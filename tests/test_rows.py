"""Every method uses the order of an observation's three seconds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lap_nb
from lap_nb.answering.loading import load_method
from lap_nb.video.clips import Clips

ORDERS = ("ACB", "BDA")


@pytest.fixture(scope="module")
def turning(tmp_path_factory):
    """Two routes whose steps differ only in the order of the three seconds at each of their ends."""
    random, steps, features = np.random.default_rng(0), [], {}
    for number in range(24):
        video, rows = f"v{number}", np.zeros((36, 8))
        for place, action in enumerate(ORDERS[number % 2]):
            scene, sign = "ABCD".index(action) // 2, 1 if action in "AC" else -1
            start, end = 12 * place + 2, 12 * place + 9
            rows[start - 1 : end + 2, scene] = 1
            for first in (start - 1, end - 1):
                rows[first : first + 3, 2 + scene] = sign, 0, -sign
            steps.append((video, f"step {action}", start, end, "test" if number >= 20 else "train"))
        features[video] = rows + random.normal(0, 0.1, rows.shape)
    table = pd.DataFrame(steps, columns=["video", "action", "start", "end", "split"])
    return lap_nb.write_dataset(tmp_path_factory.mktemp("turning") / "data", table, features=features)


@pytest.mark.parametrize(
    "given",
    [
        {"method": "procedure"},
        {"method": "counts"},
        {"method": "probe", "recogniser": "prototypes"},
        {"method": "lap", "planner": "lookup", "captioner_steps": 150},
    ],
    ids=lambda given: given["method"],
)
def test_the_change_within_an_observation_is_used(given, turning, tiny, tmp_path):
    assert lap_nb.run(out=tmp_path, **tiny | {"data": turning} | given).metrics["sr"] == 100


def test_a_still_picture_is_not_taken_for_a_boundary(turning, tmp_path):
    run = lap_nb.run(out=tmp_path, dataset="custom", data=turning, method="counts")
    recogniser = load_method(run, "cpu", 1).recogniser
    assert recogniser.tensors["shares"][1] > 0.5
    rows = torch.from_numpy(np.load(turning / "features/v20.npy")[None, 1:4]).float()
    start = Clips(rows, torch.tensor([False]))
    assert not torch.equal(recogniser.scores(start), recogniser.scorer.by_prototypes(start))
    still = replace(start, features=rows[:, [1, 1, 1]])
    assert torch.equal(recogniser.scores(still), recogniser.scorer.by_prototypes(still))
