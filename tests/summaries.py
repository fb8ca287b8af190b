"""Run capkit through its documented entry points, and read the summary.json that results."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from click.testing import CliRunner
from json_lines import write_lines
from simulated.answers import answer, as_stream
from simulated.gateways import faithful
from simulated.provider import PRICES, Provider

import capkit
from capkit.cli import main

DEFAULTS = {
    "traffic": {"calls_per_day": 4000},
    "prices": PRICES,
    # One call at a time keeps a seeded provider's draws in the same order on every run.
    "replay": {"concurrency": 1, "retries": 0, "max_usd": 10_000},
}
COST_CODES = ("cache_", "usage_", "prompt_", "cost_", "price_")
FUNCTIONS = sys.modules["simulated_routes"] = ModuleType("simulated_routes")  # where `call` finds each route


def replay(sample, gateway=faithful, direct=faithful, **options):
    """Replay rows, or a sample file, down the routes `direct` and `gateway`."""
    return replay_routes(sample, {"direct": direct, "gateway": gateway}, **options)


def replay_routes(sample, gateways, provider=None, api="messages", routes=None, **options):
    """Replay through gateways, by route, in front of one provider. `routes` adds keys to a route's table."""
    provider, tables = provider or Provider(), {}
    for name, gateway in gateways.items():
        setattr(FUNCTIONS, name, _as_route(gateway, provider))
        tables[name] = {"api": api, "call": f"{FUNCTIONS.__name__}:{name}"} | (routes or {}).get(name, {})
    return investigate(sample, routes=tables, **options)


def _as_route(gateway, provider):
    def call(body):
        whole = gateway(body, provider)
        return as_stream(body, whole) if body.get("stream") else whole

    return call


def with_responses(rows, **usages):
    """Rows with a recorded answer from each route, with the usage given for it. None is a failed call."""
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}

    def responses(model, counts):
        return {name: answer(model, usage) if usage else failure for name, usage in zip(usages, counts, strict=True)}

    return [
        row | {"responses": responses(row["request"]["model"], counts)}
        for row, *counts in zip(rows, *usages.values(), strict=True)
    ]


def investigate(sample, folder=None, **sections):
    """The summary of a replay. Each section replaces the default one, and naming a `folder` again resumes its run."""
    with _scratch(folder) as folder:
        if not isinstance(sample, Path):
            sample = write_lines(folder / "s.jsonl", sample)
        capkit.investigate(sample, _config(folder, DEFAULTS | sections), folder / "run")
        return read_summary(folder / "run")


def audit(log, **sections):
    """The summary that cache.ipynb writes for a log's lines or file, without the seconds that a kernel takes."""
    with _scratch() as folder:
        if not isinstance(log, Path):
            log = write_lines(folder / "log.jsonl", log)
        capkit.audit(log, _config(folder, {"prices": PRICES} | sections), folder / "run")
        return read_summary(folder / "run")


def draw_sample(log, folder, size):
    """Run `capkit sample` on a log's lines, and return the sample's path."""
    path, sample = write_lines(folder / "log.jsonl", log), folder / "s.jsonl"
    result = CliRunner().invoke(main, ["sample", str(path), "-o", str(sample), "--size", str(size)])
    assert result.exit_code == 0, result.output
    return sample


@contextmanager
def _scratch(folder=None):
    with TemporaryDirectory() as temporary:
        yield Path(folder or temporary)


def _config(folder, sections):
    path = folder / "capkit.toml"
    path.write_text("".join(f"{name} = {_toml(table)}\n" for name, table in sections.items() if table), "utf-8")
    return capkit.load_config(path)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def findings(summary, route=None):
    """The findings on caching, usage and cost."""
    return [f for f in summary["findings"] if f["code"].startswith(COST_CODES) and route in (None, f["route"])]


def codes(summary, route=None):
    return {(finding["code"], finding["severity"]) for finding in findings(summary, route)}


def losses(summary, route=None):
    return {code for code, severity in codes(summary, route) if severity == "loss"}


def gap(summary, route="gateway"):
    return summary["routes"][route]["monthly_gap_usd"]


def gap_range(summary, route="gateway"):
    return summary["routes"][route]["monthly_gap_usd_range"]
