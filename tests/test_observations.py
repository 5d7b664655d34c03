"""From video files to features: what is encoded, what is cached, and what survives."""

import os
import signal
import threading
from dataclasses import replace
from functools import wraps
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lap_nb.core.cache import Cache
from lap_nb.core.device import CPU, Hardware, seeded
from lap_nb.core.messages import LapError
from lap_nb.core.training import Schedule
from lap_nb.datasets.readers import read_benchmark
from lap_nb.demo.videos import demo_dataset
from lap_nb.problem.dataset import Step, Video
from lap_nb.problem.observations import Observation, Observer
from lap_nb.video import decoding, encoding, frame_cache
from lap_nb.video.decoding import read_frames, write_video
from lap_nb.video.encoding import load_frame_encoder
from lap_nb.video.feeding import clip_frames, feeding

REAL = Path(__file__).parents[2] / "shared/data"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**TINY, "image_size": 32, "patch_size": 8}
TEXT = {**TINY, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
MODELS = {
    "Siglip": ({"vision_config": VISION, "text_config": TEXT}, "Siglip", SQUARE),
    "CLIP": ({"vision_config": VISION, "text_config": TEXT}, "CLIP", CROPPED),
    "Dinov2": (VISION, "Bit", CROPPED),
    "ViT": (VISION, "ViT", SQUARE),
    "ResNet": (
        {"embedding_size": 4, "hidden_sizes": [16], "depths": [1]},
        "ConvNext",
        {"size": CROPPED["size"]},
    ),
}


def save_model(kind, folder, seed=0):
    config, processor, sizes = MODELS[kind]
    with seeded(seed):
        model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**config))
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**sizes).save_pretrained(folder)
    return model.eval()


