"""The custom dataset: any honest spelling of a table reads the same, and the rest is refused by row."""

import csv
import datetime
import io
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import check_folder

from lap_nb.core.messages import LapError
from lap_nb.datasets.custom import read_custom
from lap_nb.datasets.sheets import MAX_BYTES, MAX_ROWS
from lap_nb.datasets.table import read_table
from lap_nb.problem.dataset import Step
from lap_nb.video.decoding import write_video

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
HEADER = "video,action,start,end"
WESTERN = ["stir", "add salt, then pepper", 'say "when"', "crème; brûlée", "gießen", "NA", "7", "l’œuf"]
OTHER = ["мешать", "混ぜる", "حرّك", "हिलाना", "젓다", "می\u200cخورم"]


def clock(hundredths, style):
    minutes, rest = divmod(hundredths, 6000)
    seconds = f"{rest // 100:02}.{rest % 100:02}"
    return {
        "seconds": f"{hundredths / 100:.2f}".removesuffix(".00"),
        "mm:ss": f"{minutes}:{seconds}",
        "hh:mm:ss": f"{minutes // 60:02}:{minutes % 60:02}:{seconds}",
    }[style]


@st.composite
def tables(draw):
    """Steps, and the bytes of one way to save them."""
    encoding = draw(
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "xlsx"])
    )
    actions = st.sampled_from(WESTERN if encoding == "cp1252" else WESTERN + OTHER)
    step = st.tuples(
        st.sampled_from(["a", "007", "clip.2", "día 1"]),
        st.integers(0, 500_000),
        st.integers(0, 9000),
        actions,
    )
    steps = draw(
        st.lists(step.map(lambda s: (s[0], s[1], s[1] + s[2], s[3])), min_size=1, max_size=8, unique=True)
    )
    separator, mark = draw(st.sampled_from(",;\t")), draw(st.sampled_from(".,"))
    style = draw(st.sampled_from(["seconds", "mm:ss", "hh:mm:ss"]))
    case, order = draw(st.sampled_from([str.lower, str.upper, str.title])), draw(st.permutations(range(5)))
    form = "NFC" if encoding == "cp1252" else draw(st.sampled_from(["NFC", "NFD"]))

    rows = [[f" {case(name)} " for name in ("video", "start", "end", "action", "notes")]]
    for video, start, end, action in steps:
        times = [clock(time, style).replace(".", mark) for time in (start, end)]
        name = video + draw(st.sampled_from(["", ".mp4", ".MOV"]))
        rows.append([name, *times, unicodedata.normalize(form, action), "x"])
        rows += draw(st.sampled_from([[], [[""] * 5]]))
    rows = [[row[index] for index in order] for row in rows]
    rows = draw(st.sampled_from([[], [["Steps, video 1; by me"], []]])) + rows
    if encoding == "xlsx":
        book, saved = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        book.save(saved)
        return steps, saved.getvalue()
    text, ending = io.StringIO(), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    return steps, text.getvalue().encode(encoding)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return tmp_path_factory.mktemp("table") / "steps.csv"


@seeded
@given(tables())
def test_every_spelling_gives_the_same_steps(table, example):
    steps, content = example
    table.write_bytes(content)
    rows, problems = read_table(table)
    assert not [problem for problem in problems if problem.is_error]
    expected = sorted((video, start / 100, end / 100, action) for video, start, end, action in steps)
    found = [(row.video, row.start, row.end, row.action) for row in rows]
    # A few accented letters are too little to tell one code page from the next.
    is_code_page = not content.startswith((b"PK", b"\xff\xfe", b"\xfe\xff")) and "\ufffd" in content.decode(
        errors="replace"
    )
    cells = slice(1, 3) if is_code_page else slice(4)
    assert sorted(step[cells] for step in found) == sorted(step[cells] for step in expected)


@seeded
@given(tables(), st.integers(0, 10**6), st.integers(0, 40), st.binary(max_size=6))
def test_damage_gives_problems_and_never_a_crash(table, example, place, cut, junk):
    content = example[1]
    place %= len(content)
    table.write_bytes(content[:place] + junk + content[place + cut :])
    assert all("\n" not in str(problem) for problem in check_folder(table.parent))


