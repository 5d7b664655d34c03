"""Decoding: the right frame at the right time, whatever wrote the file."""

import itertools
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lap_nb.core.messages import LapError
from lap_nb.video import decoding, feeding
from lap_nb.video.decoding import check_video, read_frames, video_seconds
from lap_nb.video.feeding import stream_frames
from lap_nb.video.inputs import is_picture, read_image

CASES = Path(__file__).parents[2] / "shared/cases/media"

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


def write(path, codec, ticks, *, rotation=0, sound_seconds=0, aspect=None, matrix=None, lost=0, **muxing):
    """Frame n is shown at ticks[n] tenths of a second."""
    with av.open(str(path), "w", options=muxing) as file:
        options = {"g": "12", "bf": "2", "sc_threshold": "0", "b_strategy": "0"} if codec == "libx264" else {}
        stream = file.add_stream(codec, 10, options)
        stream.width, stream.height = 64, 32
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if rotation:
            stream.set_display_rotation(rotation)
        if matrix:
            stream.set_display_matrix(matrix)
        packets = []
        sound = file.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(numbered(number), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            packets += stream.encode(frame)
        file.mux([*packets, *stream.encode()][lost:])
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


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="needs a newer PyAV to write")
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


@pytest.fixture
def decoded(monkeypatch):
    """The time of every frame that leaves the decoder."""
    times, original = [], decoding._timed_frames
    monkeypatch.setattr(decoding, "_timed_frames", lambda *a: (times.append(f[0]) or f for f in original(*a)))
    return times


def test_only_frames_near_the_times_are_decoded(tmp_path, decoded):
    assert numbers(read_frames(write(tmp_path / "a.mp4", "libx264", range(250)), [10.0, 23.0])) == [100, 230]
    assert len(decoded) < 30


