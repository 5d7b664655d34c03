"""Pickles and feature files, as their many writers leave them and as bad downloads do."""

import datetime
import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

from lap_nb.core.messages import LapError
from lap_nb.core.pickles import load_pickle
from lap_nb.video.features import feature_shape, per_second, read_features

ROWS = np.random.default_rng(0).normal(size=(70, 512)).astype(np.float32)
S3D = {"name": "x", "steps_features": -ROWS[:5], "frames_features": ROWS, "steps_ids": np.arange(5)}


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def torch_saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


TENSOR = torch.from_numpy(ROWS)
FILES = {
    "pt": torch_saved(TENSOR.clone().requires_grad_()),
    "old pt": torch_saved({"feats": TENSOR, "fps": 1}, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save({"clip": TENSOR[None], "timestamps_ms": torch.arange(70)}),
    "spare axes": saved(np.save, ROWS[:, None, :, None]),
    **{f"protocol {protocol}": pickle.dumps(S3D, protocol) for protocol in (2, 3, 4, 5)},
    "numpy 1": pickle.dumps(S3D, 3).replace(b"numpy._core", b"numpy.core"),
    "bare pickle": pickle.dumps(ROWS),
    "object npy": saved(np.save, S3D),
    "npy": saved(np.save, ROWS),
    "fortran, big-endian npy": saved(np.save, np.asfortranarray(ROWS.astype(">f8"))),
    "npz": saved(np.savez, ROWS),
    "compressed npz with labels": saved(np.savez_compressed, labels=np.arange(3), features=ROWS),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "video.npy"


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_frames_and_notices_any_cut(kind, path):
    content = FILES[kind]
    path.write_bytes(content)
    features = read_features(path)
    assert np.array_equal(features, ROWS) and features.dtype == np.float32 and features.flags.writeable
    assert feature_shape(path) == (70, 512)
    for length in (0, 1, 7, 60, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        for read in (feature_shape, read_features):
            with pytest.raises(LapError, match="video.npy: is (empty|cut off)"):
                read(path)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_survives(protocol, path):
    arrays = [
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.asfortranarray(ROWS[:2, :3]),
        ROWS[::9, ::99],
        np.zeros((0, 3), np.float16),
        np.array([True, False]),
        np.array(["é", "ab"]),
        np.array([[1, "a"], [None, 2.5]], dtype=object),
        np.array(3.5),
    ]
    plain = [None, True, 2**70, "é", b"\xff", b"", (1, [2]), {3}, frozenset({4}), OrderedDict(a=1)]
    plain += [np.float32(1.5), np.int64(-2), np.bool_(True), np.str_("ab"), np.str_("")]
    path.write_bytes(pickle.dumps({"arrays": arrays, "plain": plain}, protocol))
    loaded = load_pickle(path)
    assert loaded["plain"] == plain
    for found, array in zip(loaded["arrays"], arrays, strict=True):
        assert (found.shape, found.tolist()) == (array.shape, array.tolist())


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_no_format_runs_code(path):
    marker = path.with_name("ran")
    content = {"frames_features": ROWS, "extra": Calls(open, (str(marker), "w"))}
    files = [pickle.dumps(content), saved(np.save, content), saved(np.savez, features=content)]
    hidden = {"features": TENSOR, "extra": content["extra"]}
    for file in (*files, torch_saved(hidden), torch_saved(hidden, _use_new_zipfile_serialization=False)):
        path.write_bytes(file)
        for read in [feature_shape, read_features] + [load_pickle] * (file in files):
            with pytest.raises(LapError):
                read(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    "value",
    [
        datetime.date(2020, 1, 1),
        np.zeros(2, dtype=[("a", "f4")]),
        np.ndarray,
        Calls(np.ndarray, ((1,), np.dtype("O"), b"\0" * 8)),
        Calls(np.load, ("other.npy",)),
    ],
    ids=["object", "record", "class", "objects from bytes", "numpy function"],
)
def test_anything_but_plain_data_is_refused(value, path):
    path.write_bytes(pickle.dumps(value))
    with pytest.raises(LapError, match="not plain data"):
        load_pickle(path)


def test_shared_lists_are_built_once_and_loops_are_refused(path):
    nested = [0]
    for _ in range(60):
        nested = [nested, nested]
    path.write_bytes(pickle.dumps(nested))
    loaded = load_pickle(path)
    assert loaded[0] is loaded[1]
    nested.append(nested)
    path.write_bytes(pickle.dumps(nested))
    with pytest.raises(LapError):
        load_pickle(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.save, np.zeros((0, 8))), "is empty"),
        (pickle.dumps({"frames_features": np.zeros((0, 512))}), "is empty"),
        (saved(np.save, np.zeros(8)), r"shape \(8,\)"),
        (saved(np.save, np.zeros((4, 10, 8))), r"shape \(4, 10, 8\).*averaged"),
        (torch_saved([TENSOR[0]]), "list where an array"),
        (saved(np.save, np.array([["a"]])), "not real numbers"),
        (saved(np.save, np.array([[0.0], [1e300]])), "infinite values in 1 rows, first at second 1"),
        (saved(np.savez, a=ROWS[:1], b=ROWS[:1]), "it holds a, b"),
        (saved(np.savez, steps_features=ROWS[:1]), "no array named"),
        (pickle.dumps({"frames_features": None}), "NoneType where an array"),
        (b"<html>Not found</html>", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_feature_file_is_named_with_its_cause(content, message, path):
    path.write_bytes(content)
    with pytest.raises(LapError, match=f"video.npy: .*{message}"):
        read_features(path)


def test_bfloat16_is_widened(path):
    for content in (torch_saved(TENSOR.bfloat16()), safetensors.torch.save({"x": TENSOR.bfloat16()})):
        path.write_bytes(content)
        assert np.allclose(read_features(path), ROWS, rtol=1e-2)


@pytest.mark.parametrize("rate", [0.25, 25 / 64, 1, 25 / 16, 2, 15, 29.97])
def test_each_second_shows_that_second_at_any_rate(rate):
    clock = (np.arange(round(3000 * rate)) + 0.5) / rate
    seconds = per_second(clock[None], "clock", rate, "width-first")[:, 0]
    assert abs(len(seconds) - 3000) <= 1 / rate + 1
    assert np.abs(seconds - (np.arange(len(seconds)) + 0.5)).max() <= 1.01 / rate