@seeded
@given(st.lists(st.integers(0, 80_000), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_three_digits_after_a_mark_are_right_or_refused(table, numbers, german, are_milliseconds):
    """Grouped whole seconds, or three decimals, as each country's spreadsheet writes them."""
    values = [number / 1000 if are_milliseconds else number for number in numbers]
    texts = [f"{value:,.3f}" if are_milliseconds else f"{value:,}" for value in values]
    texts = [text.translate(str.maketrans(",.", ".,")) if german else text for text in texts]
    cells = [HEADER.split(","), *([f"v{n}", "x", f'"{text}"', f'"{text}"'] for n, text in enumerate(texts))]
    table.write_text("\n".join((";" if german else ",").join(row) for row in cells))
    rows, problems = read_table(table)
    assert all(row.start == values[int(row.video[1:])] for row in rows)
    assert len(rows) + len({problem.row for problem in problems if "could be" in problem.cause}) == len(
        values
    )


@settings(seeded, max_examples=20)
@given(
    st.permutations(
        [f"v{n},{action},{start},9,task {n % 2}" for n in range(10) for start, action in enumerate("ba")]
    )
)
def test_row_order_changes_neither_ids_nor_the_split(table, lines):
    table.write_text("\n".join([f"{HEADER},task", *lines]))
    shuffled = read_custom(table.parent)
    table.write_text("\n".join([f"{HEADER},task", *sorted(lines)]))
    assert read_custom(table.parent) == shuffled != read_custom(table.parent, split_seed=1)
    assert repr(shuffled) == "custom: 2 actions; videos: 7 train, 1 val, 2 test"
    assert shuffled.videos[0].steps == (Step(1, 0, 9), Step(0, 1, 9))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b,stir,5,2", "before its start"),
        ("b,stir,-1,2", "is negative"),
        ("b,stir,1,5,7", "5 cells under 4"),
        ('b,stir,1,"1,250"', "could be 1.250 or 1250"),
        ("b,stir,1,90000", "24 hours"),
        (",stir,1,2", "video is empty"),
        ("b,#N/A,1,2", "spreadsheet error"),
        ("b,Stir.,1,2", "is spelt 'stir'"),
        ("b," + "x" * 2001 + ",1,2", "2,000 characters"),
        ("../b,stir,1,2", "outside the folder"),
        ("x/../../b,stir,1,2", "outside the folder"),
        ("/data/b.mp4,stir,1,2", "outside the folder"),
        (r"C:\data\b.mp4,stir,1,2", "outside the folder"),
        ('b,"stir,1,2\nb,stir,3,4', "unclosed quote"),
    ],
)
def test_a_bad_row_is_refused_by_number(tmp_path, line, cause):
    (tmp_path / "steps.csv").write_text(f"{HEADER}\na,stir,1,2\n\n{line}\n")
    with pytest.raises(LapError, match=f"steps.csv.*row 4.*{cause}.*lap-nb check"):
        read_custom(tmp_path)


def test_a_workbooks_times_are_read_as_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(HEADER.split(","))
    ends = {
        "h:mm": datetime.time(1, 30),
        "[h]:mm": datetime.timedelta(hours=25, minutes=5),
        "h:mm:ss": datetime.time(0, 1, 30),
        "mm:ss.0": datetime.time(0, 1, 30, 500_000),
        "0.000": 1.25,
        "[h]:mm:ss": datetime.timedelta(hours=25, minutes=30),
        "d-mmm": datetime.datetime(2024, 5, 1),
    }
    for row, (shown, end) in enumerate(ends.items(), start=2):
        book.active.append([row, "stir", 0, end])
        book.active.cell(row, 1).number_format, book.active.cell(row, 4).number_format = "000", shown
    book.save(tmp_path / "steps.xlsx")
    rows, problems = read_table(tmp_path / "steps.xlsx")
    assert {row.video: row.end for row in rows} == {
        "002": 90,
        "003": 1505,
        "004": 90,
        "005": 90.5,
        "006": 1.25,
    }
    assert [(problem.row, problem.is_error) for problem in problems] == [(7, True), (8, True)]


def test_limits(tmp_path):
    path = tmp_path / "steps.csv"
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 10**6)
    assert "limit is 50 MB" in check_folder(tmp_path)[0].cause
    path.write_text(f"{HEADER}\n" + "a,b,1,2\n" * (MAX_ROWS + 101))
    assert "limit is 200,000" in check_folder(tmp_path)[0].cause
    path.write_text("\n".join([HEADER, *(f"a,do {n},1,2" for n in range(10_001))]))
    assert "limit is 10,000" in check_folder(tmp_path)[0].cause
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(MAX_BYTES + 10**6))
    assert "limit is 50 MB" in check_folder(tmp_path)[0].cause


