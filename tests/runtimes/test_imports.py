"""import-linter sees another package only as a whole, so this rule is a test."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "fl_app"
PUBLIC = {"app", "serverapp", "clientapp"}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_one_package_imports_the_internals_of_flower():
    users = set()
    for file in PACKAGE.rglob("*.py"):
        for name in imported(file):
            package, *parts = name.split(".")
            if package == "flwr" and not PUBLIC.intersection(parts[:1]):
                users.add(file.relative_to(PACKAGE))
    assert {file.parent for file in users} == {Path("runtimes/flower")}, users
