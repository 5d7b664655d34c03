"""Every form of annotation gives the same steps, and what cannot be read is refused with its cause."""

import json
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import check_folder

from lap_nb.cli.main import main
from lap_nb.core.messages import LapError
from lap_nb.datasets.custom import read_custom
from lap_nb.datasets.table import read_table
from lap_nb.importing.writing import write_dataset

STEPS = [("-v 1", "cut bread", 1, 4.2), ("-v 1", "grüne soße", 4.2, 70), ("v2", "cut bread", 0, 3)]
VIDEOS = {video: [step[1:] for step in STEPS if step[0] == video] for video, *_ in STEPS}
SPLITS = {"-v 1": "train", "v2": "test"}


def table(header, row, separator=","):
    lines = [header.split(","), *(row(*step) for step in STEPS)]
    return "\n".join(separator.join(map(str, cells)) for cells in lines) + "\n"


def clock(seconds):
    return f"00:{seconds // 60:02.0f}:{seconds % 60:05.2f}"


def frames(steps):
    labels = ["background"] * 720
    for action, start, end in steps:
        labels[round(10 * start) : round(10 * end)] = [action] * round(10 * (end - start))
    return "\r\n".join(labels)


def elan(video, steps):
    slots = [time for _, *times in steps for time in times]
    order = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="ts{n}" TIME_VALUE="{t * 1000:.0f}"/>' for n, t in enumerate(slots)
    )
    value = (
        "<ANNOTATION><{0} ANNOTATION_ID='{1}' {2}><ANNOTATION_VALUE>{3}</ANNOTATION_VALUE></{0}></ANNOTATION>"
    )
    spans = [f"TIME_SLOT_REF1='ts{2 * n}' TIME_SLOT_REF2='ts{2 * n + 1}'" for n in range(len(steps))]
    talk = "".join(value.format("ALIGNABLE_ANNOTATION", f"a{n}", s, "hm") for n, s in enumerate(spans))
    named = [
        value.format("REF_ANNOTATION", f"b{n}", f"ANNOTATION_REF='a{n}'", s[0]) for n, s in enumerate(steps)
    ]
    return (
        f"<ANNOTATION_DOCUMENT><HEADER><MEDIA_DESCRIPTOR MEDIA_URL='file:///C:/{quote(video)}.mp4'/>"
        f"</HEADER><TIME_ORDER>{order}</TIME_ORDER><TIER TIER_ID='talk'>{talk}</TIER>"
        f"<TIER TIER_ID='steps' PARENT_REF='talk'>{''.join(named)}</TIER></ANNOTATION_DOCUMENT>"
    )


def label_studio(video, steps):
    results = [
        {"value": {"ranges": [{"start": round(10 * start) + 1, "end": 10 * end}], "timelinelabels": [action]}}
        for action, start, end in steps
    ]
    made = [{"result": results, "ground_truth": True}, {"result": results[:1]}]
    return {"data": {"video": f"/data/upload/1/0badc0de-{video}.mp4"}, "annotations": made}


def coin(video, steps):
    annotation = [{"label": action, "segment": [start, end]} for action, start, end in steps]
    return {"class": "Lunch", "subset": f"{SPLITS[video]}ing", "annotation": annotation}


