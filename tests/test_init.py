"""`capkit init`, and upgrading the notebooks that it copied."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from capkit.cli import main
from capkit.cli.init import NOTEBOOKS
from capkit.notebook import STARTER

SHIPPED = {f"{name}.ipynb": (STARTER / "notebooks" / f"{name}.ipynb").read_bytes() for name in NOTEBOOKS}


def init(*options, folder="work"):
    return CliRunner().invoke(main, ["init", folder, *options], catch_exceptions=False)


def files():
    return {path.name: path.read_bytes() for path in Path("work").iterdir()}


def test_an_upgrade_replaces_the_notebooks_and_keeps_a_copy_of_each_that_differed():
    init()
    Path("work/replay.ipynb").write_bytes(b"my cells")
    Path("work/s.jsonl").write_bytes(b"my sample")
    Path("work/eval.ipynb").unlink()
    Path("work/contract.json").unlink()
    before = files()

    result = init("--upgrade")
    assert (result.exit_code, files()) == (0, before | SHIPPED | {"replay.old.ipynb": b"my cells"})
    assert "replay.old.ipynb" in result.output and "Copy your own parameters" in result.output
    assert "s.jsonl" not in result.output


def test_a_second_upgrade_keeps_the_first_ones_copy():
    init()
    for edit in (b"first", b"second"):
        Path("work/cache.ipynb").write_bytes(edit)
        init("--upgrade")
    assert (files()["cache.old.ipynb"], files()["cache.old-2.ipynb"]) == (b"first", b"second")


def test_an_upgrade_leaves_current_notebooks_alone():
    init()
    before = files()
    assert ("moved" in init("--upgrade").output, files()) == (False, before)


def test_without_upgrade_nothing_is_replaced():
    init()
    Path("work/replay.ipynb").write_bytes(b"my cells")
    before = files()
    assert (init().exit_code, files()) == (0, before)


def test_a_full_disk_loses_no_notebook_and_leaves_no_half_of_one(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    init()
    Path("work/replay.ipynb").write_bytes(b"my cells")
    with monkeypatch.context() as patched:
        patched.setattr("os.fsync", full)
        result = init("--upgrade")
    assert (result.exit_code, "No space" in result.stderr, "replay.ipynb" in files()) == (2, True, False)
    assert (init("--upgrade").exit_code, files()["replay.old.ipynb"]) == (0, b"my cells")
    assert files()["replay.ipynb"] == SHIPPED["replay.ipynb"]


@pytest.mark.parametrize("folder", ["work", "file", "file/inside"])
def test_something_in_the_way_is_explained(folder):
    Path("work/replay.ipynb").mkdir(parents=True)
    Path("file").touch()
    result = init("--upgrade", folder=folder)
    assert (result.exit_code, folder.partition("/")[0] in result.stderr) == (2, True)


@pytest.mark.parametrize("arguments", [["--help"], ["init", "work"]])
def test_a_command_imports_only_what_it_needs(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "capkit", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"click", "numpy", "mistune", "capkit.contracts"} == {"click"}