def clock(path, offset=0):
    """Twenty seconds in which the brightness is ten times the second, plus `offset`."""
    write_video(path, (np.full((32, 48, 3), 10 * (n // 2) + offset, np.uint8) for n in range(40)), rate=2)
    return Video(path.stem, "", "train", (Step(0, 2, 5), Step(1, 6, 15)), video_file=path)


@pytest.fixture
def observer(tmp_path):
    save_model("Dinov2", tmp_path / "model")
    return Observer(Cache(tmp_path / "cache"), CPU, frame_encoder=str(tmp_path / "model"))


@pytest.fixture
def observations(tmp_path):
    videos = [clock(tmp_path / "a.mp4"), clock(tmp_path / "b.mp4", 4)]
    return [Observation(video, step, goal) for video in videos for step in (0, 1) for goal in (False, True)]


@pytest.fixture
def encoded(observer):
    """Grows by one for each frame that is encoded."""
    calls = []
    with load_frame_encoder(observer.frame_encoder, CPU).model.register_forward_hook(
        lambda *_: calls.append(1)
    ):
        yield calls


@pytest.mark.parametrize("kind", MODELS)
def test_each_family_gives_its_own_pooled_vector(tmp_path, kind):
    model = save_model(kind, tmp_path)
    frame = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    encoder = load_frame_encoder(str(tmp_path), CPU)
    pixels = encoder.processor(images=Image.fromarray(frame), return_tensors="pt")
    expected = getattr(model, "vision_model", model)(**pixels).pooler_output.flatten().detach()
    np.testing.assert_allclose(next(encoder.encode([frame])), expected, atol=1e-5)

    small = load_frame_encoder(str(tmp_path), Hardware(dtype=torch.bfloat16), 16)
    assert small.processor(images=Image.fromarray(frame), **small.resizing).pixel_values[0].shape == (
        3,
        16,
        16,
    )
    vector = next(small.encode([frame]))
    assert vector.shape == (16,) and vector.dtype == np.float32


def test_a_text_model_is_refused(tmp_path):
    transformers.BertConfig(**TINY).save_pretrained(tmp_path)
    with pytest.raises(LapError, match="is not an image model"):
        load_frame_encoder(str(tmp_path), CPU)


def test_each_needed_second_is_encoded_once(observer, observations, encoded):
    clips = observer.observe(observations)
    assert len(encoded) == 2 * len({1, 2, 3, 4, 5, 6, 7, 14, 15, 16})
    frames = read_frames(observations[0].video.video_file, [14.5, 15.5, 16.5])
    assert np.array_equal(
        clips.features[3], list(load_frame_encoder(observer.frame_encoder, CPU).encode(frames))
    )
    encoding._load.cache_clear()
    single = replace(observer, frames_per_glimpse=1).observe(observations)
    within_the_step = torch.where(clips.is_goal[:, None], clips.features[:, 0], clips.features[:, 1])
    assert clips.is_goal.any() and torch.equal(single.features[:, 0], within_the_step)
    assert encoding._load.cache_info().currsize == 0  # A warm cache loads no model.


def test_frames_stay_inside_their_observation(observer, observations, encoded):
    clips = replace(observer, encode=False).observe(observations)
    assert clips.features.shape == (8, 3, 0) and not encoded
    assert set(np.round(clips.frames[3](50).mean(axis=(1, 2, 3)) / 10)) == {14, 15, 16}
    assert len({reader.key for reader in clips.frames}) == 8


def test_no_change_gets_stale_features(observer, observations, tmp_path):
    seen = [observer.observe(observations[:1]).features]
    seen.append(replace(observer, frame_size=16).observe(observations[:1]).features)
    seen.append(replace(observer, hardware=Hardware(dtype=torch.bfloat16)).observe(observations[:1]).features)
    save_model("Dinov2", tmp_path / "model", seed=1)
    seen.append(observer.observe(observations[:1]).features)
    clock(tmp_path / "a.mp4", 40)
    seen.append(observer.observe(observations[:1]).features)
    assert len({features.numpy().tobytes() for features in seen}) == 5


def test_a_new_format_version_gets_no_stale_features(observer, observations, monkeypatch):
    before = observer.observe(observations[:1]).features
    monkeypatch.setattr(decoding, "_upright", lambda pixels, *_: 255 - pixels)
    monkeypatch.setattr(frame_cache, "_VERSION", frame_cache._VERSION + 1)
    assert not torch.equal(observer.observe(observations[:1]).features, before)


def cached_features(wanted, encode, cache):
    keys = {video: frame_cache.content_key(video, cache) for video in wanted}

    def encode_all(requests):
        return (vector for video, moments in requests for vector in encode(video, moments))

    return frame_cache.cached_moments(wanted, keys, encode_all, cache.root / "frames")


def test_an_accelerator_gets_whole_batches_and_the_same_vectors(observer, observations, encoded, monkeypatch):
    expected, encoder = (
        observer.observe(observations).features,
        load_frame_encoder(observer.frame_encoder, CPU),
    )
    elsewhere = Hardware(torch.device("cuda"))
    pretend = replace(encoder, hardware=elsewhere)
    object.__setattr__(pretend, "_forward", encoder._forward)
    monkeypatch.setattr(encoding, "load_frame_encoder", wraps(load_frame_encoder)(lambda *_: pretend))
    encoded.clear()
    torch.testing.assert_close(replace(observer, hardware=elsewhere).observe(observations).features, expected)
    assert len(encoded) == 1  # Ten frames of each of two videos.


def test_a_batch_runs_on_from_one_video_into_the_next(tmp_path):
    videos, batches = [tmp_path / name for name in "abc"], []

    def encode(requests):
        moments = ((path.name, moment) for path, some in requests for moment in some)
        while batch := list(islice(moments, 4)):
            batches.append("".join(name for name, _ in batch))
            yield from (np.float32([ord(name), moment]) for name, moment in batch)

    keys = {video: video.name for video in videos}
    found = frame_cache.cached_moments(dict.fromkeys(videos, [1, 2, 3]), keys, encode, tmp_path / "frames")
    assert batches == ["aaab", "bbcc", "c"]
    assert all(found[video][n].tolist() == [ord(video.name), n] for video in videos for n in (1, 2, 3))


@pytest.mark.parametrize(("gigabytes", "kept"), [("1", 8), ("0.00003", 3), ("0", 0)])
def test_clips_are_decoded_once_for_all_epochs_within_the_bound(
    observer, observations, tmp_path, monkeypatch, gigabytes, kept
):
    monkeypatch.setenv("LAP_NB_FRAME_GB", gigabytes)  # A clip of two frames takes 9,216 bytes.
    clips, schedule = replace(observer, encode=False).observe(observations), Schedule(12, 2, 1.0)
    expected = np.stack(clip_frames(clips, 2))
    with feeding(clips, schedule, tmp_path / "stage") as batch:
        for step in range(schedule.steps):
            indices = schedule.batch(step, len(clips))
            assert np.array_equal(clip_frames(batch(indices, step), 2), expected[indices.numpy()])
            if step == 4 and kept == len(clips):
                for path in tmp_path.glob("*.mp4"):
                    path.unlink()
        assert len(list((tmp_path / "stage").iterdir())) == kept
    assert not list((tmp_path / "stage").iterdir())


def test_a_large_files_digest_is_remembered_until_it_changes(tmp_path, monkeypatch):
    path, cache = tmp_path / "large.mp4", Cache(tmp_path / "cache")
    path.write_bytes(bytes(2**22))
    first = frame_cache.content_key(path, cache)
    with monkeypatch.context() as patch:
        patch.setattr(frame_cache, "file_digest", None)
        assert frame_cache.content_key(path, cache) == first
    path.write_bytes(bytes(2**22) + b"more")
    assert frame_cache.content_key(path, cache) != first


@pytest.mark.forks
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_process_is_resumed(tmp_path, monkeypatch, capsys):
    (video := tmp_path / "a.mp4").write_bytes(b"pictures")
    wanted, cache, asked = {video: range(10)}, Cache(tmp_path / "cache"), []
    monkeypatch.setattr(frame_cache, "SAVE_SECONDS", 0)

    def encode(path, moments):
        for moment in moments:
            if moment == 6 and child == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            asked.append(moment)
            yield np.float32([moment])

    if (child := os.fork()) == 0:
        try:
            cached_features(wanted, encode, cache)
        finally:
            os._exit(1)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGKILL
    assert cached_features(wanted, encode, cache)[video] == {n: [n] for n in range(10)}
    assert asked == [6, 7, 8, 9]
    assert "Resuming the frame encoding at frame 6 of 10" in capsys.readouterr().err


def test_an_interrupted_or_cut_off_cache_ends_with_the_same_bits(
    observer, observations, tmp_path, monkeypatch, capsys
):
    unbroken = replace(observer, cache=Cache(tmp_path / "other")).observe(observations).features
    assert "Resuming" not in capsys.readouterr().err
    calls, save, threads = [], frame_cache._save, torch.get_num_threads()

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 14:
            raise KeyboardInterrupt
        save(*arguments)

    monkeypatch.setattr(frame_cache, "SAVE_SECONDS", 0)
    monkeypatch.setattr(frame_cache, "_save", interrupted)
    with pytest.raises(KeyboardInterrupt) as held:
        observer.observe(observations)
    assert held.traceback and torch.get_num_threads() == threads
    assert torch.equal(observer.observe(observations).features, unbroken)
    assert "Resuming the frame encoding at frame 13 of 20" in capsys.readouterr().err
    for store in observer.cache.root.rglob("*.safetensors"):
        store.write_bytes(store.read_bytes()[:-20])
    assert torch.equal(observer.observe(observations).features, unbroken)


def test_two_runs_divide_the_videos_between_them(tmp_path):
    wanted, asked, results, both_busy = {}, [], [], threading.Barrier(2, timeout=20)
    for name in "ab":
        (tmp_path / name).write_text(name)
        wanted[tmp_path / name] = [1, 2]
    first_is_busy = threading.Event()

    def encode(path, moments):
        first_is_busy.set()
        both_busy.wait()
        asked.append(path.name)
        return [np.float32([ord(path.name) + moment]) for moment in moments]

    def run():
        results.append(cached_features(wanted, encode, Cache(tmp_path / "cache")))

    other = threading.Thread(target=run)
    other.start()
    first_is_busy.wait(20)
    run()
    other.join()
    assert sorted(asked) == ["a", "b"]
    assert results == 2 * [{tmp_path / "a": {1: [98], 2: [99]}, tmp_path / "b": {1: [99], 2: [100]}}]


def test_s3d_is_asked_for_whole_seconds(observer, observations, monkeypatch):
    network = SimpleNamespace(encode=lambda many: (np.float32([n]) for _, seconds in many for n in seconds))
    monkeypatch.setattr("lap_nb.pretrained.milnce.load_s3d_encoder", lambda *_, **__: network)
    clips = replace(observer, frame_encoder="milnce:weights").observe(observations[3:4])
    assert clips.features.flatten().tolist() == [14, 15, 16]


def test_step_vectors_do_not_tell_a_start_from_a_goal(observer):
    video = Video("a", "", "test", (Step(0, 0, 1), Step(1, 1, 2)), step_features=np.eye(2, dtype="f4"))
    clips = observer.observe([Observation(video, 1, True), Observation(video, 0, False)])
    assert clips.features.tolist() == [[[0, 1]], [[1, 0]]] and not clips.is_goal.any()


def test_inputs_to_a_plan(observer, observations, tmp_path):
    def features(source, is_goal=False, width=16, observer=observer):
        return observer.observe_input(source, is_goal=is_goal, rows=3, width=width).features[0]

    video = replace(observations[0].video, steps=(Step(0, 1, 18),))
    start, goal = observer.observe([Observation(video, 0, False), Observation(video, 0, True)]).features
    assert torch.equal(features(str(video.video_file)), start)
    assert torch.equal(features(video.video_file, is_goal=True), goal)
    Image.fromarray(read_frames(video.video_file, [1.5])[0]).save(tmp_path / "still.PNG")
    assert torch.equal(features(tmp_path / "still.PNG"), start[[1, 1, 1]])
    assert torch.equal(features((tmp_path / "still.PNG").rename(tmp_path / "still")), start[[1, 1, 1]])
    whole = observer.observe_whole(video.video_file, rows=3, width=16).features
    assert len(whole) == 20 and torch.equal(whole[:3, 0], start) and torch.equal(whole[-3:, 2], goal)
    np.save(tmp_path / "flat.npy", start.flatten().numpy())
    assert torch.equal(features(tmp_path / "flat.npy"), start)

    (tmp_path / "broken.jpg").write_bytes(b"not a picture")
    for message, arguments in {
        "is not a file": (tmp_path / "absent.mp4",),
        "not a readable image": (tmp_path / "broken.jpg",),
        "the run needs 512": (video.video_file, False, 512),
        "NaN": (np.full((3, 16), np.nan),),
        "reads pixels": (start.numpy(), False, 0),
        "ready-made features": (video.video_file, False, 16, replace(observer, frame_encoder="")),
    }.items():
        with pytest.raises(LapError, match=message):
            features(*arguments)


def test_the_demo_is_drawn_the_same_after_an_interruption(tmp_path, capsys):
    files = [video.video_file for video in demo_dataset(Cache(tmp_path), videos_per_task=3).videos]
    content = files[-1].read_bytes()
    files[-1].unlink()
    (files[0].parent / "stage.json").unlink()
    demo_dataset(Cache(tmp_path), videos_per_task=3)
    assert files[-1].read_bytes() == content
    assert "Resuming the demo videos at video 8 of 9" in capsys.readouterr().err


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real data")
def test_three_second_windows_of_real_features(tmp_path):
    dataset = read_benchmark("captaincook4d", REAL / "captaincook4d", per_second=True)
    observations = [Observation(video, 1, is_goal) for video in dataset.videos for is_goal in (False, True)]
    clips = Observer(Cache(tmp_path), CPU).observe(observations)
    assert clips.features.shape == (86, 3, 768) and clips.features.dtype == torch.float32
    for index, video in enumerate(dataset.videos[:5]):
        second = max(int(video.steps[1].start), 1)
        expected = np.load(video.feature_file)["features"][second - 1 : second + 2]
        assert np.array_equal(clips.features[2 * index], expected)
