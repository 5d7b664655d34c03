"""Small checkpoints with random weights, laid out as LaViLa, MIL-NCE and LLaVA-NeXT-Video are published.

The names are spelt out here rather than taken from the package's models, so that a slip in either shows.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from lap_nb.core.device import seeded
from lap_nb.video.clips import Clips, FrameReader

GPT2_VOCABULARY = 50257
_WORDS = """add pour cut stir open close put take move turn the a of into from with and to up down left right
red green blue yellow white black orange purple circle square triangle ball box cup milk coffee water"""
MILNCE_WORDS = _WORDS.split()


def plain_clips() -> Clips:
    """Three clips with frames and no features: plain red, green and blue, each of its own size."""

    def reader(channel):
        frame = np.zeros((24 + 8 * channel, 36, 3), np.uint8)
        frame[..., channel] = 255
        return FrameReader(str(channel), lambda count: np.stack([frame] * count))

    return Clips(torch.zeros(3, 1, 0), torch.zeros(3, dtype=torch.bool), tuple(map(reader, range(3))))


def _layer(name, *shape, bias=None):
    """A weight of `shape` and, if its length is given, a bias."""
    fan_in = max(1, int(np.prod(shape[1:])))
    weight = torch.randn(shape) / fan_in**0.5 if len(shape) > 1 else 1 + 0.1 * torch.randn(shape)
    return {f"{name}.weight": weight} | ({f"{name}.bias": 0.1 * torch.randn(bias)} if bias else {})


def _norm(name, width):
    return _layer(name, width, bias=width)


def _linear(name, inputs, outputs):
    return _layer(name, outputs, inputs, bias=outputs)


def _gpt2_linear(name, inputs, outputs):
    return {key: value.t().contiguous() for key, value in _linear(name, inputs, outputs).items()}


def _timesformer(width, layers, patch, grid):
    state = {
        "cls_token": torch.randn(1, 1, width),
        "pos_embed": torch.randn(1, 1 + grid**2, width),
        "temporal_embed": torch.randn(1, 4, width),
    }
    state |= (
        _layer("patch_embed.proj", width, 3, patch, patch) | _norm("ln_pre", width) | _norm("norm", width)
    )
    for block in (f"blocks.{number}" for number in range(layers)):
        for norm in ("norm1", "norm2", "norm3"):
            state |= _norm(f"{block}.{norm}", width)
        for attention in ("attn", "timeattn"):
            state |= _linear(f"{block}.{attention}.qkv", width, 3 * width)
            state |= _linear(f"{block}.{attention}.proj", width, width)
        state |= _linear(f"{block}.mlp.fc1", width, 4 * width) | _linear(f"{block}.mlp.fc2", 4 * width, width)
    return state


def _gated_gpt2(width, layers, gate_every, vocabulary, positions):
    def attention(name, projections):
        state = {
            f"{name}.bias": torch.ones(1, 1, positions, positions, dtype=torch.uint8).tril(),
            f"{name}.masked_bias": torch.tensor(-1e4),
        }
        state |= _gpt2_linear(f"{name}.c_attn", width, projections * width)
        return state | _gpt2_linear(f"{name}.c_proj", width, width)

    def mlp(name):
        return _gpt2_linear(f"{name}.c_fc", width, 4 * width) | _gpt2_linear(
            f"{name}.c_proj", 4 * width, width
        )

    state = _layer("wte", vocabulary, width) | _layer("wpe", positions, width) | _norm("ln_f", width)
    for number in range(layers):
        h = f"h.{number}"
        state |= _norm(f"{h}.ln_1", width) | attention(f"{h}.attn", 3)
        state |= _norm(f"{h}.ln_2", width) | mlp(f"{h}.mlp")
        if number % gate_every == 0:
            state |= _norm(f"{h}.ln_cross_attn", width) | attention(f"{h}.crossattention", 2)
            state |= _gpt2_linear(f"{h}.crossattention.q_attn", width, width)
            state |= _norm(f"{h}.ln_2_crossattention", width) | mlp(f"{h}.mlp_crossattention")
            state |= {f"{h}.alpha_cattn": torch.tensor(0.6), f"{h}.alpha_dense": torch.tensor(-0.4)}
    return state


def lavila_state(
    *,
    video_width=16,
    video_layers=1,
    patch=8,
    grid=4,
    width=32,
    layers=2,
    gate_every=1,
    queries=4,
    vocabulary=GPT2_VOCABULARY,
    positions=256,
):
    """A narrator's state dictionary, without the `module.` prefix."""
    state = {f"visual.{k}": v for k, v in _timesformer(video_width, video_layers, patch, grid).items()}
    decoder = _gated_gpt2(width, layers, gate_every, vocabulary, positions)
    state |= {f"text_decoder.transformer.{name}": value for name, value in decoder.items()}
    state |= {
        "text_decoder.lm_head.weight": decoder["wte.weight"],
        "img_queries": torch.randn(queries, width),
    }
    inner = 64 * max(1, width // 64)
    state |= _layer("img_attn_pool.to_q", inner, width) | _layer("img_attn_pool.to_out", width, inner)
    state |= _layer("img_attn_pool.to_kv", 128, video_width)
    for name, size in (("pool.norm", width), ("pool.context_norm", video_width), ("pool_norm", width)):
        state[f"img_attn_{name}.gamma"] = 1 + 0.1 * torch.randn(size)
        state[f"img_attn_{name}.beta"] = torch.zeros(size)
    return state


def write_lavila(path: Path, *, zipped: bool = True, **sizes) -> Path:
    """Write a narrator's training checkpoint. Its text is in GPT-2's tokens unless `vocabulary` differs."""
    with seeded("lavila"):
        state = lavila_state(**sizes)
    checkpoint = {
        "epoch": 3,
        "state_dict": {f"module.{name}": value for name, value in state.items()},
        "optimizer": {"state": {0: {"step": 9, "exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": 1e-5}]},
        "best_acc1": np.float64(0.5),
        "args": argparse.Namespace(model="VCLM_OPENAI_TIMESFORMER", betas=(0.9, 0.999), clip_length=4),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
    return path


def _s3d_convolution(name, inputs, outputs, *kernels):
    state = {}
    for number, kernel in enumerate(kernels or [(1, 1, 1)], start=1):
        norm = f"{name}.bn{number}"
        state |= _layer(f"{name}.conv{number}", outputs, inputs, *kernel) | _norm(norm, outputs)
        state[f"{name}.conv{number}.weight"] *= 2  # Or the gates and ReLUs would fade the picture out.
        state[f"{norm}.running_mean"] = 0.1 * torch.randn(outputs)
        state[f"{norm}.running_var"] = 0.5 + torch.rand(outputs)
        state[f"{norm}.num_batches_tracked"] = torch.tensor(0)
        inputs = outputs
    return state


def milnce_state(*, channels=4, outputs=512, words=None):
    """MIL-NCE's state dictionary, with `channels` channels in every branch."""
    separable = (1, 3, 3), (3, 1, 1)
    state = _s3d_convolution("conv1", 24, channels, (2, 4, 4)) | _s3d_convolution(
        "conv_2b", channels, channels
    )
    state |= _s3d_convolution("conv_2c", channels, channels, *separable)
    state |= _linear("gating.fc", channels, channels)
    inputs = channels
    for block in (f"mixed_{name}" for name in ("3b", "3c", "4b", "4c", "4d", "4e", "4f", "5b", "5c")):
        for branch in ("b0", "b1_a", "b2_a", "b3_b"):
            state |= _s3d_convolution(f"{block}.conv_{branch}", inputs, channels)
        for branch in ("b1_b", "b2_b"):
            state |= _s3d_convolution(f"{block}.conv_{branch}", channels, channels, *separable)
        for branch in range(4):
            state |= _linear(f"{block}.gating_b{branch}.fc", channels, channels)
        inputs = 4 * channels
    state |= _linear("fc", inputs, outputs)
    state["text_module.word_embd.weight"] = torch.randn(len(words or MILNCE_WORDS) + 1, 12)
    return state | _linear("text_module.fc1", 12, 64) | _linear("text_module.fc2", 64, outputs)


def write_milnce(folder: Path, texts: Iterable[str] = (), **sizes) -> Path:
    """Write s3d_howto100m.pth, in torch's older container, and a dictionary with the words of `texts`."""
    spoken = (word.strip(".,:;!?()") for text in texts for word in text.lower().split())
    words = list(dict.fromkeys([*MILNCE_WORDS, *spoken]))
    folder.mkdir(parents=True, exist_ok=True)
    with seeded("milnce"):
        state = milnce_state(words=words, **sizes)
    torch.save(state, folder / "s3d_howto100m.pth", _use_new_zipfile_serialization=False)
    np.save(folder / "s3d_dict.npy", np.array(words))
    return folder


def write_tokenizer(folder: Path, special: Iterable[str] = ()):
    """Write a GPT-2 tokenizer that spells text byte by byte, and return it. It needs no download."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = GPT2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


_LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message['role'].upper() + ': ' }}"
    "{% for part in message['content'] %}"
    "{{ part['text'] + ' ' if part['type'] == 'text' else '<' + part['type'] + '>\n' }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def write_llava(folder: Path) -> Path:
    """Write a LLaVA-NeXT-Video of a few thousand weights, as save_pretrained lays one out."""
    from transformers import LlavaNextVideoConfig, LlavaNextVideoForConditionalGeneration

    tokenizer = write_tokenizer(folder, ["<image>", "<video>"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.2, **sizes}
    config = LlavaNextVideoConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, **sizes},
        text_config={**text, "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    with seeded("llava"):
        LlavaNextVideoForConditionalGeneration(config).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _LLAVA_TEMPLATE}))
    return folder
