"""The cache model on real arrival times and on a large trace, and the cache and cost analysis of a replay."""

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
from capkit.cache.replayed import fit_behaviours
from capkit.cost.model import monthly_costs
from capkit.cost.production import read_production
from capkit.cost.replayed import cost_model
from capkit.cost.study import study
from capkit.frames import calls_frame, pairs_frame
from capkit.logs.tracing import trace_logs
from capkit.trace import write_trace

TESTS = Path(__file__).parent.parent
sys.path.append(str(TESTS))
import cache_runs  # noqa: E402
from json_lines import write_lines  # noqa: E402
from simulated import days  # noqa: E402

TIMESTAMPS, PREFIXES, DAYS = 10_000_000, 10_000, 30
ROWS = 10_000
TRACED_CALLS = 1_000_000
ON_THREE_ROUTES = (
    f"import sys; sys.path.append({str(TESTS)!r}); from simulated import days, gateways; import summaries;"
    "routes = dict(direct=gateways.faithful, stripped=gateways.strips_markers, scattered=gateways.scatters(4));"
    "summary = summaries.replay_routes(days.agent(10), routes, traffic={'log': sys.argv[1]});"
    "assert summaries.gap(summary, 'stripped') > summaries.gap(summary, 'scattered') > 0"
)
FROM_THE_FILE = (
    "import sys, pathlib; from capkit.cache.arrivals import read_arrivals;"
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


def write_large_trace(folder, count):
    """A day of an agent's conversations, repeated at random over a month. Only the system prompt is shared."""
    day = trace_logs(write_lines(folder / "log.jsonl", days.log_of(days.agent()))).trace
    copies, shared, own = -(-count // len(day.calls)), 2, len(day.parent) - 2
    copy = np.arange(copies).repeat(len(day.calls))

    def moved(prefix, copy):
        return prefix + (prefix >= shared) * copy * own

    calls = np.tile(day.calls, copies)
    for name in ("end", "earlier", "markers"):
        calls[name] = moved(calls[name].T, copy).T
    calls["conversation"] += copy * day.calls["conversation"].max()
    calls["time_s"] += np.random.default_rng(0).uniform(0, DAYS * 86_400, copies)[copy]
    tree = {name: getattr(day, name) for name in ("parent", "size_bytes", "position")}
    tree = {name: np.append(values[:shared], np.tile(values[shared:], copies)) for name, values in tree.items()}
    tree["parent"][shared:] = moved(tree["parent"][shared:], np.arange(copies).repeat(own))
    write_trace(replace(day, calls=calls[:count], **tree).in_order(), folder / "trace.npz")
    return folder / "trace.npz"


def measure_trace() -> Iterator[Result]:
    """A whole replay on three routes, one of them over four caches, priced on a trace and on a tenth of it."""
    with tempfile.TemporaryDirectory() as folder:
        (tenth_s, _), (whole_s, peak_mb) = (
            run_measured([sys.executable, "-c", ON_THREE_ROUTES, write_large_trace(Path(folder), count)])
            for count in (TRACED_CALLS // 10, TRACED_CALLS)
        )
    work = "a trace of a million calls on three routes"
    yield Result(f"Price {work}", whole_s, 10 * tenth_s, "s", "ten times a tenth of it", 1.25)
    yield Result(f"Peak memory for {work}", peak_mb, 1024, "MB", "the limit", 1)


def analyse(run, pairs, traffic):
    model = cost_model(fit_behaviours(run, pairs, traffic), read_production(traffic))
    return study(model, monthly_costs(model))


def measure() -> Iterator[Result]:
    yield from measure_trace()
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
    pairs = pairs_frame(calls_frame(run), run.baseline)
    analysis_s = best_s(lambda: analyse(replace(run), pairs, config.traffic))  # a copy has traced nothing yet
    per_call_us = [1e6 * seconds / len(run.calls) for seconds in (analysis_s, parse_s)]
    yield Result("Cache and cost analysis of one call with a 120 KB prompt", *per_call_us, "µs", "copying it as JSON")
