import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfqe

pytestmark = pytest.mark.quick

ROOT = Path(jaxfqe.__file__).parent
# A package may import from the layers below its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"plots", "sweeps"},
    {"io", "analysis"},
    {"inference"},
    {"models", "envs"},
    {"features"},
    {"policies"},
    {"episodes"},
    {"arrays", "columns", "labels", "_linalg"},
    {"_core", "_version"},
]


def build_import_graph():
    """Map each module to the modules of the package that it imports, as tuples of names."""
    files = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}

    def resolve_module(name):
        parts = tuple(name.split(".")[1:])
        return next(
            (candidate for candidate in (parts, (*parts, "__init__")) if candidate in files), None
        )

    def find_imports(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jaxfqe":
                for alias in node.names:
                    yield resolve_module(f"{node.module}.{alias.name}") or resolve_module(
                        node.module
                    )
            elif isinstance(node, ast.Import):
                names = (alias.name for alias in node.names)
                yield from (resolve_module(name) for name in names if name.startswith("jaxfqe"))

    return {module: set(find_imports(path)) for module, path in files.items()}


def test_imports_follow_the_layers_without_cycles():
    depth = {package: index for index, layer in enumerate(LAYERS) for package in layer}
    graph = build_import_graph()
    upward = [
        (module, dependency)
        for module, dependencies in graph.items()
        for dependency in dependencies
        if module[0] != dependency[0] and depth[dependency[0]] <= depth[module[0]]
    ]
    assert upward == []
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # or CycleError


def test_only_compat_uses_unstable_jax_apis():
    names = r"(core|extend|experimental|_src|Inline)\b"
    pattern = re.compile(rf"\bjax\.{names}|from jax import .*\b{names}|compiler_options")
    paths = [path for path in ROOT.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert paths == [ROOT / "_core" / "compat.py"]


def test_importing_loads_no_heavy_library_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxfqe
heavy = "gymnasium matplotlib optax pandas pyarrow scipy sklearn"
print([name for name in heavy.split() if name in sys.modules], jax.config.values == before)
"""
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout.strip() == "[] True"
