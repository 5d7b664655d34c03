import pytest
import torch
from published_models import plain_clips, write_lavila, write_tokenizer
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

from lap_nb.core.device import CPU, Hardware, seeded
from lap_nb.core.messages import LapError
from lap_nb.core.training import Schedule
from lap_nb.core.weights import load_weights
from lap_nb.lap.captioner.base import CaptionSampling, Forcing
from lap_nb.lap.captioner.lavila import load_narrator
from lap_nb.lap.captioner.model import CaptionerTrainer

DESCRIPTIONS = ["red", "lime", "blue"]
CLIPS, ACTIONS = plain_clips(), torch.arange(3)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return str(folder)


@pytest.fixture
def load(tmp_path, tokenizer):
    """Write a narrator of the given sizes, let `edit` change its tensors, and load it."""

    def load(edit=None, options=None, **sizes):
        path = write_lavila(tmp_path / f"{len(list(tmp_path.iterdir()))}.pth", **{"vocabulary": 257, **sizes})
        if edit:
            state = torch.load(path, weights_only=False)["state_dict"]
            torch.save(edit({name.removeprefix("module."): value for name, value in state.items()}), path)
        return load_narrator(path, DESCRIPTIONS, tokenizer=tokenizer, **(options or {}))

    return load


@pytest.mark.parametrize(
    ("sizes", "gates"),
    [
        ({"patch": 16, "grid": 14, "layers": 2, "gate_every": 1, "zipped": False}, ["0", "1"]),
        ({"patch": 14, "grid": 24, "layers": 6, "gate_every": 3}, ["0", "3"]),
        ({"patch": 14, "grid": 16, "layers": 4, "gate_every": 2}, ["0", "2"]),
    ],
)
def test_each_published_layout_loads_and_captions(load, sizes, gates):
    captioner = load(**sizes)
    assert list(captioner.decoder.gates) == gates
    assert captioner.reader.encoder.prepare(CLIPS.frames[0](1)).shape[-1] == sizes["patch"] * sizes["grid"]
    assert captioner.caption(CLIPS[:1], CaptionSampling(captions=2)).nll.isfinite().all()


@torch.no_grad()
def test_a_gated_layer_computes_what_the_files_weights_say(load):
    state = {}
    decoder = load(lambda tensors: state.update(tensors) or tensors, width=128, layers=1).decoder
    state = {
        name.removeprefix("text_decoder.").replace("transformer.h.0.", ""): v for name, v in state.items()
    }

    def linear(x, name):
        return x @ state[f"{name}.weight"] + state[f"{name}.bias"]

    def norm(x, name):
        return torch.layer_norm(x, [128], state[f"{name}.weight"], state[f"{name}.bias"])

    with seeded("memory"):
        tokens, memory = torch.tensor([[5, 9, 2]]), torch.randn(4, 128)
    x = state["transformer.wte.weight"][tokens[0]] + state["transformer.wpe.weight"][:3]
    query = linear(norm(x, "ln_cross_attn"), "crossattention.q_attn").split(64, 1)
    keys_values = linear(memory, "crossattention.c_attn").split(64, 1)
    seen = torch.cat([(query[h] @ keys_values[h].T / 8).softmax(1) @ keys_values[2 + h] for h in (0, 1)], 1)
    x = x + state["alpha_cattn"].tanh() * linear(seen, "crossattention.c_proj")
    hidden = linear(norm(x, "ln_2_crossattention"), "mlp_crossattention.c_fc").relu() ** 2
    x = x + state["alpha_dense"].tanh() * linear(hidden, "mlp_crossattention.c_proj")
    gpt2 = GPT2LMHeadModel(
        GPT2Config(vocab_size=257, n_embd=128, n_layer=1, n_head=2, n_positions=256)
    ).eval()
    gpt2.load_state_dict({name: state[name.replace("transformer.h.0.", "")] for name in gpt2.state_dict()})
    expected = gpt2(inputs_embeds=(x - state["transformer.wpe.weight"][:3])[None]).logits[0]

    context = decoder.context(memory[None])
    states = decoder.finish(decoder.layers(tokens, context)[0][0], context, torch.zeros(3, dtype=torch.long))
    torch.testing.assert_close(decoder.logits(states), expected, atol=1e-4, rtol=0)


