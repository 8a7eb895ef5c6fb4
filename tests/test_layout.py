"""The package's imports run one way, and only `_compat` touches torch's private names."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ddpnorm"
# Each may use those after it.
FOLDERS = ["check", "tools", "modules", "ops", "backends", "distributed", "_compat"]


def dotted(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


TREES = {dotted(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def imports(name):
    """The package's own files that this one imports, wherever in it that is."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join(filter(None, [*name.split(".")[: -node.level], node.module]))
            for alias in node.names:
                paths = (f"{base}.{alias.name}", base)
                files = [file for path in paths for file in (path, f"{path}.__init__")]
                yield next(file for file in files if file in TREES)


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({name: set(imports(name)) for name in TREES})
    assert len(list(order.static_order())) == len(TREES)


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_down(folder):
    inside = [name for name in TREES if name.split(".")[1] == folder]
    used = {other.split(".")[1] for name in inside for other in imports(name)}
    assert used and used <= set(FOLDERS[FOLDERS.index(folder) :])


def test_ops_reach_the_kernels_only_through_the_selection():
    used = {other for name in TREES if name.startswith("ddpnorm.ops.") for other in imports(name)}
    assert "ddpnorm.backends.selection" in used
    assert not [name for name in used if ".native" in name]


def torch_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("name", [name for name in TREES if "._compat." not in name])
def test_private_names_and_the_jit_stay_out(name):
    paths = [path.split(".") for path in torch_names(TREES[name])]
    assert not [
        path
        for path in paths
        if path[0] in ("torch", "nn", "dist", "F", "Tensor")
        and any(part == "jit" or (part[0] == "_" and part[-1] != "_") for part in path)
    ]
