"""The small captioner, matching by consensus, and actions that share a name, through whole runs."""

import shutil

import numpy as np
import torch

import lap_nb
from lap_nb.answering.loading import load_method
from lap_nb.lap.matcher.matchers import rouge_scores
from lap_nb.video.clips import Clips


def test_the_small_captioner_learns_and_travels_with_its_run(tiny, tmp_path):
    small = {"preset": "small-paper", "captioner_width": 16, "captioner_lr": 0.02, "teacher_end": 0.6}
    run = lap_nb.run(out=tmp_path / "run", **tiny | small | {"cache": tmp_path / "cache"})
    assert run.metrics["start_accuracy"] > 50
    swapped = {swap.split(":")[0] for swap in run.metrics["swaps"]}
    assert "captioner" in swapped and not swapped & {"gate_every", "free_running", "free_running_loss"}

    shutil.rmtree(tmp_path / "cache")
    method = load_method(run)
    method.recogniser.captioner.model.reader.discriminant.prototypes.fill_(
        torch.nan
    )  # It must not read them.
    features = torch.from_numpy(np.load(f"{tiny['data']}/features/v00.npy"))
    clips = Clips(features[None, 2:5], torch.tensor([False]))
    assert method.captions_for(clips).most_likely() == ["boil water"]


def test_consensus_scores_an_action_by_the_mean_of_its_captions(tiny, tmp_path):
    run = lap_nb.run(out=tmp_path, **tiny, matching="consensus", temperature=5, threshold=0.6)
    descriptions = [action["description"] for action in run.actions]
    means = [
        rouge_scores(clip["texts"], descriptions).mean(0).max() for pair in run.captions for clip in pair
    ]
    assert np.allclose([score for record in run.predictions for score in record["scores"]], means, atol=1e-5)
    unknown = [action < 0 for record in run.predictions for action in record["recognised"]]
    assert any(unknown) and unknown == [mean < 0.6 for mean in means]


def test_an_end_whose_name_another_action_shares_is_left_to_the_planner(tiny, tmp_path):
    run = lap_nb.run(out=tmp_path, **tiny)
    method, actions = load_method(run), torch.tensor([0, 2, 1])
    assert method.recogniser.tells_apart(actions).all()
    first, _, *others = method.descriptions
    method.recogniser.descriptions = [first, first.upper(), *others]
    assert method.recogniser.tells_apart(actions).tolist() == [False, True, False]
    assert method.planner.fixed(torch.tensor([[0, 2]]), torch.tensor([[False, True]])).tolist() == [[-1, 2]]