def test_professor_forcing_teaches_it_and_only_trained_weights_are_stored(load, tmp_path_factory):
    def sharpen(state):  # A random output layer is too flat for any state to pick out one token.
        return state | {"text_decoder.lm_head.weight": 4 * state["text_decoder.lm_head.weight"]}

    folder, options = tmp_path_factory.mktemp("run"), {"frames": 2}
    load(sharpen, options).fit(CLIPS, ACTIONS, Schedule(60, 3, 1e-2, clip_norm=1.0), Forcing(), CPU, folder)
    parts = {".".join(name.split(".")[:2]) for name in load_file(folder / "weights.safetensors")}
    assert parts == {"reader.pooler", "decoder.gates"}
    again = load(sharpen, options)
    assert again.caption(CLIPS, CaptionSampling(captions=3)).most_likely() != DESCRIPTIONS
    load_weights(again, folder)
    assert again.caption(CLIPS, CaptionSampling(captions=3)).most_likely() == DESCRIPTIONS
    assert again.log_likelihoods(CLIPS).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("hardware", [CPU, Hardware(dtype=torch.bfloat16)], ids=str)
def test_checkpointing_leaves_every_gradient_as_it_was(load, hardware):
    gradients = []
    for checkpointing in (False, True):
        captioner = load()
        captioner.decoder.checkpointing = checkpointing
        forcing = Forcing(teacher_start=0.0, free_running="anywhere", free_running_loss=True)
        with seeded("step"), hardware.autocast():
            terms = CaptionerTrainer(captioner, forcing, steps=10)(CLIPS, [0, 1, 2], step=0)
        sum(terms.values()).backward()
        gradients.append({name: w.grad for name, w in captioner.named_parameters() if w.requires_grad})
        assert [name for name, gradient in gradients[-1].items() if gradient is None] == []
    torch.testing.assert_close(*gradients)


def test_a_batch_of_clips_gets_the_captions_of_each_alone(load):
    captioner, sampling = load(), CaptionSampling(captions=4)
    singly = captioner.caption(CLIPS, sampling)
    captioner.cpu_block = 8
    assert captioner.caption(CLIPS, sampling).texts == singly.texts


@pytest.mark.parametrize(
    "lost",
    [
        "visual.blocks.1.timeattn.qkv.bias",
        "visual.blocks.0.",
        "img_attn_pool.to_kv.weight",
        "text_decoder.transformer.h.3.",
        "text_decoder.transformer.h.4.crossattention.",
        "text_decoder.transformer.h.2.alpha_dense",
        "text_decoder.lm_head.weight",
    ],
)
def test_a_partial_checkpoint_names_what_it_lacks(load, lost):
    def drop(state):
        return {name: value for name, value in state.items() if not name.startswith(lost)}

    with pytest.raises(LapError, match=f"it lacks {lost}.*facebookresearch/LaViLa"):
        load(drop, video_layers=2, layers=6, gate_every=2)


def test_a_published_width_with_its_last_layers_gone_is_not_taken_for_a_smaller_model(load):
    with pytest.raises(LapError, match="it lacks visual.blocks.1."):
        load(video_width=768, video_layers=1)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"visual.blocks.0.alpha_timeattn": torch.ones(())}, "no place for visual.blocks.0.alpha_timeattn"),
        ({"img_attn_pool_norm.beta": torch.ones(32)}, "img_attn_pool_norm.beta is not zero"),
        ({"visual.pos_embed": torch.ones(1, 19, 16)}, "the shape is wrong for visual.pos_embed"),
        ({"img_queries": torch.ones(4)}, "img_queries has the shape"),
    ],
)
def test_another_architecture_is_refused(load, change, said):
    with pytest.raises(LapError, match=said):
        load(lambda state: state | change)


def test_bad_settings_get_advice(load):
    with pytest.raises(LapError, match="vocabulary of 300 tokens"):
        load(vocabulary=300)
