import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from published_models import plain_clips, write_llava, write_tokenizer
from safetensors.torch import load_file, save_file

from lap_nb.core.device import CPU, Hardware, seeded
from lap_nb.core.messages import LapError
from lap_nb.core.training import Schedule
from lap_nb.core.weights import load_weights, own_state
from lap_nb.lap.captioner.base import CaptionSampling, Forcing, draw_tokens, sampling_noise
from lap_nb.lap.captioner.vlm import load_vlm
from lap_nb.video.clips import Clips

pytest.importorskip("peft")

DESCRIPTIONS = ["red", "lime", "blue"]
CLIPS, ACTIONS = plain_clips(), torch.arange(3)
TEACHER = Forcing(forcing="teacher")


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return str(write_llava(tmp_path_factory.mktemp("llava")))


def test_llava_learns_to_name_what_it_sees_and_stores_only_lora(llava, tmp_path):
    captioner = load_vlm(llava, DESCRIPTIONS, frames=2, lora_rank=8)
    captioner.fit(CLIPS, ACTIONS, Schedule(80, 3, 1e-2, clip_norm=1.0), TEACHER, CPU, tmp_path)
    stored = load_file(tmp_path / "weights.safetensors")
    assert len(stored) == 2 * 7 * 2  # Two layers of seven matrices, each with an A and a B.
    assert all("lora_" in name and "vision" not in name for name in stored)
    again = load_vlm(llava, DESCRIPTIONS, frames=2, lora_rank=8, seed=1)
    assert again.caption(CLIPS, CaptionSampling(captions=3)).most_likely() != DESCRIPTIONS
    load_weights(again, tmp_path)
    assert again.caption(CLIPS, CaptionSampling(captions=3)).most_likely() == DESCRIPTIONS


@torch.no_grad()
def test_sampling_matches_recomputing_every_caption_from_scratch(llava):
    captioner, sampling = (
        load_vlm(llava, DESCRIPTIONS, frames=3),
        CaptionSampling(captions=4, temperature=0.3),
    )
    captions, noise = captioner.caption(CLIPS, sampling), sampling_noise(sampling, captioner.longest)
    assert len(set(captions.texts[1])) > 1
    prompt = captioner.prompter.encode([CLIPS.frames[1](3)])
    for number in range(sampling.captions):
        ids, tokens, nll = prompt["input_ids"], [], []
        while len(tokens) < captioner.longest and captioner.end not in tokens:
            logits = captioner.model(ids, pixel_values_videos=prompt["pixel_values_videos"]).logits[:, -1]
            token = draw_tokens(logits, torch.tensor([0]), noise[len(tokens), number, None], sampling)
            ids, tokens = torch.cat([ids, token[None]], 1), [*tokens, token.item()]
            nll.append(-logits.log_softmax(-1)[0, token].item())
        text = captioner.prompter.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        assert captions.texts[1][number] == text
        assert captions.nll[1, number].item() == pytest.approx(np.mean(nll), abs=1e-4)


def test_captions_depend_on_the_clip_and_the_seed_alone(llava):
    captioner, sampling = load_vlm(llava, DESCRIPTIONS), CaptionSampling(captions=3)
    together = captioner.caption(CLIPS, sampling)
    assert captioner.caption(CLIPS[[2, 0]], sampling).texts == [together.texts[2], together.texts[0]]
    assert captioner.caption(CLIPS, CaptionSampling(captions=3, seed=1)).texts != together.texts
    assert captioner.caption(CLIPS[[]], sampling).nll.shape == (0, 3)


def test_llava_is_prompted_with_clip_pixels_and_pooled_placeholders(llava):
    prompter = load_vlm(llava, DESCRIPTIONS, frames=2, question="What?").prompter
    prompt = prompter.encode([CLIPS.frames[0](2)])
    assert prompter.tokenizer.decode(prompt["input_ids"][0]) == f"USER: {'<video>' * 8}\nWhat? ASSISTANT:"
    assert prompt["pixel_values_videos"].shape == (1, 2, 3, 32, 32)
    assert prompt["pixel_values_videos"][0, 0, :, 0, 0].tolist() == pytest.approx(
        [1.930, -1.752, -1.480], abs=1e-3
    )


