"""Imports point one way."""

import ast
from pathlib import Path

import capkit

PACKAGE = Path(capkit.__file__).parent
LAYERS = [
    "errors text groups files notebook",
    "apis",
    "calls findings chance changes config sample logs prices tables trace",
    "recorder replay runs sandbox",
    "frames summary diff checks cache cost intervals",
    "investigation evals probes contracts",
    "cli show report __main__ __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports():
    """(importing part, imported part) for every import inside the package."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("capkit"):
                yield from ((part, f"{node.module}.{alias.name}".split(".")[1]) for alias in node.names)


def test_no_module_imports_a_higher_layer():
    assert not {(part, used) for part, used in imports() if LEVEL[used] > LEVEL[part]}


def test_only_the_sender_and_the_probes_know_the_sandbox():
    assert {part for part, used in imports() if used == "sandbox"} == {"sandbox", "replay", "probes"}
