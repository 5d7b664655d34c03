"""A chapter survives being changed, runs the code on its own page, and has pictures that fill the column."""

import ast
import base64
import io
import json
import re

import pytest
from notebook_runner import CHAPTERS, NBS, execute, load
from PIL import Image

TRY = re.compile(r"^(\w+) = .+?  # Try (.+?)(?: or .+)?\.$", re.MULTILINE)
COLUMN = 800  # Pixels.


def name(path):
    return path.relative_to(NBS).as_posix()


def sources(notebook):
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def picture_widths(notebook):
    pictures = (
        output["data"]["image/png"] for output in outputs(notebook) if "image/png" in output.get("data", ())
    )
    return [Image.open(io.BytesIO(base64.b64decode("".join(picture)))).width for picture in pictures]


def shown(notebook):
    """All that a reader sees, but for progress reports, which come and go with the cache."""
    return [
        output.get("data") or output["text"] for output in outputs(notebook) if output.get("name") != "stderr"
    ]


@pytest.mark.parametrize("path", CHAPTERS, ids=name)
def test_a_chapter_follows_its_named_value(path, notebook_cache, tmp_path):
    as_written, changed = load(path), load(path)
    assert len(TRY.findall("\n".join(sources(changed)))) == 1
    for cell in changed.cells:
        cell.source = TRY.sub(r"\1 = \2", cell.source)
    for notebook in (as_written, changed):
        execute(notebook, tmp_path)
    assert json.dumps(shown(changed)) != json.dumps(shown(as_written))
    assert all(width >= COLUMN for width in picture_widths(as_written))


def unused_exports(cells):
    """What the exported `cells` define and no other cell leads to."""
    uses, reached = {}, set()
    for cell in cells:
        for node in ast.parse(cell).body:
            names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            if "#| export" not in cell:
                reached |= names
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                uses[node.name] = names
    while more := {used for known in reached for used in uses.get(known, ())} - reached:
        reached |= more
    return sorted({*uses} - reached)


def test_an_example_that_names_a_method_leaves_its_class_unused():
    exported = "#| export\ndef score(): ...\nclass Probe:\n    scores = score"
    assert unused_exports([exported, "fit('probe')"]) == ["Probe", "score"]
    assert unused_exports([exported, "fit(Probe)"]) == []


@pytest.mark.parametrize("path", CHAPTERS, ids=name)
def test_the_examples_run_the_code_on_their_page(path):
    assert unused_exports(sources(load(path))) == []


def test_stored_pictures_fill_the_column_and_need_no_trust():
    paths = [*NBS.glob("*.ipynb"), *CHAPTERS, *NBS.glob("analysis/*.ipynb")]
    assert [name(path) for path in paths if min(picture_widths(load(path)), default=COLUMN) < COLUMN] == []
    for path in NBS.rglob("[!.]*.ipynb"):
        for kinds in (output.get("data", {}) for output in outputs(load(path))):
            assert "image/png" in kinds or "<svg" not in json.dumps(kinds), name(path)


def test_nothing_shows_a_word_of_our_own_making():
    ours = re.compile(
        r"(?<![\w.])(glimpses?|rivals?|departures?|advisers?|givens|lineups?|exhibits?)\b", re.I
    )
    texts = {name(path): [cell.source for cell in load(path).cells] for path in NBS.rglob("[!.]*.ipynb")}
    texts |= {path.name: [path.read_text(encoding="utf-8")] for path in NBS.parent.glob("docs/*.md")}
    assert {where: found for where, text in texts.items() if (found := ours.findall("\n".join(text)))} == {}
