"""Other codebases' predictions get the same figures, and a file that would mislead is refused."""

import json

import pytest

from lap_nb.cli.main import main
from lap_nb.core.messages import LapError
from lap_nb.foreign.predictions import score
from lap_nb.runs.run_folder import open_run

WINDOWS = [("a", [0, 1, 2], [0, 1, 2]), ("a", [1, 2, 3], [1, 3, 2]), ("b", [0, 1, 2], [0, 1, 3])]
OURS = [{"video": v, "first_step": truth[0], "truth": truth, "plan": plan} for v, truth, plan in WINDOWS]
KEPP = [
    {"id": {"feature": f"/theirs/{v}.npy", "legal_range": [[a, a + 1, a] for a in truth], "pred_list": plan}}
    for v, truth, plan in WINDOWS
]
VITERBI = {str(number): {"pred": plan, "true": truth} for number, (_, truth, plan) in enumerate(WINDOWS)}
CEFITO = [
    {"video_id": v, "task": 0, "ground_truth_task": 0, "ground_truth": truth, "ground_truth_names": None}
    | {
        "plans": [
            {"actions": one, "names": None, "energy": rank} for rank, one in enumerate([plan, [3, 3, 3]])
        ]
    }
    for v, truth, plan in WINDOWS
]


def lines(records):
    return "\n".join(map(json.dumps, records))


@pytest.fixture
def data(tmp_path):
    videos = {"a": ("test", 4), "b": ("test", 3), "c": ("train", 4)}
    rows = [f"{v},do {n},{n},{n + 1},{split}" for v, (split, count) in videos.items() for n in range(count)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/steps.csv").write_text("\n".join(["video,action,start,end,split", *rows]))
    return {"dataset": "custom", "data": tmp_path / "data"}


@pytest.mark.parametrize(
    "text",
    [
        lines(OURS),
        json.dumps(OURS),
        json.dumps(KEPP),
        json.dumps(KEPP[::-1]),
        json.dumps(VITERBI, indent=4),
        json.dumps(CEFITO, indent=2),
    ],
    ids=["lines", "list", "kepp", "shuffled kepp", "viterbiplannet", "cefito"],
)
def test_every_form_scores_the_same_alone_and_against_the_dataset(text, data, tmp_path):
    (path := tmp_path / "theirs.json").write_text(text, "utf-16")
    for metrics in (score(path), score(path, **data, out=tmp_path / "run")):
        assert (metrics["sr"], metrics["macc"]) == pytest.approx((100 / 3, 600 / 9))
    kept = [{name: record[name] for name in OURS[0]} for record in open_run(tmp_path / "run").predictions]
    assert sorted(kept, key=str) == OURS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines([*OURS, OURS[1], OURS[1]]), "line 4: .*video 'a' with first_step 1 appears 3 times"),
        (json.dumps([*KEPP, KEPP[0]]), "entry 4: .*video 'a' .* appears 2 times"),
        (lines([OURS[0], OURS[1] | {"recognised": [1]}]), "line 2: has no valid 'recognised'"),
        (lines([OURS[0] | {"alternatives": [{"plan": [1]}]}]), "line 1: does not have 3 actions"),
        (lines([OURS[0], OURS[1] | {"plan": []}]), "line 2: does not have 3 actions"),
        (json.dumps([{"id": {"vid": "a", "legal_range": [[0, 1, 2]]}}]), "entry 1: .*'pred_list' is missing"),
        ("[]", "holds no predictions"),
    ],
    ids=lambda value: "" if value[0] in "[{" else value,
)
def test_a_misleading_file_is_refused(text, message, tmp_path):
    (tmp_path / "theirs.json").write_text(text)
    with pytest.raises(LapError, match=message):
        score(tmp_path / "theirs.json")


def test_scored_predictions_become_a_run_once(tmp_path):
    (tmp_path / "theirs.json").write_text(json.dumps(KEPP))
    command = ["score", str(tmp_path / "theirs.json"), "--out", str(tmp_path / "run")]
    assert main([*command, "--name", "KEPP", "--seed", "2", "--uses-test-labels"]) == 0
    run = open_run(tmp_path / "run")
    assert run.title == "KEPP (uses test labels) on unknown, T=3, 3 test windows"
    assert run.metrics["settings"]["seed"] == 2 and "predicted elsewhere" in repr(run)
    assert main(command) == 1 and open_run(tmp_path / "run").metrics == run.metrics


def test_pdpps_metrics_are_scored_only_from_draws(data, tmp_path):
    drawn = [
        r | {"probability": 0.5, "alternatives": [{"plan": [3, 3, 3], "probability": 0.5}]} for r in OURS
    ]
    (path := tmp_path / "theirs.json").write_text(json.dumps(drawn))
    assert "mode_precision" not in score(path, **data)
    assert score(path, draws=1500, **data)["mode_precision"] == pytest.approx(50 / 3)
    path.write_text(json.dumps(CEFITO))
    with pytest.raises(LapError, match="lacks the probabilities"):
        score(path, draws=1500, **data)
