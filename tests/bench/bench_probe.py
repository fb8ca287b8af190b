"""The wire test: its time for one route, and how it grows with a sample of 120 KB prompts."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import Result, best_s, run_measured

from capkit import run_probes
from capkit.cache.follow_ups import marked_prompt
from capkit.config import Config

WITH_SAMPLE = """
import sys
from capkit import run_probes
from capkit.config import Config
from capkit.config.sections import Probe, Sandbox
run_probes(Config(probe=Probe(capabilities=("images",)), sandbox=Sandbox(pace=0)), sys.argv[1])
"""


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = best_s(lambda: run_probes(Config(), run_dir=tempfile.mkdtemp(dir=folder)))
        yield Result("Wire test of one sandbox route", seconds, 15, "s", "the time allowed", 1)

        measured = {}
        for rows in (300, 3000):
            sample = folder / f"{rows}.jsonl"
            with sample.open("w", encoding="utf-8") as file:
                for step in range(rows):
                    print(json.dumps(marked_prompt("system", 20_000, step) | {"model": "claude-sonnet-4-6"}), file=file)
            measured[rows] = run_measured([sys.executable, "-c", WITH_SAMPLE, sample], cwd=folder)
        work = "Wire test of 3,000 rows of 120 KB"
        yield Result(work, measured[3000][0], 10 * measured[300][0], "s", "ten times 300 rows", 1)
        yield Result(f"{work}, peak memory", measured[3000][1], 1000, "MB", "1 GB", 1)
