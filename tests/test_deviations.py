"""A run names every way in which it differs from the paper, and refuses early what it cannot do."""

from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

import pytest
import torch

import lap_nb
from lap_nb.core.device import CPU
from lap_nb.core.discriminant import WIDEST, Discriminant
from lap_nb.lap.captioner import model as captioner
from lap_nb.problem import pair_search
from lap_nb.problem.parts import used_options
from lap_nb.problem.settings import CommonSettings
from lap_nb.runs.catalogue import default_settings, method_of
from lap_nb.runs.presets import resolve_settings

EXCUSED = {
    "chooses the experiment": {"dataset", "method", "horizon", "seed", "preset", "top_plans"},
    "says where and how to compute": {"cache", "device", "precision", "shards"},
    "says how the data is stored": {
        "data",
        "features",
        "media",
        "feature_rate",
        "feature_layout",
        "check_rate",
    },
    "is for datasets that the paper lacks": {"demo_videos", "per_second", "split_seed", "fold"},
    "is read only by a stand-in, itself a swap": {
        *("decoder", "captioner_width", "lora_rank", "captioner_frame_size"),
        *("text_pooling", "sampling_steps", "pairs", "calibrate"),
    },
}
NAMES = set(CommonSettings.model_fields).union(
    *(used_options(default_settings(m)) for m in ("lap", "lap-marginal"))
)
CLOSEST = {"dataset": "niv", "preset": "paper", "text_encoder": "milnce:m", "frame_encoder": "milnce:m"}
FILMED = SimpleNamespace(videos=[SimpleNamespace(feature_file=None, step_features=None)])


def swaps(settings):
    return method_of(settings)(settings, CPU).deviations(FILMED)


def another(settings, name):
    value, kind = getattr(settings, name), type(settings).model_fields[name].annotation
    if get_origin(kind) is Literal:
        return next(choice for choice in get_args(kind) if choice != value)
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else "other"


@pytest.mark.parametrize(
    "name", sorted(NAMES.difference(*EXCUSED.values(), {"recogniser", "planner", "search"}))
)
def test_a_changed_setting_is_listed(name):
    listed = []
    for kind in ("gated", "lavila:n.pth"):
        settings = resolve_settings(CLOSEST | {"captioner": kind})
        listed += set(swaps(settings.model_copy(update={name: another(settings, name)}))) - {*swaps(settings)}
    assert any(swap.startswith(f"{name}: ") for swap in listed), "Add it to lap.paper, or to EXCUSED"


def test_only_real_settings_are_excused():
    assert set().union(*EXCUSED.values()) <= NAMES


def kinds(**given):
    return {swap.split(":")[0] for swap in swaps(resolve_settings(CLOSEST | given))}


def test_the_closest_configuration_lists_only_what_no_setting_removes():
    standing = {"wording", "adversarial sign", "scheduled sampling", "narrator", "conditions", "pooler"}
    standing |= {"weight decay", "planner's weight decay", "sampling", "draws", "length", "planner_input"}
    assert "least nll" in kinds(captioner="lavila:n.pth", method="lap-text") - standing
    manual = (Path(__file__).parents[1] / "docs" / "reproducing.md").read_text(encoding="utf-8")
    assert all(f"`{swap}`" in manual for swap in {*standing, "least nll", "precision"})
    assert kinds(captioner="lavila:n.pth") == standing
    assert kinds(captioner="lavila:n.pth", adversarial_weight=-0.1) == standing - {"adversarial sign"}


def test_a_method_lists_its_own_parts_and_no_others():
    assert kinds(method="lap-vo", threshold=0.9, fix_ends=True) == {"conditions", "planner's weight decay"}
    assert "recogniser" in kinds(recogniser="prototypes")
    assert "method" in kinds(method="lap-marginal")
    assert "planner" in kinds(planner="counts") and "matcher" in kinds(matcher="embedding")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 2}, "cannot be 2"),
        ({"planner_width": 7}, "multiple of 8"),
        ({"sampler": "beam", "denoiser": "unet"}, "Use ddim or ddpm"),
        ({"decoder": "text_encoder"}, "is a bert model"),
        ({"method": "lap-marginal"}, "its limit is 7 and there are 8"),
        ({}, "limit is 5"),
    ],
)
def test_the_impossible_is_refused_before_any_stage(tiny, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(pair_search, "MOST_PAIRED_ACTIONS", 7)
    monkeypatch.setattr(captioner, "MOST_PREFIXES", 5)
    changes = {name: tiny.get(value, value) for name, value in changes.items()}
    with pytest.raises(lap_nb.LapError, match=message):
        lap_nb.run(out=tmp_path / "run", **tiny | changes | {"cache": tmp_path / "cache"})
    assert not list(tmp_path.rglob("*.safetensors"))


def test_very_wide_features_still_tell_classes_apart():
    random, labels = torch.Generator().manual_seed(0), torch.arange(60) % 3
    looks = torch.randn(3, WIDEST + 1, generator=random)
    features = looks[labels] + 2 * torch.randn(60, WIDEST + 1, generator=random)
    discriminant = Discriminant(WIDEST + 1, 3)
    discriminant.fit(features[:45, None], labels[:45])
    assert (
        discriminant.cosines(discriminant(features[45:, None])[:, 0]).argmax(1).tolist()
        == labels[45:].tolist()
    )