EPIC = table(
    "video_id,start_timestamp,stop_timestamp,start_frame,stop_frame,narration,verb,noun",
    lambda v, a, s, e: (v, clock(s), clock(e), round(50 * s), round(50 * e), "free text", *a.split()),
)
BORIS = table(
    "Observation id,Description,Behavior,Behavior type,Start (s),Stop (s),Media file name",
    lambda v, a, s, e: ("o", "my kitchen", a, "STATE", f"{s:.3f}", f"{e:.3f}", rf"C:\films\{v}.mp4"),
    "\t",
)
COOK = table("recording_id,step_id,start_time,end_time,description", lambda v, a, s, e: (v, 1, s, e, a))
OWN = table("clip,what,from (ms),to (ms)", lambda v, a, s, e: (v, a, round(1000 * s), round(1000 * e)), ";")
OWN_COLUMNS = ["--columns", "video=clip", "action=what", "start=from (ms)", "end=to (ms)"]
FRAMES = {f"groundTruth/{video}.txt": frames(steps) for video, steps in VIDEOS.items()}
FRAMES |= {f"splits/{split}.split2.bundle": f"#bundle\n./gt/{video}.txt" for video, split in SPLITS.items()}
ELAN = {f"take {n}.eaf": elan(*video) for n, video in enumerate(VIDEOS.items())}
STUDIO = {"a.json": json.dumps([label_studio(*video) for video in VIDEOS.items()])}
COIN = {"a.json": json.dumps({"database": {video: coin(video, steps) for video, steps in VIDEOS.items()}})}
HEADER, *EPIC_ROWS = EPIC.splitlines()


def imported(folder, files, *flags):
    for name, text in files.items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(text.encode())
    return main(["import", str(folder / "source"), "--out", str(folder / "steps.csv"), *flags])


