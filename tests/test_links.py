"""The notebooks and the manual read well without a kernel: links lead somewhere, and outputs are clean."""

import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from lap_nb.jupyter.notebooks import copy_notebooks

ROOT = Path(__file__).parents[1]
MATHS = re.compile(r"\$\$.*?\$\$|(?<!\\)\$[^$\n]+\$", re.DOTALL)


def pages(*folders):
    found = [(folder, path) for folder in folders for path in folder.rglob("*.*")]
    visible = (path for folder, path in found if "/." not in f"/{path.relative_to(folder).as_posix()}")
    return sorted(path for path in visible if path.suffix in (".md", ".ipynb"))


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


@cache
def tokens(path):
    if path.suffix == ".md":
        texts = [path.read_text(encoding="utf-8")]
    else:
        texts = ["".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "markdown"]
    return [token for text in texts for token in MarkdownIt().enable("table").parse(MATHS.sub("", text))]


def addresses(path):
    inline = (child for token in tokens(path) for child in token.children or ())
    return [address for token in inline if (address := token.attrGet("href") or token.attrGet("src"))]


def slug(heading):
    """A heading's anchor on GitHub. JupyterLab's keeps case and punctuation."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def anchors(path):
    parts = tokens(path)
    return {slug(parts[n + 1].content) for n, token in enumerate(parts) if token.type == "heading_open"}


def broken_links(paths, root):
    """Links that lead nowhere, or out of the folder `root` that JupyterLab serves."""
    for path in paths:
        for link in (link for link in map(urlsplit, addresses(path)) if not link.scheme):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            found = target.exists() and target.is_relative_to(root)
            if not found or (link.fragment and slug(unquote(link.fragment)) not in anchors(target)):
                yield f"{path.relative_to(root).as_posix()}: {link.geturl()}"


def test_broken_links_are_found(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`\n[1](#a-b) [2](a.md#c) [3](b.md) [4](..) `[5](c.md)` $[6](d)$")
    assert list(broken_links([tmp_path / "a.md"], tmp_path)) == ["a.md: a.md#c", "a.md: b.md", "a.md: .."]


def test_every_link_in_the_repository():
    paths = [ROOT / "README.md", *pages(ROOT / "nbs", ROOT / "docs", ROOT / "figures")]
    assert not list(broken_links(paths, ROOT))


def test_every_link_in_a_copy(tmp_path):
    copy = copy_notebooks(tmp_path)
    assert "docs/data.md" in addresses(copy / "tour.ipynb")
    assert not list(broken_links(pages(copy), copy))


@pytest.mark.parametrize(
    "blemish",
    ['"name": "stderr"', '"output_type": "error"', "vnd.jupyter.widget", "/tmp/", "/home/", "/root/"],
)
def test_stored_outputs_are_clean(blemish):
    """Store them with `LAP_NB_PROGRESS=off nbdev-test NOTEBOOK --flags slow --save`."""
    notebooks = [path for path in pages(ROOT / "nbs") if path.suffix == ".ipynb"]
    outputs = {path: [o for cell in cells(path) for o in cell.get("outputs", ())] for path in notebooks}
    shown = {
        name: re.sub(r'"image/\w+": "[^"]*"', "", json.dumps(stored)) for name, stored in outputs.items()
    }
    assert not [name for name, text in shown.items() if blemish in text]
