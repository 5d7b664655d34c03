"""A text encoder is pooled as its own files say, and a stored run keeps what it was trained with."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

import lap_nb
from lap_nb.problem.text_encoders import embed_texts
from lap_nb.runs.presets import stored_settings

TEXTS = ["boil water", "spread jam on warm toast"]


def encoder_with(pooling, tiny, tmp_path, dense=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [modules.Transformer(tiny["text_encoder"]), modules.Pooling(32, pooling)]
    layers += [modules.Dense(32, 5)] if dense else []
    SentenceTransformer(modules=layers, device="cpu").save(folder := str(tmp_path / "encoder"))
    return folder


@pytest.mark.parametrize(
    ("pooling", "reduce"),
    [
        ("cls", lambda tokens: tokens[0]),
        ("mean", lambda tokens: tokens.mean(0)),
        ("max", lambda tokens: tokens.amax(0)),
        ("lasttoken", lambda tokens: tokens[-1]),
    ],
)
def test_the_models_own_pooling_is_used(pooling, reduce, tiny, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    folder = encoder_with(pooling, tiny, tmp_path)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    alone = [reduce(model(torch.tensor([tokenizer(text)["input_ids"]]))[0][0]) for text in TEXTS]
    torch.testing.assert_close(embed_texts(TEXTS, folder), normalize(torch.stack(alone)))


def test_later_layers_apply_unless_a_pooling_is_named(tiny, tmp_path):
    folder = encoder_with("cls", tiny, tmp_path, dense=True)
    assert embed_texts(TEXTS, folder).shape == (2, 5)
    for named, same in (("own", "cls"), ("mean", "auto")):
        bare = embed_texts(TEXTS, tiny["text_encoder"], pooling=same)
        torch.testing.assert_close(embed_texts(TEXTS, folder, pooling=named), bare)


@pytest.mark.parametrize(("stored", "pooling"), [("0.1.0/runs/lap", "mean"), ("0.2.0/runs/lap-small", "own")])
def test_a_stored_run_keeps_the_pooling_that_it_was_trained_with(stored, pooling):
    run = lap_nb.open_run(Path(__file__).parent / "stored" / stored)
    assert stored_settings(run.metrics, run.folder, {}).text_pooling == pooling
