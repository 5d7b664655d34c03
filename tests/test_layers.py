"""Imports run one way, from the top layers down, and name only declared dependencies."""

import ast
import re
import sys
from configparser import ConfigParser
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in ROOT.glob("lap_nb/*/*.py")
}
MAY_IMPORT = {
    "core": set(),
    "data": {"core"},
    "language": {"core", "data"},
    "captioning": {"core", "data", "language"},
    "planning": {"core", "data", "language"},
    "experiments": {"core", "data", "language", "captioning", "planning"},
    "analysis": {"core", "data", "language", "captioning", "planning", "experiments"},
}


def imports(module, source, *, late=True):
    """The full name of everything that `source` imports; with `late`, inside functions too."""
    tree = ast.parse(source)
    for node in ast.walk(tree) if late else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def breaches(module, source):
    layer = module.split(".")[1]
    # The public API leads to the experiments. Asking `lap_nb` only where its assets lie does not.
    allowed = MAY_IMPORT[layer] | {layer}
    ours = [name for name in imports(module, source) if name.startswith("lap_nb.")]
    ours += [
        f"lap_nb.{node.attr}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "lap_nb" and node.attr != "__file__"
    ]
    layers = {name: part if (part := name.split(".")[1]) in MAY_IMPORT else "experiments" for name in ours}
    return [f"{module} imports {name}" for name, part in layers.items() if part not in allowed]


def test_the_check_sees_relative_late_and_indirect_imports():
    source = "from ..core import files\nimport lap_nb\nlap_nb.run()\n"
    source += "def f():\n    from ..captioning.base import Captions"
    assert breaches("lap_nb.planning.x", source) == [
        "lap_nb.planning.x imports lap_nb.lap.captions.Captions",
        "lap_nb.planning.x imports lap_nb.run",
    ]


def test_imports_follow_the_layers():
    assert {module.split(".")[1] for module in MODULES} == set(MAY_IMPORT)
    assert [breach for module, source in MODULES.items() for breach in breaches(module, source)] == []


def test_no_modules_import_each_other():
    graph = {
        module: {
            name if name in MODULES else name.rpartition(".")[0]
            for name in imports(module, source, late=False)
        }
        for module, source in MODULES.items()
    }
    TopologicalSorter(graph).prepare()


def test_every_imported_package_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    metadata, providers = ConfigParser(interpolation=None), packages_distributions()
    metadata.read(ROOT / "settings.ini", encoding="utf-8")
    lines = [
        line for key in ("requirements", "vlm_requirements") for line in metadata["DEFAULT"][key].split()
    ]
    used = {name.split(".")[0] for module, source in MODULES.items() for name in imports(module, source)}
    foreign = used - set(sys.stdlib_module_names) - {"lap_nb"}
    declared = set(map(plain, lines))
    # A dependency's own requirements, such as papermill's nbformat, are sure to be installed with it.
    for parent in ("papermill", "ipykernel", "transformers"):
        declared |= {plain(line) for line in requires(parent) if "extra ==" not in line}
    assert sorted(n for n in foreign if not declared & set(map(plain, providers.get(n, [n])))) == []
