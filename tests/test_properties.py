"""Seeded property tests for the metrics, their intervals and ROUGE."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import jaccard_score

from lap_nb.lap.matcher.matchers import rouge_scores
from lap_nb.problem.metrics import calibration_error, success_at_coverage
from lap_nb.problem.scoring import bootstrap_interval, record_scores

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
ACTIONS = 6


@st.composite
def plan_and_truth(draw):
    horizon = draw(st.integers(3, 7))
    plans = st.lists(st.integers(0, ACTIONS - 1), min_size=horizon, max_size=horizon)
    truth = draw(plans)
    return draw(plans | st.permutations(truth) | st.just(truth)), truth


def score(plan, truth):
    scores = record_scores([{"plan": plan, "truth": truth}])
    return {name: scores[name].item() for name in ("sr", "macc", "macc_order_free", "msiou")}


@seeded
@given(plan_and_truth())
def test_metrics_match_their_definitions(pair):
    plan, truth = pair
    counts = [np.bincount(actions, minlength=ACTIONS) for actions in pair]
    expected = {
        "sr": np.equal(plan, truth).all(),
        "macc": np.equal(plan, truth).mean(),
        "macc_order_free": np.minimum(*counts).sum() / len(truth),
        "msiou": jaccard_score(counts[0] > 0, counts[1] > 0),
    }
    scores = score(plan, truth)
    assert scores == pytest.approx({name: 100.0 * value for name, value in expected.items()})
    assert 0 <= scores["sr"] <= scores["macc"] <= scores["macc_order_free"] <= 100


@seeded
@given(plan_and_truth(), st.permutations(range(100, 100 + ACTIONS)))
def test_metrics_ignore_how_actions_are_numbered(pair, numbers):
    assert score(*([numbers[action] for action in actions] for actions in pair)) == score(*pair)


@seeded
@given(plan_and_truth(), st.data())
def test_order_free_metrics_ignore_order(pair, data):
    before, after = score(*pair), score(data.draw(st.permutations(pair[0])), pair[1])
    assert (before["msiou"], before["macc_order_free"]) == (after["msiou"], after["macc_order_free"])


@settings(seeded, max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([0.0, 50.0, 100.0]), st.sampled_from("abcde")), min_size=1))
def test_an_interval_depends_on_videos_and_not_on_repeated_windows(windows):
    scores, videos = np.array([score for score, _ in windows]), [video for _, video in windows]
    low, high = bootstrap_interval(scores, videos)
    assert scores.min() <= low <= high <= scores.max()
    assert bootstrap_interval(np.tile(scores, 3)[::-1], (videos * 3)[::-1]) == pytest.approx((low, high))


@seeded
@given(st.lists(st.tuples(st.sampled_from([0, 0.25, 0.55, 0.95, 1]), st.booleans()), min_size=1))
def test_confidence_metrics_ignore_the_order_of_windows(windows):
    confidence, success = (np.array(windows, dtype=float) * [1, 100]).T
    error = calibration_error(confidence, success)
    assert abs(100 * confidence.mean() - success.mean()) - 1e-9 <= error <= 100
    assert calibration_error(confidence[::-1], success[::-1]) == pytest.approx(error)
    assert success_at_coverage(confidence, success, 100) == pytest.approx(success.mean())
    backwards = success_at_coverage(confidence[::-1], success[::-1], 30)
    assert success_at_coverage(confidence, success, 30) == pytest.approx(backwards)


pieces = st.sampled_from(
    ["pour", "Pour", "the", "milk", "don't", "1/2", "a_b", " ", " ", " ", ",", "-", "\n"]
)
texts = st.lists(pieces, max_size=14).map("".join) | st.text(st.characters(codec="ascii"), max_size=20)
some_texts = st.lists(texts, min_size=1, max_size=4)


@seeded
@given(some_texts, some_texts, st.integers(1, 3))
def test_rouge_equals_rouge_score_to_the_last_bit(captions, descriptions, order):
    scorer = RougeScorer([f"rouge{order}"])
    theirs = [[scorer.score(wanted, said)[f"rouge{order}"] for wanted in descriptions] for said in captions]
    for column, measure in enumerate(["precision", "recall", "f1"]):
        ours = rouge_scores(captions, descriptions, order=order, measure=measure)
        assert ours.tolist() == np.array(theirs)[..., column].tolist()


@seeded
@given(st.lists(st.text(max_size=12), min_size=1, max_size=4))
def test_rouge_in_any_script_is_bounded_and_swaps_precision_with_recall(texts):
    precision, recall = (rouge_scores(texts, texts, measure=measure) for measure in ("precision", "recall"))
    assert np.array_equal(precision, recall.T) and 0 <= precision.min() <= precision.max() <= 1
    assert set(precision.diagonal()) <= {0, 1}
