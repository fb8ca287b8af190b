"""Logs that the real LiteLLM proxy writes, and a new user's path from such a log to a report."""

import json
import subprocess
import sys
import time
import urllib.request

import pytest

from capkit.logs import entry, read_logs
from capkit.notebook import example
from capkit.sample import read_sample
from capkit.sandbox import serve_provider

ADDRESS = "ann.lee@shop.example"
SYSTEM = next(row.request["system"] for row in read_sample(example("s.jsonl")).rows if row.workload == "support")
QUESTION = [{"role": "user", "content": f"I am {ADDRESS}. When does the workshop open?"}]


@pytest.fixture
def provider(upstream_port):
    with serve_provider(port=upstream_port, pace=0) as served:
        yield served


def log_of(litellm, calls, workload, folder):
    """Send (path, body) pairs through the proxy, and save the lines that it logs for them."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"authorization": f"Bearer {litellm.key}", "content-type": "application/json"}
    headers["x-litellm-tags"] = f"workload:{workload}"
    lines = []
    for sent, (path, body) in enumerate(calls, 1):
        with opener.open(urllib.request.Request(litellm.url + path, json.dumps(body).encode(), headers)) as answer:
            answer.read()
        deadline = time.monotonic() + 30
        while len(lines) < sent:
            assert time.monotonic() < deadline, "LiteLLM did not log the call"
            time.sleep(0.05)
            written = litellm.log.read_bytes().splitlines(keepends=True) if litellm.log.exists() else []
            lines = [line for line in written if f"workload:{workload}".encode() in line and line.endswith(b"\n")]
    (log := folder / "litellm.jsonl").write_bytes(b"".join(lines))
    return log


def chat(**fields):
    messages = [{"role": "system", "content": SYSTEM}, *QUESTION]
    return "/v1/chat/completions", {"model": "claude", "max_tokens": 40, "messages": messages, **fields}


def test_payloads_give_back_the_request_or_a_reason(litellm, provider, tmp_path):
    messages = {"model": "claude", "max_tokens": 40, "messages": QUESTION}
    calls = [
        chat(stream=False),
        chat(stream=True),
        ("/v1/messages", messages | {"system": "Be brief.", "stream": False}),
        ("/anthropic/v1/messages", messages | {"model": "claude-sonnet-4-6", "system": SYSTEM}),
        ("/v1/responses", {"model": "gpt", "instructions": "Be brief.", "input": QUESTION}),
        ("/v1/messages", messages | {"system": SYSTEM}),
        ("/v1/responses", {"model": "claude", "instructions": "Be brief.", "input": QUESTION}),
    ]
    logged = list(read_logs(log_of(litellm, calls, "formats", tmp_path)))
    assert [call.problem for call in logged] == [None] * 5 + [entry.SYSTEM_UNLOGGED, entry.REWRITTEN]
    for call, (_, body) in zip(logged[:5], calls, strict=False):
        assert call.request == body | {"model": "gpt-5.4" if body["model"] == "gpt" else "claude-sonnet-4-6"}
    assert logged[1].usage.cache_read_tokens == logged[0].usage.cache_write_tokens > 1024
    assert logged[1].ttft_s > 0 and all(abs(call.row.timestamp_s - time.time()) < 300 for call in logged)


def test_from_a_litellm_log_to_a_report(litellm, provider, tmp_path, run_notebook):
    def capkit(*arguments):
        command = [sys.executable, "-m", "capkit", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout

    log = log_of(
        litellm, [chat(stream=number % 2 == 0, user="customer-4711") for number in range(12)], "desk", tmp_path
    )
    (models,) = [line for line in capkit("sample", log.name, "-o", "s.jsonl").splitlines() if "models = " in line]
    sample = (tmp_path / "s.jsonl").read_text(encoding="utf-8")
    assert len(sample.splitlines()) == 12
    assert not any(secret in sample for secret in (ADDRESS, "customer-4711", litellm.key))
    (tmp_path / "capkit.toml").write_text(
        f'[routes.direct]\napi = "messages"\nbase_url = "{provider.url}"\n'
        f'[routes.gateway]\napi = "chat"\nbase_url = "{litellm.url}/v1"\nkey_env = "{litellm.key_env}"\n'
        f"{models}\n[traffic]\ncalls_per_day = 100\n[rule]\nmargin_points = 5\nmax_monthly_usd = 500\n",
        encoding="utf-8",
    )
    run_notebook("replay", tmp_path, sample="s.jsonl", run_dir="run")
    routes = json.loads((tmp_path / "run" / "summary.json").read_bytes())["routes"]
    assert all(route["errors"] == 0 and route["cached_share"] > 0.8 for route in routes.values()), routes
    capkit("report", "out.ipynb")
    report = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "desk" in report and "workshop" not in report and litellm.key not in report

    tasks = [json.loads(line) | {"workload": "desk"} for line in example("tasks.jsonl").read_bytes().splitlines()[:20]]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)), encoding="utf-8")
    run_notebook("eval", tmp_path, tasks="tasks.jsonl", replay_run="run", run_dir="eval")
    summary = json.loads((tmp_path / "eval" / "summary.json").read_bytes())
    assert not summary["simulated"]
    assert all((route["calls"], route["errors"]) == (60, 0) for route in summary["routes"].values())
    assert summary["routes"]["gateway"]["pass_rate"] > 0.7
    assert summary["routes"]["gateway"]["decision"] == "inconclusive"  # 20 tasks cannot show a margin of 5 points
    capkit("report", "out.ipynb")
    report = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "Inconclusive" in report and "Records:" not in report and litellm.key not in report