@pytest.mark.parametrize(
    ("files", "flags", "has_splits", "said"),
    [
        ({"a.csv": EPIC}, [], False, "action=verb+noun"),
        (
            {"a.csv": EPIC},
            ["--columns", "start=start_frame", "end=stop_frame", "--fps", "50"],
            False,
            "frame",
        ),
        (
            {"E_train.csv": "\n".join([HEADER, *EPIC_ROWS[:2]]), "E_test.csv": f"{HEADER}\n{EPIC_ROWS[2]}"},
            [],
            True,
            "1 train, 1 test",
        ),
        ({"a.tsv": BORIS + "o\t\tbang\tPOINT\t2\t2\tv2.mp4"}, [], False, "1 point events"),
        ({"a.tsv": BORIS.replace(".000", ",000").replace(".200", ",200")}, [], False, "as BORIS"),
        ({"a.csv": COOK + "v2,2,-1.0,-1.0,skip me"}, [], False, "1 skipped"),
        ({"a.txt": "My steps\n\n" + OWN}, [*OWN_COLUMNS, "--fps", "1000"], False, "nothing"),
        (FRAMES, ["--fps", "10", "--fold", "2"], True, "3 stretches of background"),
        (ELAN, ["--tier", "steps"], False, "3 in the tier 'talk'"),
        (STUDIO, ["--fps", "10"], False, "2 other annotations"),
        (COIN, [], True, "Tasks: 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_steps(files, flags, has_splits, said, tmp_path, capsys):
    assert imported(tmp_path, files, *flags) == 0
    assert said in capsys.readouterr().out
    rows, problems = read_table(tmp_path / "steps.csv")
    assert [(row.video, row.action, row.start, row.end) for row in rows] == STEPS and not problems
    assert all(row.split == SPLITS[row.video] * has_splits and not row.description for row in rows)


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        (FRAMES, [], "Give it with --fps"),
        (FRAMES, ["--fps", "10", "--fold", "3"], "no bundles for fold 3"),
        ({"v.txt": "a\n" * 9 + "\n" + "a\n" * 9}, ["--fps", "10"], "line 10: is empty"),
        ({"v.txt": "1-30 SIL\n31-90 pour\n"}, ["--fps", "10"], "begins '1-30 SIL"),
        (STUDIO, [], "Give it with --fps"),
        (ELAN, [], "'talk', 'steps'. Choose one with --tier"),
        (ELAN, ["--tier", "step"], "Did you mean 'steps'"),
        (ELAN, ["--tier", "steps", "--fps", "25"], "--fps does not apply"),
        ({"a.eaf": "<ANNOTATION_DOC"}, [], "not a readable ELAN file"),
        ({"a.csv": OWN}, [], "the columns 'clip', 'what'"),
        ({"a.csv": OWN}, OWN_COLUMNS, "Give --fps 1000"),
        ({"a.csv": EPIC}, ["--columns", "action=verbs"], "Did you mean 'verb'"),
        ({"a.csv": EPIC}, ["--columns", "start=start_frame"], "counts frames"),
        ({"a.csv": EPIC}, ["--fps", "50"], "holds times, not frames"),
        ({"a.csv": COOK + "v2,2,9,3,late"}, [], "row 5: the step ends at 3"),
        ({"a.csv": COOK + "v2,2,1,5,3,slipped"}, [], "row 5: has 6 cells"),
        ({"a.tsv": BORIS + "o\t\tcut\tSTATE\t2\t3\tD:\\v2.mp4"}, [], "would both be video"),
        (
            {"a.json": '{"database": {"v": {"annotations": [{"label": "x"}]}}}'},
            [],
            "video 'v': does not hold",
        ),
        ({"a.json": '{"clips": [{"at": 1}]}'}, [], "JSON with the keys 'clips', 'at'"),
        ({"a.xml": "<annotations><track/></annotations>"}, [], "lap_nb.write_dataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_and_writes_nothing(files, flags, message, tmp_path, capsys):
    assert imported(tmp_path, files, *flags) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "steps.csv").exists()


def test_import_never_overwrites(tmp_path):
    (tmp_path / "steps.csv").write_text("mine")
    assert imported(tmp_path, COIN) == 1 and (tmp_path / "steps.csv").read_text() == "mine"


def test_sentences_are_not_classes(tmp_path, capsys):
    steps = [{"segment": [n, n + 1], "sentence": f"add {n} eggs"} for n in range(30)]
    assert imported(tmp_path, {"a.json": json.dumps({"database": {"v": {"annotations": steps}}})}) == 0
    assert "30 of the 30 labels differ, so they are not classes" in capsys.readouterr().out


def test_a_description_that_actions_share_is_not_theirs(tmp_path):
    rows = ["a,cut,1,2,take 1", "a,fry,3,4,take 1", "b,cut,1,2,take 1", "b,fry,3,4,Fry it."]
    (tmp_path / "steps.csv").write_text("\n".join(["video,action,start,end,Description", *rows]))
    assert any("'take 1' is the same for 'cut' and 'fry'" in p.cause for p in check_folder(tmp_path))
    assert [action.description for action in read_custom(tmp_path).actions] == ["", "Fry it."]


def test_a_dataframe_with_a_tensor_and_a_path(tmp_path):
    steps = pd.DataFrame(STEPS, columns=["Video", "action", "start", "end"]).assign(
        task=[None, "=lunch", None]
    )
    np.save(tmp_path / "elsewhere.npy", np.full((4, 2), 7))
    features = {"-v 1.mp4": torch.ones(70, 2, dtype=torch.bfloat16), "v2": tmp_path / "elsewhere.npy"}
    first, second = read_custom(write_dataset(tmp_path / "mine", steps, features=features)).videos
    assert (first.name, first.task, first.steps[1].start) == ("-v 1", "=lunch", 4.2)
    assert (first.features()[0, 0], second.features()[0, 0]) == (1, 7)
    for folder, frame, media, message in [
        ("mine", steps, features, "never overwritten"),
        ("new", steps.drop(columns="end"), features, "need one column end"),
        ("new", steps.assign(Video="../v"), features, "outside the folder"),
        ("new", steps.assign(start=np.nan), features, "index 0: start is empty"),
        ("new", steps, {"other": np.ones((3, 2))}, "nothing for any video"),
        ("new", steps, {"v2": np.ones(3)}, r"features\['v2'\]: holds an array of shape"),
    ]:
        with pytest.raises(LapError, match=message):
            write_dataset(tmp_path / folder, frame, features=media)
    assert {path.name for path in tmp_path.iterdir()} == {"mine", "elsewhere.npy"}
