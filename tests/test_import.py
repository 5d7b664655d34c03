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
from lap_nb.importing.from_python import write_dataset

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
        (FRAMES, ["--fps", "10", "--fold", "2"], True, "3 stretches of 'background'"),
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
        (FRAMES, ["--fps", "10", "--fold", "3"], "no lists for fold 3"),
        ({"v.txt": "a\n" * 9 + "\n" + "a\n" * 9}, ["--fps", "10"], "line 10: is empty"),
        ({"v.txt": "1-30 SIL\n31-90 pour\n"}, ["--fps", "10"], "begins '1-30 SIL"),
        (STUDIO, [], "Give it with --fps"),
        (ELAN, [], "'talk', 'steps'. Choose one with --tier"),
        (ELAN, ["--tier", "step"], "Did you mean 'steps'"),
        (ELAN, ["--tier", "steps", "--fps", "25"], "--fps does not apply"),
        ({"a.eaf": "<ANNOTATION_DOC"}, [], "not a readable ELAN file"),
        ({"a.csv": OWN}, [], "the columns 'clip', 'what'"),
        ({"a.csv": OWN}, [*OWN_COLUMNS, "--fps", "25"], "hold times, not frames"),
        ({"a.csv": EPIC}, ["--columns", "action=verbs"], "Did you mean 'verb'"),
        ({"a.csv": EPIC}, ["--columns", "start=start_frame"], "counts frames"),
        ({"a.csv": EPIC}, ["--fps", "50"], "is not a frame number"),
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


BORIS_QUEUED = "Observation id,Start time,Source,Time offset (s),Media duration (s),"
BORIS_QUEUED += "Behavior,Modifier #1,Start (s),Stop (s)"
QUEUE = "o,9:00,player #1:/v/a.mp4;/v/b.mp4|player #2:/v/side.mp4,5,20.000;90.000|99.000"
HEADER = "video,action,start,end"
BOTH = [("a", "cut leek", 1, 3), ("b", "stir", 2, 6)]


def segments(scale, **fields):
    steps = {video: [("NA", 0, start), (action, start, end)] for video, action, start, end in BOTH}
    records = {
        video: {"annotation": [{"label": a, "segment": [scale * s, scale * e]} for a, s, e in some], **fields}
        for video, some in steps.items()
    }
    return {"a.json": json.dumps({"database": records})}


def timeline(video, action, start, end, fps):
    ranges = [{"start": start * fps + 1, "end": end * fps}]
    results = [{"value": {"timelinelabels": [action], **more}} for more in ({"ranges": ranges}, {})]
    return {"data": {"video": f"/v/{video}.mp4", "fps": fps}, "annotations": [{"result": results}]}


RATES = {"a.json": json.dumps([timeline(*step, fps) for step, fps in zip(BOTH, (30, 60), strict=True)])}
NUMBERED = {"groundTruth/a.txt": "0\n1\n1\n0\n", "groundTruth/b.txt": "0\n0\n2\n2\n2\n2\n"}
NAMED = NUMBERED | {"mapping.txt": "0 action_start\n1 cut leek\n2 stir\n"}
BY_NUMBERS = "--columns video=1 action=2 start=3 end=4"
BY_FRAMES = "--columns video=v action=a start=start_frame end=end_frame"
CLASSES = "video_id,start_timestamp,stop_timestamp,verb,verb_class,noun,noun_class"


