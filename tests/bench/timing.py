"""What the benchmarks share."""

import subprocess
import sys
import time
from typing import NamedTuple


class Result(NamedTuple):
    """One row: capkit and its yardstick, measured side by side. The target is `capkit / yardstick <= at_most`."""

    work: str
    capkit: float
    yardstick: float
    unit: str
    against: str
    at_most: float | None = None


def best_s(work, repeats=3):
    """The shortest of a few timings, which is the one that other processes disturbed least."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def run_measured(command, cwd=None):
    """Run a command; return its seconds and the peak memory in MB of its largest process."""
    wrapper = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run([sys.executable, "-c", wrapper, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)