def film(path, **options):
    """Ten seconds of drifting noise in one group of pictures, and each frame as plain decoding gives it."""
    scene = np.random.default_rng(0).integers(0, 256, (48, 400, 3), np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            "libx264", 25, {"g": "999", "sc_threshold": "0", "b_strategy": "0", **options}
        )
        stream.width, stream.height = 64, 48
        for left in range(250):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 64].copy(), "rgb24")))
        file.mux(stream.encode())
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def test_a_group_of_pictures_is_entered_once_and_unneeded_frames_are_dropped(tmp_path, decoded):
    every = film(tmp_path / "a.mp4")
    assert np.array_equal(read_frames(tmp_path / "a.mp4", [0.2, 4.6, 9.0]), every[[5, 115, 225]])
    assert decoded == sorted(set(decoded)) and len(decoded) < 0.6 * 225


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
@pytest.mark.parametrize("options", [{}, {"x264-params": "open-gop=1"}, {"x264-params": "interlaced=1"}])
def test_frames_are_those_of_decoding_everything(tmp_path, monkeypatch, suffix, options):
    every = film(path := tmp_path / f"a.{suffix}", g="40", **options)
    monkeypatch.setattr(feeding, "_HELD_FRAMES", 4)
    wanted = [*sorted(np.random.default_rng(1).choice(250, 30).tolist()), 249, 39, 79, 80]
    times = [(number + 0.5) / 25 for number in wanted]
    frames = list(stream_frames([(path, times), (path, []), (path, times[:2])], np.copy))
    assert np.array_equal(frames, every[wanted + wanted[:2]])


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_matrix"), reason="needs a newer PyAV to write")
def test_each_way_of_turning_and_mirroring_is_undone(tmp_path):
    for turned, (p, q) in itertools.product((False, True), itertools.product((1, -1), repeat=2)):
        a, b, c, d = (0, p, q, 0) if turned else (p, 0, 0, q)
        matrix = [65536 * entry for entry in (a, b, 0, c, d, 0, 0, 0, 16384)]
        with av.open(str(path := tmp_path / f"{a}{b}{c}{d}.mp4"), "w") as file:
            stream = file.add_stream("libx264", 10, width=64, height=32)
            stream.set_display_matrix(matrix)
            stored = np.zeros((32, 64, 3), np.uint8)
            stored[:16, :16] = 255  # Its middle is at (-24, -8) from the picture's.
            file.mux([*stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")), *stream.encode()])
        shown = read_frames(path, [0])[0, ..., 0]
        y, x = np.argwhere(shown > 127).mean(0) + 0.5 - np.divide(shown.shape, 2)
        assert (x, y) == (-24 * a - 8 * c, -24 * b - 8 * d)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_times_before_the_first_key_frame_show_the_first_picture(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", "libx264", range(60), lost=1)
    assert numbers(read_frames(path, [0, 0.5])) == [12, 12]
    assert "has no picture until" in check_video(path, around=[0.3])


def test_damage_near_a_step_is_found_by_the_check_and_gives_a_run_one_error(tmp_path):
    whole, path = (write(tmp_path / name, "libx264", range(250)) for name in ("whole.mp4", "a.mp4"))
    with av.open(str(path)) as file:
        key = next(packet for packet in file.demux() if packet.pts * packet.time_base == 12)
    with path.open("r+b") as file:
        file.seek(key.pos)
        file.write(b"\xff" * key.size)
    assert check_video(path, around=[2]) == ""
    with pytest.raises(LapError, match=r"a\.mp4: is not a readable video"):
        check_video(path, around=[2, 13])
    frames = stream_frames([(whole, [1.0]), (path, [12.5]), (whole, [2.0])], np.copy)
    assert numbers([next(frames)]) == [10]
    with pytest.raises(LapError, match=r"a\.mp4: is not a readable video"):
        next(frames)


def test_a_long_subtitle_is_not_damage_and_hides_none(tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:01:00,000\nStir.\n")
    with (
        av.open(str(write(tmp_path / "a.mp4", "libx264", range(250)))) as pictures,
        av.open(str(tmp_path / "a.srt")) as words,
        av.open(str(path := tmp_path / "a.mkv"), "w") as file,
    ):
        streams = {source: file.add_stream_from_template(source.streams[0]) for source in (words, pictures)}
        for source, stream in streams.items():
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                file.mux(packet)
    assert video_seconds(path) == pytest.approx(25, abs=0.3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(LapError, match="cut off"):
        video_seconds(path)


def test_sound_with_a_cover_is_not_a_video(tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as file:
        sound = file.add_stream("aac", 8000, layout="mono")
        cover = file.add_stream("png", width=64, height=32, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic.value
        file.mux([*cover.encode(av.VideoFrame.from_ndarray(numbered(1), "rgb24")), *cover.encode()])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux([*sound.encode(silence), *sound.encode()])
    with pytest.raises(LapError, match="holds sound and a cover picture, but no video"):
        video_seconds(path)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_picture_is_known_by_its_content(tmp_path, kind):
    assert not is_picture(write(tmp_path / "video.mp4", "libx264", range(3)).rename(tmp_path / "video.jpg"))
    Image.fromarray(numbered(77)).save(path := tmp_path / "picture.mp4", kind)
    assert is_picture(path) and numbers([read_image(path)]) == [77]
    with pytest.raises(LapError, match="not a readable video|picture, not a video"):
        video_seconds(path)


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "f4"), (255, "i4"), (65535, "u2")])
def test_deep_greys_keep_their_picture(tmp_path, white, dtype):
    Image.fromarray(np.array([[0, white / 5, white]], dtype)).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("levels", [[0, 1.7], [-3, 0.5], [0, 4000], [0, np.nan]])
def test_greys_with_no_agreed_white_are_refused(tmp_path, levels):
    Image.fromarray(np.float32([levels])).save(tmp_path / "a.tif")
    with pytest.raises(LapError, match="no agreed white"):
        read_image(tmp_path / "a.tif")


@pytest.mark.skipif(not CASES.is_dir(), reason="needs the sample of a tiled photograph")
def test_a_tiled_photograph_is_read_whole():
    tiled, plain = (read_image(CASES / name).astype(int) for name in ("photo.heic", "photo.png"))
    assert np.abs(tiled - plain).mean() < 1


@pytest.mark.parametrize(
    ("transfer", "stored"), [(18, (148, 54, 30)), (16, (125, 78, 55)), (1, (220, 40, 30))]
)
def test_hdr_video_has_the_colours_of_ordinary_video(tmp_path, transfer, stored):
    with av.open(str(tmp_path / "red.mp4"), "w") as file:
        stream = file.add_stream("libx264", 5, width=32, height=32, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = (
            transfer,
            1 if transfer == 1 else 9,
        )
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), stored, np.uint8), "rgb24")
        file.mux([*stream.encode(frame), *stream.encode()])
    assert read_frames(tmp_path / "red.mp4", [0])[0, 9, 9] == pytest.approx((220, 40, 30), abs=14)