def test_checkpointing_and_shards_change_memory_but_not_the_result(llava, monkeypatch):
    states = []
    for checkpointing, shards in ((False, 1), (True, 3)):
        if checkpointing:
            monkeypatch.setattr("lap_nb.lap.captioner.vlm.CHECKPOINTING_ABOVE", 0)
        captioner = load_vlm(llava, DESCRIPTIONS, frames=1)
        runs = []
        captioner.model.get_decoder().layers[0].mlp.register_forward_pre_hook(
            lambda *_, runs=runs: runs.append(1)
        )
        captioner.fit(CLIPS, ACTIONS, Schedule(2, 3, 1e-3, shards=shards), TEACHER)
        assert len(runs) == 2 * shards * (2 if checkpointing else 1)
        states.append(own_state(captioner))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_in_half_precision_only_lora_keeps_32_bits(llava):
    captioner, hardware = load_vlm(llava, DESCRIPTIONS, frames=1), Hardware(dtype=torch.bfloat16)
    captioner.fit(CLIPS, ACTIONS, Schedule(1, 3, 1e-3), TEACHER, hardware)
    kinds = {(weight.requires_grad, weight.dtype) for weight in captioner.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert captioner.caption(CLIPS, CaptionSampling(captions=2), hardware).nll.isfinite().all()


def test_another_family_goes_through_its_own_processor(llava, tmp_path):
    import transformers

    tokenizer, video = (
        write_tokenizer(tmp_path, ["<image>", "<video>"]),
        load_vlm(llava, DESCRIPTIONS).model.config,
    )
    config = transformers.LlavaConfig(
        vision_config=video.vision_config,
        text_config=video.text_config,
        image_token_index=video.image_token_id,
    )
    with seeded("images"):
        transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    template = json.loads(Path(llava, "chat_template.json").read_text())["chat_template"]
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options).save_pretrained(
        tmp_path
    )
    captioner = load_vlm(str(tmp_path), DESCRIPTIONS, frames=2, frame_size=20)
    before = captioner.caption(CLIPS, CaptionSampling(captions=2))
    captioner.fit(CLIPS, ACTIONS, Schedule(2, 3, 1e-2), TEACHER)
    assert captioner.caption(CLIPS, CaptionSampling(captions=2)).texts != before.texts


def test_partial_and_cut_off_weights_are_refused(tmp_path):
    path = write_llava(tmp_path) / "model.safetensors"
    state = {
        k: v.clone() for k, v in load_file(path).items() if "multi_modal_projector.linear_1.bias" not in k
    }
    save_file(state, path, {"format": "pt"})
    with pytest.raises(LapError, match="lacks 1 .*multi_modal_projector.linear_1.bias"):
        load_vlm(str(tmp_path), DESCRIPTIONS)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LapError, match="cannot be loaded"):
        load_vlm(str(tmp_path), DESCRIPTIONS)


def test_bad_choices_get_advice(llava, tmp_path, monkeypatch):
    from transformers import GPT2Config

    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(LapError, match="not a chat model that takes pictures"):
        load_vlm(str(tmp_path), DESCRIPTIONS)
    with pytest.raises(LapError, match="takes 32 pixels only"):
        load_vlm(llava, DESCRIPTIONS, frame_size=64)
    with pytest.raises(LapError, match="works from frames"):
        load_vlm(llava, DESCRIPTIONS).caption(Clips(CLIPS.features, CLIPS.is_goal), CaptionSampling())
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(LapError, match=r"lap_nb\[vlm\]"):
        load_vlm(llava, DESCRIPTIONS)
