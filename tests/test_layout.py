"""The rules of the layout that import-linter cannot state."""

import ast
import sys

import pytest
from harness import ROOT

from launcher.command.probe_copy import TRAINER_SIDE
from launcher.shared.paths import PACKAGE


def test_only_the_entry_points_lie_at_the_root():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


def imports(path, nodes):
    """The first name of each imported module. A relative import gives the package of ours that it reaches."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level:
            base = [*path.relative_to(PACKAGE).parts[: -node.level], *filter(None, [node.module])]
            yield from ("." + [*base, alias.name][0].partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", TRAINER_SIDE)
def test_the_trainers_side_needs_nothing_else_of_ours_and_no_library_but_torch(package):
    ours = {f".{name}" for name in TRAINER_SIDE}
    for path in (PACKAGE / package).rglob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 8))
        assert set(imports(path, tree.body)) <= ours | sys.stdlib_module_names | {"torch"}, path
        # A function may import a library that the trainer has loaded already.
        anywhere = {name for name in imports(path, ast.walk(tree)) if name.startswith((".", "launcher"))}
        assert anywhere <= ours, path


def test_ruff_holds_the_trainers_side_to_its_python():
    assert f'"launcher/{{{",".join(TRAINER_SIDE)}}}/**" = "py38"' in (ROOT / "pyproject.toml").read_text()
