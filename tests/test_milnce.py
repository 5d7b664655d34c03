import numpy as np
import pytest
import torch
from published_models import MILNCE_WORDS, milnce_state, write_milnce

from lap_nb.core.device import CPU
from lap_nb.core.messages import LapError
from lap_nb.pretrained.milnce import embed_milnce, load_s3d_encoder
from lap_nb.video.decoding import read_frames, write_video


@pytest.fixture
def folder(tmp_path):
    return write_milnce(tmp_path / "milnce")


def test_text_follows_the_formula_with_padding_unmasked(folder):
    state = torch.load(folder / "s3d_howto100m.pth")
    weight = {name.removeprefix("text_module."): value for name, value in state.items()}
    rows = [MILNCE_WORDS.index("pour") + 1, MILNCE_WORDS.index("milk") + 1, 0]
    hidden = (weight["word_embd.weight"][rows] @ weight["fc1.weight"].T + weight["fc1.bias"]).relu()
    expected = hidden.amax(0) @ weight["fc2.weight"].T + weight["fc2.bias"]
    torch.testing.assert_close(embed_milnce(["Pour some MILK."], folder, CPU)[0], expected)


def test_only_the_first_sixteen_known_words_count(folder):
    sixteen = " unheard ".join(MILNCE_WORDS[:16])
    cut, longer, shorter = embed_milnce(
        [sixteen, f"{sixteen} milk", " ".join(MILNCE_WORDS[:15])], folder, CPU
    )
    torch.testing.assert_close(cut, longer)
    assert not torch.allclose(cut, shorter)


@pytest.mark.parametrize(
    "words", [np.arange(5), np.array(["a"] * 999), np.array([{"a": 1}]), np.array([["a"]]), np.array([], str)]
)
def test_a_wrong_dictionary_is_refused(folder, words):
    np.save(folder / "s3d_dict.npy", words)
    with pytest.raises(LapError, match="s3d_dict.npy: .*S3D_HowTo100M"):
        embed_milnce(["pour"], folder, CPU)


def test_a_short_dictionary_is_pointed_out(folder, capsys):
    np.save(folder / "s3d_dict.npy", np.array(["pour"]))
    embed_milnce(["pour"], folder, CPU)
    assert "has 1 words" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["mixed_4c.conv_b1_b.bn2.running_var", "conv1.conv1.weight", "text_module.fc1.bias"]
)
def test_a_partial_checkpoint_names_what_it_lacks(folder, name):
    torch.save({k: v for k, v in milnce_state().items() if k != name}, folder / "s3d_howto100m.pth")
    with pytest.raises(LapError, match=f"it lacks {name}.*S3D_HowTo100M"):
        load_s3d_encoder(folder, CPU)
        embed_milnce(["pour"], folder, CPU)


def test_a_row_is_sixteen_frames_of_its_second_and_black_after_the_end(folder, tmp_path):
    video = tmp_path / "video.mp4"
    write_video(video, np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), dtype=np.uint8), rate=16)
    encoder = load_s3d_encoder(folder, CPU, frame_size=32)
    rows = np.stack([*encoder.encode([(video, [2, 0, 1])])])
    frames = torch.zeros(48, 32, 32, 3)
    frames[:40] = torch.from_numpy(read_frames(video, np.arange(40) / 16)[:, :, 8:40] / 255)
    expected = encoder.network(frames.unflatten(0, (3, 16)).permute(0, 4, 1, 2, 3))[[2, 0, 1]]
    assert rows.dtype == np.float32 and rows.shape == (3, 512)
    np.testing.assert_allclose(rows, expected, atol=1e-4, rtol=1e-4)
    assert np.abs(rows[1] - rows[2]).max() > 1e-2
    assert not [*encoder.encode([(video, [])])]
