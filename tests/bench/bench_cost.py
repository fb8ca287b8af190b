"""The cache model on real arrival times, and the whole cache and cost analysis of a replay."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
from msgspec.structs import replace
from timing import Result, best_s, run_measured

from capkit.cache.arrivals import Arrivals
from capkit.cost.study import study

sys.path.append(str(Path(__file__).parent.parent))
import cache_runs

TIMESTAMPS, PREFIXES, DAYS = 10_000_000, 10_000, 30
ROWS = 10_000
FROM_THE_FILE = (
    "import sys, pathlib; from capkit.cost.arrivals import read_arrivals;"
    "found = read_arrivals(pathlib.Path(sys.argv[1]));"
    "[found.miss_rate(None, 'prefix', ttl_s, refresh) for ttl_s in (300, 3600) for refresh in (True, False)]"
)


def write_arrivals(path):
    """Unsorted calls over a month, with a few popular prefixes and many rare ones."""
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(1, PREFIXES + 1)
    names = [f"{number:016x}" for number in rng.integers(2**62, size=PREFIXES)]
    with open(path, "w", encoding="utf-8") as file:
        file.write("timestamp,prefix\n")
        for _ in range(10):
            times = 1.8e9 + rng.uniform(0, DAYS * 86_400, TIMESTAMPS // 10)
            prefixes = rng.choice(PREFIXES, len(times), p=popularity / popularity.sum())
            file.writelines(
                f"{time:.3f},{names[n]}\n" for time, n in zip(times.tolist(), prefixes.tolist(), strict=True)
            )


def model(table):
    """Both lifetimes under both rules, which is what a report asks for."""
    found = Arrivals("", table["timestamp"], {"prefix": table["prefix"]})
    return [found.miss_rate(None, "prefix", ttl_s, refresh) for ttl_s in (300, 3600) for refresh in (True, False)]


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "arrivals.csv")
        write_arrivals(path)
        reading_s = best_s(lambda: pd.read_csv(path), repeats=2)
        table = pd.read_csv(path)
        work = "10 million timestamps over 10,000 prefixes"
        yield Result(f"Model {work}", best_s(lambda: model(table), repeats=2), reading_s, "s", "pandas.read_csv", 2)
        whole_s, peak_mb = run_measured([sys.executable, "-c", FROM_THE_FILE, path])
        bare_s, _ = run_measured([sys.executable, "-c", "import sys, pandas; pandas.read_csv(sys.argv[1])", path])
        yield Result(f"Start, read, check and model {work}", whole_s, bare_s, "s", "starting pandas and reading them")
        yield Result(f"Peak memory for {work}", peak_mb, 2048, "MB", "the limit", 1)

    [first], config = cache_runs.rows(1), cache_runs.settings(calls_per_day=4000)
    requests = (first.request | {"messages": [{"role": "user", "content": f"Q{n}?"}]} for n in range(ROWS))
    sample = [replace(first, id=str(n), request=request) for n, request in enumerate(requests)]
    run = cache_runs.run_of(sample, config, direct=cache_runs.faithful(ROWS), gateway=cache_runs.stripped(ROWS))
    parse_s = best_s(lambda: [len(orjson.loads(orjson.dumps(call.row.request))) for call in run.calls])
    per_call_us = [1e6 * seconds / len(run.calls) for seconds in (best_s(lambda: study(run, config)), parse_s)]
    yield Result("Cache and cost analysis of one call with a 120 KB prompt", *per_call_us, "µs", "copying it as JSON")
