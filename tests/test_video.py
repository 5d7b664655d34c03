"""Decoding: the right frame at the right time, whatever wrote the file."""

from fractions import Fraction

import av
import numpy as np
import pytest

from lap_nb.core.errors import LapError
from lap_nb.video import decoding
from lap_nb.video.decoding import read_frames, video_seconds

KINDS = [
    ("mp4", "libx264"),
    ("mov", "libx264"),
    ("mkv", "libx264"),
    ("webm", "libvpx-vp9"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
]


def test_mpg_frames_are_found_as_nearly_as_its_sparse_timestamps_allow(tmp_path):
    path, wanted = write(tmp_path / "a.mpg", "mpeg2video", range(100)), list(range(95, 0, -10))
    assert numbers(read_frames(path, [n / 10 for n in wanted])) == pytest.approx(wanted, abs=2)


def numbered(number):
    """A picture of eight stripes that spell `number` in binary, which survives compression."""
    stripes = np.repeat(np.unpackbits(np.uint8(number)) * 255, 8)
    return np.ascontiguousarray(np.broadcast_to(stripes[None, :, None], (32, 64, 3)))


def numbers(frames):
    return [int(np.packbits(frame[16, 4::8, 0] > 127)[0]) for frame in frames]


def write(path, codec, ticks, *, rotation=0, sound_seconds=0, aspect=None, **muxing):
    """Frame n is shown at ticks[n] tenths of a second."""
    with av.open(str(path), "w", options=muxing) as file:
        options = {"g": "12", "bf": "2", "sc_threshold": "0", "b_strategy": "0"} if codec == "libx264" else {}
        stream = file.add_stream(codec, 10, options)
        stream.width, stream.height = 64, 32
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if rotation:
            stream.set_display_rotation(rotation)
        sound = file.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(numbered(number), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*sound.encode(silence), *sound.encode()])
    return path


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_every_frame_is_found_by_seeking_and_by_reading_on(tmp_path, suffix, codec):
    path = write(tmp_path / f"a.{suffix}", codec, range(100))
    assert video_seconds(path) == pytest.approx(10, abs=0.15)
    assert numbers(read_frames(path, [n / 10 for n in range(100)])) == list(range(100))
    backwards = list(range(99, -1, -5))
    assert numbers(read_frames(path, [n / 10 + 0.05 for n in backwards])) == backwards
    assert numbers(read_frames(path, [500])) == [99]


@pytest.mark.parametrize(("suffix", "codec"), KINDS[:4])
def test_variable_frame_rate(tmp_path, suffix, codec):
    ticks = [*range(20), 90, 91, 150, *range(200, 260, 3), 260, 261, 262, 263]
    path = write(tmp_path / f"a.{suffix}", codec, ticks)
    times = [25.05, 0.55, 5.0, 8.95, 9.05, 14.9, 19.9, 20.0, 3.0]
    expected = [max(n for n, tick in enumerate(ticks) if tick <= 10 * time) for time in times]
    assert numbers(read_frames(path, times)) == expected
    assert video_seconds(path) == pytest.approx(26.4, abs=0.3)


@pytest.mark.parametrize(("suffix", "codec"), KINDS[:4])
def test_time_counts_from_the_first_frame(tmp_path, suffix, codec):
    path = write(tmp_path / f"a.{suffix}", codec, range(300, 400))
    assert video_seconds(path) == pytest.approx(10, abs=0.15)
    assert numbers(read_frames(path, [9.05, 0, 4.55])) == [90, 0, 45]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_phone_rotation_is_undone(tmp_path, degrees):
    frame = read_frames(write(tmp_path / "a.mov", "libx264", range(5), rotation=degrees), [0.1])[0]
    bright = frame[..., 0] > 127  # Frame 1 is stored with one bright stripe, at its right edge.
    edge = {90: bright[:8], 180: bright[:, :8], -90: bright[-8:]}[degrees]  # Degrees are anticlockwise.
    assert frame.shape == ((32, 64, 3) if degrees == 180 else (64, 32, 3))
    assert edge.all() and bright.sum() == edge.size


def test_wide_pixels_are_made_square(tmp_path):
    path = write(tmp_path / "a.mp4", "libx264", range(5), aspect=Fraction(3, 2))
    assert read_frames(path, [0]).shape == (1, 32, 96, 3)


def test_a_browsers_recording_has_no_duration_or_index(tmp_path):
    path = write(tmp_path / "a.webm", "libvpx-vp9", range(100), live="1")
    assert video_seconds(path) == pytest.approx(10, abs=0.15)
    assert numbers(read_frames(path, [8.05, 1.05])) == [80, 10]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_that_outlasts_the_pictures_is_not_damage(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", "libx264", range(50), sound_seconds=15)
    assert video_seconds(path) == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(("suffix", "codec"), KINDS[:5])
def test_a_download_that_stopped_halfway_is_refused(tmp_path, suffix, codec):
    muxing = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write(tmp_path / f"a.{suffix}", codec, range(250), **muxing)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(LapError, match=r"cut off|not a readable video"):
        video_seconds(path)


@pytest.mark.parametrize(
    "content", [b"", b"<html>Not found</html>", b"ffconcat version 1.0\nfile real.mp4\n"]
)
def test_what_is_not_a_video_is_refused(tmp_path, content):
    write(tmp_path / "real.mp4", "libx264", range(5))
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(LapError, match=r"a\.mp4: is not a readable video"):
        video_seconds(tmp_path / "a.mp4")


def test_a_colon_in_a_name_is_not_a_protocol(tmp_path, monkeypatch):
    path = write(tmp_path / "take: 1.mp4", "libx264", range(5))
    monkeypatch.chdir(tmp_path)
    assert numbers(read_frames(path.relative_to(tmp_path), [0.3])) == [3]


def test_only_frames_near_the_times_are_decoded(tmp_path, monkeypatch):
    path, decoded, original = write(tmp_path / "a.mp4", "libx264", range(250)), [], decoding._timed_frames
    monkeypatch.setattr(decoding, "_timed_frames", lambda s: (decoded.append(1) or f for f in original(s)))
    assert numbers(read_frames(path, [10.0, 23.0])) == [100, 230]
    assert len(decoded) < 30
