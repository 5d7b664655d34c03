"""The paper's own models, as small random checkpoints in the published layouts, through `lap-nb run`."""

import pytest
from published_models import write_lavila, write_llava, write_milnce

import lap_nb
from lap_nb.cli.main import main
from lap_nb.core.weights import load_tensors
from lap_nb.demo.videos import DEMO_ACTIONS
from lap_nb.lap.matcher.matchers import rouge_scores

QUICK = (
    "demo_videos=3 frame_size=32 captioner_steps=2 captioner_batch=3 captions=2"
    " planner_steps=2 planner_width=32"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    write_lavila(folder / "narrator.pth")
    write_milnce(folder / "milnce", texts=[action.description for action in DEMO_ACTIONS])
    write_llava(folder / "llava")
    return folder


def run_demo(folder, out, *arguments):
    common = [
        "--dataset",
        "demo",
        "--cache",
        str(folder / "cache"),
        "--text-encoder",
        f"milnce:{folder}/milnce",
    ]
    assert main(["run", *common, "--out", str(out), *arguments, "--set", *QUICK.split()]) == 0
    return lap_nb.open_run(out)


def test_the_narrator_under_the_paper_preset(folder, tmp_path, capsys):
    run = run_demo(folder, tmp_path, "--preset", "paper", "--captioner", f"lavila:{folder}/narrator.pth")
    swapped = {swap.split(":")[0] for swap in run.metrics["swaps"]}
    assert swapped == {
        "schedules",
        "captioner_steps",
        "captioner_batch",
        "captions",
        "planner_steps",
        "planner_width",
        "wording",
        "adversarial sign",
        "scheduled sampling",
        "narrator",
        "conditions",
        *("pooler", "weight decay", "planner's weight decay", "sampling", "draws", "length", "planner_input"),
    }
    assert "not the paper's exact configuration" in capsys.readouterr().err
    assert not (folder / "cache" / "frames").exists(), "The narrator reads pixels"
    clip = next((folder / "cache").rglob("*.mp4"))
    assert [len(captions) for captions in lap_nb.plan(run, clip, clip).captions] == [2, 2]


def test_a_video_llm_feeds_the_same_matching_and_planning(folder, tmp_path):
    run = run_demo(folder, tmp_path, "--preset", "smoke", "--captioner", f"hub:{folder}/llava")
    descriptions = [action["description"] for action in run.actions]
    best = [rouge_scores(clip["texts"], descriptions).max() for pair in run.captions for clip in pair]
    assert best == pytest.approx(
        [score for record in run.predictions for score in record["scores"]], abs=1e-5
    )
    assert [end < 0 for record in run.predictions for end in record["recognised"]] == [b < 0.5 for b in best]
    assert any("lora_" in name for name in load_tensors(run.folder / "model/captioner/weights.safetensors"))


def test_s3d_features_condition_the_planner(folder, tmp_path):
    encoder = ["--frame-encoder", f"milnce:{folder}/milnce"]
    run = run_demo(folder, tmp_path, "--preset", "smoke", "--method", "lap-vo", *encoder)
    assert run.metrics["observations"]["source"] == "videos"
    assert not any(swap.startswith("frame_encoder") for swap in run.metrics["swaps"])
