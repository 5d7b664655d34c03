"""Imports run one way, name only declared dependencies, and leave each method to its own folder."""

import ast
import json
import re
import sys
from configparser import ConfigParser
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions, requires
from importlib.util import resolve_name
from pathlib import Path

import pytest

import lap_nb
from lap_nb.runs.catalogue import METHODS

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in ROOT.glob("lap_nb/*/**/[a-z]*.py")
}
# A package may import those on the lines above its own.
LAYERS = """
core
video
pretrained
problem
demo written
datasets
importing lap hsr procedure
baselines
runs
answering foreign jupyter
authoring
reports
batch benchmarks explorer
diagnosis
cli
"""
LEVEL = {package: level for level, line in enumerate(LAYERS.split("\n")) for package in line.split()}


def imports(module, source):
    """The full name of everything that `source` imports, inside functions and through `lap_nb.name` too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif (
            isinstance(node, ast.Attribute)
            and ast.unparse(node.value) == "lap_nb"
            and node.attr in lap_nb._HOMES
        ):
            yield f"lap_nb.{lap_nb._HOMES[node.attr]}"


def our_imports(module, source):
    return {
        name if name in MODULES or name.count(".") < 3 else name.rpartition(".")[0]
        for name in imports(module, source)
        if name.startswith("lap_nb.")
    }


def breaches(module, source):
    own = module.split(".")[1]
    packages = {name: name.split(".")[1] for name in sorted(our_imports(module, source))}
    return [name for name, other in packages.items() if other != own and LEVEL.get(other, 99) >= LEVEL[own]]


def refuse_circles(modules):
    TopologicalSorter({name: our_imports(name, source) for name, source in modules.items()}).prepare()


def test_the_checks_see_relative_late_and_indirect_imports():
    source = (
        "from ..core import files\nimport lap_nb\nlap_nb.run()\ndef f():\n    from ..lap.unet import UNet"
    )
    assert breaches("lap_nb.hsr.x", source) == ["lap_nb.lap.unet", "lap_nb.runs.runner"]
    with pytest.raises(CycleError):
        refuse_circles(
            {"lap_nb.core.a": "from . import b", "lap_nb.core.b": "def f():\n    from .a import x"}
        )


def test_imports_follow_the_layers():
    assert {module.split(".")[1] for module in MODULES} == set(LEVEL)
    assert {module: found for module, source in MODULES.items() if (found := breaches(module, source))} == {}


def test_the_baselines_borrow_from_lap_alone():
    used = {name for m, source in MODULES.items() if ".baselines." in m for name in our_imports(m, source)}
    assert {name.split(".")[1] for name in used} == {
        "core",
        "video",
        "pretrained",
        "problem",
        "lap",
        "baselines",
    }


def test_no_modules_import_each_other():
    refuse_circles(MODULES)


def method_tests(source):
    """The comparisons with a method's name, and the checks of its class."""
    classes = {kind.__name__ for kind in METHODS.values()}
    for node in ast.walk(ast.parse(source)):
        is_check = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if is_check or isinstance(node, ast.Compare):
            for part in ast.walk(node):
                if getattr(part, "id", None) in classes or (
                    isinstance(part, ast.Constant) and part.value in METHODS
                ):
                    yield ast.unparse(node)


def test_nothing_outside_a_methods_folder_tests_for_it():
    assert len([*method_tests("a == 'hsr'; isinstance(a, Lap | int); a == 'other'")]) == 2
    homes = {kind.__module__.split(".")[1] for kind in METHODS.values()}
    outside = {module: source for module, source in MODULES.items() if module.split(".")[1] not in homes}
    assert {module: found for module, source in outside.items() if (found := [*method_tests(source)])} == {}


def test_each_folder_exports_to_the_package_of_its_name():
    for path in ROOT.glob("nbs/*/**/[0-9]*.ipynb"):
        if ".ipynb_checkpoints" not in path.parts:
            top, below = path.relative_to(ROOT / "nbs").parts[:2]
            cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
            found = re.findall(r"default_exp (\w+)", "".join("".join(cell["source"]) for cell in cells))
            assert set(found) <= {below if top == "lib" else top.partition("_")[2]}, path
            assert all(len(cell["source"]) <= 80 for cell in cells if cell["cell_type"] == "code"), path


def test_every_imported_package_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    metadata, providers = ConfigParser(interpolation=None), packages_distributions()
    metadata.read(ROOT / "settings.ini", encoding="utf-8")
    lines = [
        line for key in ("requirements", "vlm_requirements") for line in metadata["DEFAULT"][key].split()
    ]
    used = {name.split(".")[0] for module, source in MODULES.items() for name in imports(module, source)}
    for path in ROOT.glob("nbs/**/[!.]*.ipynb"):  # A plain installation has to run the book too.
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        for source in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
            used |= {name.split(".")[0] for name in imports("notebook", source)}
    foreign = used - set(sys.stdlib_module_names) - {"lap_nb"}
    declared = set(map(plain, lines))
    # A dependency's own requirements, such as papermill's nbformat, are sure to be installed with it.
    for parent in ("papermill", "ipykernel", "transformers"):
        declared |= {plain(line) for line in requires(parent) if "extra ==" not in line}
    assert sorted(n for n in foreign if not declared & set(map(plain, providers.get(n, [n])))) == []
