"""Each command that takes a log reads standard input, or says which files it skipped."""

import gzip
import json
from pathlib import Path
from shutil import copy

import pytest
from click.testing import CliRunner

from capkit.cli import main
from capkit.config.sections import Traffic
from capkit.cost.production import read_production

DATA = Path(__file__).parent.parent / "data"
CALLS = DATA / "contract-good-calls.jsonl"
CHECK = ["check", str(DATA / "contract.json"), "--baseline", str(DATA / "contract-baseline.json")]
SKIPPED = "old.pdf: a PDF, which capkit does not read"


@pytest.fixture(autouse=True)
def _folder():
    Path("logs").mkdir()
    copy(CALLS, "logs/llm.log.1")
    Path("logs/old.pdf").write_bytes(b"%PDF-1.7")


def run(*arguments, stdin=None):
    result = CliRunner().invoke(main, arguments, input=stdin)
    assert result.exit_code == 0, result.output
    return result


def test_a_sample_names_a_skipped_file_under_its_share():
    _, share, skipped, *_ = run("sample", "logs", "-o", "s.jsonl").stdout.splitlines()
    assert "calls that were read (100.0%)" in share
    assert SKIPPED in skipped
    assert "of the log's" in run("sample", "-", "-o", "piped.jsonl", stdin=CALLS.read_bytes()).stdout
    assert Path("piped.jsonl").read_bytes() == Path("s.jsonl").read_bytes()


def test_a_check_names_a_skipped_file_and_reads_standard_input():
    folder = run(*CHECK, "logs", "--out", "folder")
    piped = run(*CHECK, "-", "--out", "piped", stdin=gzip.compress(b"[INFO] starting\n" + CALLS.read_bytes()))
    assert SKIPPED in folder.stderr
    assert "plain text skipped in the log: 1" in piped.stderr
    run(*CHECK, str(CALLS), "--out", "file")
    totals = [
        json.loads(next(Path(out).glob("*record*")).read_bytes())["totals"] for out in ("folder", "piped", "file")
    ]
    assert totals[0] == totals[1] == totals[2]


def test_the_monthly_cost_names_a_skipped_file():
    assert SKIPPED in " ".join(read_production(Traffic(log="logs")).notes)


def test_the_monthly_cost_names_a_broken_line():
    Path("logs/llm.log.1").write_bytes(CALLS.read_bytes() + b'{"timest')
    assert "The figures lack 1 record" in " ".join(read_production(Traffic(log="logs")).notes)


def test_the_cache_notebook_names_a_skipped_file_with_its_verdict(run_notebook):
    outputs = [
        str(output) for cell in run_notebook("cache", ".", log="logs").cells for output in cell.get("outputs", ())
    ]
    assert SKIPPED in next(output for output in outputs if 'class="headline"' in output)
