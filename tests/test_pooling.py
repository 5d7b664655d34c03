"""A text encoder is pooled as its own files say, and a stored run keeps what it was trained with."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

import lap_nb
from lap_nb.problem.text_encoders import embed_texts
from lap_nb.runs.presets import stored_settings

TEXTS = ["boil water", "spread jam on warm toast"]


def encoder_with(pooling, tiny, tmp_path):
    folder = shutil.copytree(tiny["text_encoder"], tmp_path / "encoder")
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return str(folder)


@pytest.mark.parametrize(
    ("pooling", "reduce"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[0]),
        ({"pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
    ],
)
def test_the_models_own_pooling_is_used(pooling, reduce, tiny, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    folder = encoder_with(pooling, tiny, tmp_path)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    alone = [reduce(model(torch.tensor([tokenizer(text)["input_ids"]]))[0][0]) for text in TEXTS]
    torch.testing.assert_close(embed_texts(TEXTS, folder), normalize(torch.stack(alone)))


def test_a_pooling_that_we_lack_is_refused(tiny, tmp_path):
    with pytest.raises(lap_nb.LapError, match="pools by weightedmean_tokens"):
        embed_texts(TEXTS, encoder_with({"pooling_mode_weightedmean_tokens": True}, tiny, tmp_path))


def test_a_run_of_the_first_release_keeps_the_mean():
    run = lap_nb.open_run(Path(__file__).parent / "stored/0.1.0/runs/lap")
    assert stored_settings(run.metrics, run.folder, {}).text_pooling == "mean"