def import_files(folder, files, flags, capsys):
    for name, text in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_text(text)
    status = main(["import", str(folder / "in"), "--out", str(folder / "steps.csv"), *flags.split()])
    said = "".join(capsys.readouterr())
    assert (folder / "steps.csv").exists() == (status == 0)
    return [] if status else read_table(folder / "steps.csv")[0], said


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({"e.csv": f"{BORIS_QUEUED}\n{QUEUE},cut,leek,6.000,8.000\n{QUEUE},stir,None,27.000,31.000"}, ""),
        (
            {"a.csv": "30,90,cut,leek", "b.csv": "Soup\n60;180;stir;"},
            "--columns start=1 end=2 action=3+4 --fps 30",
        ),
        ({"a.csv": "label,start,end\ncut leek,1,3", "b.csv": "label,start,end\nstir,2,6"}, ""),
        ({"t.csv": "video,action,startMs,endMs\na,cut leek,1000,3000\nb,stir,2000,6000"}, ""),
        ({"t.csv": "VIDEO,ACTION,STARTMS,ENDMS\na,cut leek,1000,3000\nb,stir,2000,6000"}, "--fps 1000"),
        ({"t.csv": f"{HEADER}\na,cut leek,1,3\na,Idle,3,4\nb,N/A,0,2\nb,stir,2,6"}, "--skip idle"),
        (
            {"t.csv": "video,action,f,g,fps\na,cut leek,30,90,30\nb,stir,60,180,30"},
            "--columns start=f end=g --fps 30",
        ),
        ({"t.csv": "v,a,start frame,end frame,fps\na,cut leek,30,90,30\nb,stir,120,360,60"}, BY_FRAMES),
        ({"t.csv": "v,a,startMs,endMs\na,cut leek,1000,3000\nb,stir,2000,6000"}, BY_NUMBERS),
        ({"t.csv": "v,a,from ss.msec,to ss.msec\na,cut leek,1.000,3.000\nb,stir,2.000,6.000"}, BY_NUMBERS),
        (NAMED | {"groundTruth/a.txt": "label\n0\n1\n1\n0\n"}, "--fps 1"),
        (segments(25), "--fps 25"),
        (segments(1, duration=7), ""),
        (RATES, ""),
        (NAMED, "--fps 1"),
    ],
)
def test_what_could_be_misread_is_read_rightly(tmp_path, capsys, files, flags):
    rows, said = import_files(tmp_path, files, flags, capsys)
    assert [(row.video, row.action, row.start, row.end) for row in rows] == BOTH, said
    assert "'cut leek' (1)" in said and "Times: 1 to 6 seconds" in said


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"a.csv": "30,90,cut,leek"}, "", "--columns start=1"),
        ({"t.csv": f"{HEADER}\na,cut,30,90\na,stir,90,400"}, "", "whole numbers with no unit"),
        ({"t.csv": f"{HEADER},label\na,cut,1,2,x"}, "", "each could be the action"),
        ({"t.csv": "clip,action,start,end\na,cut,1,9\nb,cut,2,8"}, "", "no column for the video"),
        ({"t.csv": f"{HEADER}\na,cut,1,2"}, "--skip idle", "not a label"),
        ({"train/t.csv": f"{HEADER}\na,cut,1,2", "test/t.csv": f"{HEADER}\na,stir,1,2"}, "", "and so has"),
        ({"train.csv": f"{HEADER}\na,cut,1,2", "eval.csv": f"{HEADER}\nb,cut,1,2"}, "", "is in no split"),
        (
            {"e.csv": "Observation id,Media file,Behavior,Start s,Stop s\no,a,cut,1,2\no,b,cut,7,8"},
            "",
            "BORIS 8",
        ),
        ({"t.csv": "video,action,start,end,fps\na,cut,5,9,60"}, "--fps 25", "has 60 frames a second"),
        (segments(5, fps=5), "", "whole numbers with no unit"),
        (segments(25), "", "whole numbers with no unit"),
        (segments(25, duration=7), "", "a duration of 7"),
        (segments(1, duration=7), "--fps 25", "seem to be seconds"),
        (RATES, "--fps 30", "has 60 frames a second"),
        (NUMBERED, "--fps 1", "no mapping.txt names"),
        (NAMED | {"splits/train.txt": "a", "splits/held_out.txt": "b"}, "--fps 1", "does not say which"),
        (NAMED | {"splits/train.txt": "x", "splits/test.txt": "y"}, "--fps 1", "lists none of the videos"),
    ],
)
def test_what_has_two_readings_is_asked_about(tmp_path, capsys, files, flags, message):
    rows, said = import_files(tmp_path, files, flags, capsys)
    assert not rows and message in said


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({"dev.csv": f"{HEADER}\na,cut,1,2", "test.csv": f"{HEADER}\nb,cut,1,2"}, ""),
        ({"t.csv": f"{HEADER},partition\na,cut,1,2,dev\nb,cut,1,2,test"}, ""),
        ({"t.csv": f"{HEADER}\na,cut,1,2\nb,cut,1,2", "Splits/val.txt": "a", "Splits/test.txt": "b"}, ""),
        ({"val/labels/a.csv": "1,2,cut", "test/labels/b.csv": "1,2,cut"}, "--columns start=1 end=2 action=3"),
        ({"Validation/t.csv": f"{HEADER}\na,cut,1,2", "Test/t.csv": f"{HEADER}\nb,cut,1,2"}, ""),
        (NAMED | {"splits/valid.bundle": "a.txt", "splits/test.bundle": "./groundTruth/b.txt"}, "--fps 1"),
        (
            NAMED
            | {
                "splits/Split_1/train.txt": "a\nb",
                "splits/Split_2/val.txt": "a",
                "splits/Split_2/test.txt": "b",
            },
            "--fps 1 --fold 2",
        ),
    ],
)
def test_an_official_split_is_kept(tmp_path, capsys, files, flags):
    rows, said = import_files(tmp_path, files, flags, capsys)
    assert {row.video: row.split for row in rows} == {"a": "val", "b": "test"}, said


def test_epic_kitchens_gives_its_classes_one_name_in_all_files(tmp_path, capsys):
    files = {
        "train.csv": f"{CLASSES}\na,0:01,0:02,take,0,cup,3\na,0:03,0:04,take,0,cup,3\n"
        "a,0:05,0:06,wash,2,mug,3",
        "test.csv": f"{CLASSES}\nb,0:01,0:02,grab,0,mug,3",
    }
    rows, _ = import_files(tmp_path, files, "", capsys)
    assert [row.action for row in rows] == ["take cup", "take cup", "wash cup", "take cup"]


def test_elan_labels_take_the_times_of_what_they_refer_to(tmp_path, capsys):
    def tier(name, *parents):
        labels = (
            f'<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="{name}{n}" ANNOTATION_REF="{parent}">'
            f"<ANNOTATION_VALUE>{name}</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>"
            for n, parent in enumerate(parents, 1)
        )
        return f'<TIER TIER_ID="{name}" LINGUISTIC_TYPE_REF="ref">{"".join(labels)}</TIER>'

    recording = elan("a", [("x", 2, 9)])
    tiers = tier("verb", "a0") + tier("gloss", "verb1") + tier("half", "a0", "a0") + tier("note", "half1")
    files = {"a.eaf": recording.replace("</TIER>", f"</TIER>{tiers}", 1)}
    assert "no times of its own" in import_files(tmp_path, files, "--tier note", capsys)[1]
    (row,), _ = import_files(tmp_path, files, "--tier gloss", capsys)
    assert (row.action, row.start, row.end) == ("gloss", 2, 9)
