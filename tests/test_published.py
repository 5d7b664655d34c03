import argparse
import os
import re

import numpy as np
import pytest
import torch
from torch import nn

from lap_nb.core.messages import LapError
from lap_nb.core.pickles import read_published

ORIGIN = "It is published at the authors' page."
both_containers = pytest.mark.parametrize("zipped", [False, True])


def save(path, content, zipped=True):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@both_containers
def test_a_training_checkpoint_gives_its_weights(tmp_path, zipped):
    trained = nn.Linear(3, 2).half()
    content = {
        "state_dict": nn.ModuleDict({"module": trained}).state_dict(),
        "optimizer": torch.optim.AdamW(trained.parameters()).state_dict(),
        "args": argparse.Namespace(output=tmp_path, device=torch.device("cpu"), tags={"a"}),
        "scores": [np.float64(0.5), np.arange(3)],
    }
    model = nn.Linear(3, 2, device="meta")
    read_published(save(tmp_path / "a.pth", content, zipped), ORIGIN).fill(model)
    assert model.weight.dtype == torch.float32
    assert torch.equal(model.weight, trained.weight.float())


@both_containers
def test_nothing_in_the_file_is_run(tmp_path, zipped):
    marker = tmp_path / "marker"
    inert = {"weight": torch.ones(1), "extra": Call(exec, f"open({str(marker)!r}, 'w')")}
    assert list(read_published(save(tmp_path / "a.pth", inert, zipped), ORIGIN).tensors) == ["weight"]
    with pytest.raises(LapError, match="holds more than data"):
        read_published(save(tmp_path / "b.pth", Call(os.mkdir, str(marker)), zipped), ORIGIN)
    assert not marker.exists()


def test_reading_leaves_torch_as_strict_as_it_was(tmp_path):
    path = save(tmp_path / "a.pth", {"weight": torch.ones(1), "args": argparse.Namespace()})
    before = set(torch.serialization.get_safe_globals())
    read_published(path, ORIGIN)
    assert set(torch.serialization.get_safe_globals()) == before


@both_containers
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    whole = save(tmp_path / "a.pth", nn.Linear(30, 20).state_dict(), zipped).read_bytes()
    for length in [*range(0, len(whole), 97), len(whole) - 1]:
        (tmp_path / "part.pth").write_bytes(whole[:length])
        with pytest.raises(LapError, match=f"part.pth: is cut off.*{ORIGIN}"):
            read_published(tmp_path / "part.pth", ORIGIN)


def test_things_that_are_not_checkpoints(tmp_path):
    (tmp_path / "page.pth").write_text("<html>404 Not Found</html>")
    np.savez(tmp_path / "arrays.npz", a=np.ones(2))
    for name in ("page.pth", "arrays.npz", "absent.pth", "."):
        with pytest.raises(LapError, match=ORIGIN):
            read_published(tmp_path / name, ORIGIN)
    with pytest.raises(LapError, match="it lacks weight"):
        read_published(save(tmp_path / "list.pth", [1, 2]), ORIGIN).shape("weight", 2)


def test_every_kind_of_misfit_is_named_and_nothing_is_loaded(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    state = {
        "0.weight": torch.ones(2, 2),
        "0.bias": torch.ones(3),
        "1.bias": torch.ones(2),
        "x": torch.ones(1),
    }
    said = "it lacks 1.weight; the shape is wrong for 0.bias; the model has no place for x"
    with pytest.raises(LapError, match=re.escape(said)):
        read_published(save(tmp_path / "a.pth", state), ORIGIN).fill(model)
    assert not (model[0].weight == 1).any()


def test_changing_loaded_weights_leaves_the_file_alone(tmp_path):
    path, model = save(tmp_path / "a.pth", nn.Linear(2, 2).state_dict()), nn.Linear(2, 2)
    before = path.read_bytes()
    read_published(path, ORIGIN).fill(model)
    model.weight.data.zero_()
    assert path.read_bytes() == before
