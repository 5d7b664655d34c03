"""No model of ours makes transformers fetch compiled code, however it was loaded."""

import json

import pytest
import transformers
from published_models import write_llava

from lap_nb.core.messages import LapError
from lap_nb.core.pretrained import load_pretrained
from lap_nb.lap.captioner.lavila import Narrator, NarratorConfig
from lap_nb.pretrained.timesformer import TimeSformerConfig

hub_kernels = pytest.importorskip("transformers.integrations.hub_kernels")


@pytest.fixture
def fetches(monkeypatch):
    """What transformers tried to fetch. A CPU has no kernels, so only the attempt can be seen."""
    tried = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("get_kernel_hub", "_kernels_kernelize"):
        monkeypatch.setattr(hub_kernels, name, lambda *given, **_: tried.append(given), raising=False)
    return tried


def write_gpt2(folder, **additions):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9, n_positions=9)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | additions))
    return str(folder)


def test_switching_modes_fetches_nothing(tmp_path, fetches):
    gpt2, llava = write_gpt2(tmp_path / "gpt2"), str(write_llava(tmp_path))
    for model in (
        load_pretrained(transformers.GPT2LMHeadModel, gpt2),
        load_pretrained(transformers.AutoModel, gpt2),
        load_pretrained(transformers.AutoModelForImageTextToText, llava),
        Narrator(NarratorConfig(TimeSformerConfig(8, 1, 4, 2), 16, 1, 1, queries=3, vocabulary=11)),
    ):
        model.train().eval()
    assert not fetches
    if transformers.AutoModel.from_pretrained(gpt2).train().use_kernels:
        assert fetches  # Left to itself transformers does try, so the check above can fail.


@pytest.mark.parametrize("loader", ["GPT2LMHeadModel", "AutoModel"])
@pytest.mark.parametrize("setting", ["attn_implementation", "_attn_implementation"])
def test_a_checkpoint_cannot_name_a_kernel(tmp_path, fetches, loader, setting):
    name = write_gpt2(tmp_path, **{setting: "kernels-community/flash-attn2"})
    assert load_pretrained(getattr(transformers, loader), name).config._attn_implementation == "sdpa"
    assert not fetches


def test_a_format_that_needs_a_kernel_is_refused(tmp_path, fetches):
    name = write_gpt2(tmp_path, quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(LapError, match="mxfp4 model, for which transformers downloads"):
        load_pretrained(transformers.AutoModel, name)
    assert not fetches
