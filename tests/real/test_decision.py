"""The replay, the wire test and the decision on the same real gateways, and the loop from a loss to its fix."""

import json
import time

import pytest
from click.testing import CliRunner
from json_lines import write_lines
from msgspec.structs import replace
from scripted import request_body

import capkit
from capkit.cli import main
from capkit.config import Config, Replay, Route
from capkit.config.sections import Probe, Rule, Traffic
from capkit.probes import run_probes
from capkit.sandbox import serve_provider

SHORT_TTL_S = 4  # stands for five minutes, on a provider whose clock runs as much faster
TRAFFIC = Traffic(calls_per_day=480)
STRICT = {
    "name": "find",
    "strict": True,
    "input_schema": {"type": "object", "properties": {}, "additionalProperties": False},
}


def write_inputs():
    hour = [
        {"type": "text", "text": "Follow the house rules. " * 1800, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    ]
    bodies = {
        "support": lambda question: request_body(question) | {"system": hour},
        "agent": lambda question: request_body(question, tools=[STRICT]),
        "triage": lambda question: request_body(question) | {"system": "Be brief."},
    }
    rows = [
        {"workload": name, "request": body(f"Reply with exactly: OK {n}")}
        for name, body in bodies.items()
        for n in range(8)
    ]
    write_lines("s.jsonl", rows)
    tasks = [
        {"prompt": f"Reply with exactly: OK {n}", "model": "claude-sonnet-4-6", "max_tokens": 20} for n in range(25)
    ]
    write_lines(
        "tasks.jsonl",
        [task | {"workload": name, "grader": "contains", "expected": "OK"} for name in bodies for task in tasks],
    )


def gaps_usd(workloads):
    return {
        (line["route"], line["workload"]): line["monthly_gap_usd"] for line in workloads if line["route"] != "direct"
    }


def test_three_reports_give_one_answer_and_the_remedy_shows_as_fixed(portkey, litellm, upstream_port, tmp_path):
    write_inputs()
    upstream = f"http://127.0.0.1:{upstream_port}"
    routes = {
        "direct": Route("messages", upstream),
        "portkey": Route("chat", f"{portkey.url}/v1", headers=portkey.headers(upstream)),
        "litellm": Route("chat", f"{litellm.url}/v1", key_env=litellm.key_env),
    }
    config = Config(routes, Replay(max_usd=200, wait_for_expiry=False), TRAFFIC, rule=Rule(30))
    probe = Probe(upstream_port=upstream_port)
    wire = gaps_usd(run_probes(replace(config, probe=probe), "s.jsonl", "wire").sample.study.workloads)
    with serve_provider(upstream_port, pace=0, clock=lambda: time.monotonic() * 300 / SHORT_TTL_S):
        waiting = replace(config, replay=Replay(max_usd=200), traffic=replace(TRAFFIC, ttl_s=SHORT_TTL_S))
        replayed = gaps_usd(capkit.investigate("s.jsonl", waiting, "waited").what_if(ttl_s=300).study.workloads)
    with serve_provider(upstream_port, pace=0):
        capkit.investigate("s.jsonl", config, "hasty")
        alone = capkit.evaluate(config, tasks="tasks.jsonl", runs=1, replay_run="hasty", run_dir="eval")
        capkit.evaluate(config, tasks="tasks.jsonl", runs=1, replay_run="hasty", probe_run="wire", run_dir="eval")
        remedied = routes | {"portkey": Route("messages", portkey.url, headers=portkey.headers(upstream))}
        capkit.investigate("s.jsonl", replace(config, routes=remedied), "remedied")

    assert wire["portkey", "support"] > 50
    assert replayed == pytest.approx(wire, rel=0.05, abs=0.5)
    [unverified] = alone.comparisons["portkey"].decision.exceptions
    assert (unverified.workload, unverified.declined, unverified.codes) == ("support", False, ["cache_ttl_unverified"])
    decided = json.loads((tmp_path / "eval" / "summary.json").read_bytes())["routes"]
    assert [decided[route]["migrate_workloads"] for route in ("portkey", "litellm")] == [
        ["triage"],
        ["support", "triage"],
    ]
    for route in ("portkey", "litellm"):
        for held in decided[route]["exceptions"]:
            assert held["monthly_gap_usd"] == pytest.approx(wire[route, held["workload"]], rel=0.05, abs=0.5)
            assert any(objection["proven"] for objection in held["objections"])
    compared = CliRunner().invoke(main, ["compare", "waited", "remedied"])
    assert (compared.exit_code, "fixed      cache_ttl_downgraded in support" in compared.output) == (0, True)
