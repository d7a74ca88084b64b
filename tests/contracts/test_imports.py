"""Imports run one way: among modules, among folders, and among tests."""

import ast
import graphlib
import importlib.util
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ORDER = {
    "tridnn": ["layouts", "ops", "frontend"],
    "tridnn.ops": [
        *["ir", "passes", "program", "codegen", "engine", "fusion", "hopper", "gemm"],
        *["reduction", "matmul", "norm", "resample", "rng", "shape", "convolution", "attention"],
        *["runtime", "registry", "selection"],
    ],
    "tridnn.frontend": [
        *["compat", "core", "builders", "storage", "execution", "search", "planning", "symbolic", "classic"],
        *["__init__", "pytorch", "int8", "cudnn", "commands", "cli"],
    ],
}
"""Each part of a folder imports only from those before it."""


def name_of(path):
    return ".".join(("tridnn", *path.relative_to(ROOT).with_suffix("").parts))


def imports_of(path, package):
    """Every module that it names, also inside functions and under TYPE_CHECKING, and each name taken from one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((source, alias.name) for alias in node.names)


@pytest.fixture(scope="module")
def edges():
    """The package's own modules that each one imports. A package is its `__init__`."""
    paths = {name_of(path): path for folder in ORDER["tridnn"] for path in (ROOT / folder).rglob("*.py")}
    found = {}
    for module, path in paths.items():
        found[module] = set()
        for source, name in imports_of(path, module.rpartition(".")[0]):
            options = (f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__")
            if source.startswith("tridnn"):
                found[module].add(next(option for option in options if option in paths))
    return found


def between_parts(edges):
    """For each folder, which of its modules and subfolders import which."""
    folders = defaultdict(lambda: defaultdict(set))
    for module, sources in edges.items():
        for source in sources:
            own, other = module.split("."), source.split(".")
            depth = next(index for index, (a, b) in enumerate(zip(own, other, strict=False)) if a != b)
            folders[".".join(own[:depth])][own[depth]].add(other[depth])
    return folders


def test_no_modules_or_folders_import_in_a_circle(edges):
    assert "tridnn.ops.gemm.hopper.kernel" in edges["tridnn.ops.gemm.hopper.lowering"]  # a local import
    for parts in between_parts(edges).values():
        graphlib.TopologicalSorter(parts).prepare()


@pytest.mark.parametrize("folder", ORDER)
def test_folders_keep_their_order(edges, folder):
    order = ORDER[folder]
    for part, sources in between_parts(edges)[folder].items():
        assert sources <= set(order[: order.index(part)]), f"{folder}.{part}"


def test_the_hopper_toolkit_knows_no_operation(edges):
    assert between_parts(edges)["tridnn.ops"]["hopper"] <= {"ir", "program", "codegen", "engine"}


def test_tests_import_no_other_tests():
    for path in (ROOT / "tests").rglob("*.py"):
        names = [part for pair in imports_of(path, "tests") for name in pair if name for part in name.split(".")]
        assert not [name for name in names if name.startswith("test_")], path
