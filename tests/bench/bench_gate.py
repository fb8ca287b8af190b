"""The CI gate: its start-up on two run records, and its pace on a long log."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from timing import Result, best_s

from capkit.contracts import check
from capkit.contracts.record import Source
from capkit.notebook import example

LOGGED_CALLS = 2000


def measure() -> Iterator[Result]:
    contract, baseline = example("contract.json"), example("contract-baseline.json")
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments):
            return lambda: subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)

        gate_s = best_s(run("-m", "capkit", "check", contract, baseline, "--baseline", baseline), repeats=7)
        pandas_s = best_s(run("-c", "import pandas"), repeats=7)
        yield Result("`capkit check` on two run records", gate_s, pandas_s, "s", "`import pandas`", 1)

        log = Path(folder, "calls.jsonl")
        call = json.loads(example("contract-calls.jsonl").read_text(encoding="utf-8").splitlines()[0])
        call["request"]["system"][1]["text"] *= 40
        with open(log, "w", encoding="utf-8") as file:
            for number in range(LOGGED_CALLS):
                call["request"]["messages"][0]["content"] = f"Ticket {number}: summarise it."
                file.write(json.dumps(call) + "\n")
        gate_s = best_s(lambda: check(contract, Source(log), baseline, "observe", Path(folder, "evidence")))
        work = f"`capkit check` on a log of {LOGGED_CALLS:,} calls with 120 KB prompts"
        yield Result(work, gate_s, best_s(lambda: common_recipe(log), repeats=1), "s", "the common recipe")


def common_recipe(log):
    """Parse each call, and take the SHA-256 of each segment as sorted JSON."""
    with open(log, encoding="utf-8") as lines:
        for line in lines:
            request = json.loads(line)["request"]
            for segment in (request["tools"], *request["system"]):
                sha256(json.dumps(segment, ensure_ascii=False, sort_keys=True).encode()).hexdigest()