def test_check_lists_every_problem_with_features(tmp_path):
    (tmp_path / "features").mkdir()
    arrays = {
        "a": np.ones((20, 4)),
        "b": np.zeros((20, 4)),
        "wide": np.ones((20, 5)),
        "Gone": np.ones((9, 4)),
    }
    for name, array in (arrays | {"nan": np.full((20, 4), np.nan)}).items():
        np.save(tmp_path / "features" / name, array)
    lines = [
        "a,stir,1,21,train",
        "a,stir,9,3,train",
        "a,stir,15,22,train",
        "a,stir,5,6,test",
        "b,fry,1,2,test",
    ]
    lines += ["gone,stir,1,2,train", "wide,stir,1,2,train", "nan,stir,1,2,", "b,fry,1,2,test"]
    (tmp_path / "steps.csv").write_text("\n".join([f"{HEADER},split,descriptions", *lines]))
    expected = [
        ("steps.csv", 1, False, "'descriptions' is ignored"),
        ("steps.csv", 3, True, "before its start"),
        ("steps.csv", 4, True, "past the end of 'a.npy'"),
        ("steps.csv", 5, True, "two splits"),
        ("steps.csv", 6, False, "never seen in training"),
        ("steps.csv", 7, False, "Did you mean 'Gone.npy'"),
        ("steps.csv", 9, True, "has no split"),
        ("steps.csv", 10, False, "repeats row 6"),
        ("nan.npy", 0, True, "NaN"),
        ("wide.npy", 0, True, "is 5 wide"),
    ]
    for problem, (*where, words) in zip(check_folder(tmp_path), expected, strict=True):
        assert [problem.file.name, problem.row, problem.is_error] == where and words in str(problem)
    with pytest.raises(LapError, match=r"row 3.*lap-nb check.*all 6 errors"):
        read_custom(tmp_path)


def test_a_folder_of_videos(tmp_path, capsys):
    files = ["a.MP4", "day 1/b.mkv", unicodedata.normalize("NFD", "é.mov"), "d.avi"]
    for name in files:
        write_video(tmp_path / "videos" / name, np.zeros((10, 16, 16, 3), np.uint8), rate=1)
    lines = ["a.mp4,stir,1,4,Train", r"day 1\b,stir,1,4,validation", "é,fry,1,4,test", "d,stir,1,4,test"]
    (tmp_path / "Steps.TSV").write_text("\n".join([f"{HEADER},split", *lines]).replace(",", "\t"), "utf-8")
    broken = tmp_path / "videos/d.avi"
    broken.write_bytes(b"<html>")
    with pytest.raises(LapError, match=r"d\.avi: is not a readable video"):
        read_custom(tmp_path)

    broken.unlink()
    dataset = read_custom(tmp_path)
    assert [video.video_file for video in dataset.videos] == [
        tmp_path / "videos" / name for name in files[:3]
    ]
    assert [video.split for video in dataset.videos] == ["train", "val", "test"]
    assert dataset.notes["left_out"] == {"missing video file": ["d"]}
    assert dataset.notes["unseen_test_actions"] == ["fry"]
    assert "leaving out 1 of 4 videos" in capsys.readouterr().err

    (tmp_path / "videos/a.webm").write_bytes(b"")
    assert any("could both be video 'a'" in problem.cause for problem in check_folder(tmp_path))


def test_folders_that_hold_no_dataset(tmp_path):
    assert "is not a folder" in check_folder(tmp_path / "absent")[0].cause
    assert "has no steps.csv" in check_folder(tmp_path)[0].cause
    (tmp_path / "steps.csv").write_text(f"{HEADER}\na,stir,1,2\n")
    assert any("has no usable" in problem.cause for problem in check_folder(tmp_path))
    (tmp_path / "features").mkdir()
    np.save(tmp_path / "features/other.npy", np.ones((3, 3)))
    assert any("has no file for any video" in problem.cause for problem in check_folder(tmp_path))


def test_check_decodes_the_seconds_that_a_run_will_read(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8)
    for name, pictures in (("a", frames), ("b", frames[::-1])):
        write_video(tmp_path / f"videos/{name}.mp4", pictures, rate=2)
    (tmp_path / "steps.csv").write_text(f"{HEADER},split\na,stir,12,17,train\nb,stir,12,17,test\n")
    assert check_folder(tmp_path) == []
    content = bytearray((tmp_path / "videos/a.mp4").read_bytes())
    fifth = len(content) // 5
    content[2 * fifth : 3 * fifth] = b"\xff" * fifth
    (tmp_path / "videos/a.mp4").write_bytes(content)
    assert [(problem.file.name, problem.is_error) for problem in check_folder(tmp_path)] == [("a.mp4", True)]
