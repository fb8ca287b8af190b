"""Plant a marker wherever private text can be, and look for it in everything that is meant to be shared."""

import json
import re
from pathlib import Path

import nbformat
import papermill
import pytest
from aiohttp import web
from scripted import MODEL, PREFIX, events, message, serve, streamed

from capkit.notebook import STARTER, example
from capkit.report import write_report

MARK = "zq7marker"
MARKUP = '=1+1<img src=x onerror="alert(1)">$a$'


def request(number):
    """A request with the marker in every part, under a key as well as in a value where keys are the user's."""
    schema = {"type": "object", "properties": {f"{MARK}_field": {"type": "string", "description": MARK}}}
    turns = [
        {"role": "user", "content": MARK},
        {"role": "assistant", "content": [{"type": "tool_use", "id": MARK, "name": MARK, "input": {MARK: MARK}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": MARK, "content": f"{MARK} {number}"}]},
    ]
    return {
        "model": MODEL,
        "max_tokens": 50,
        "stream": number % 2 == 1,
        "tools": [{"name": MARK, "description": MARK, "input_schema": schema}],
        "system": [{"type": "text", "text": f"{MARK} {number // 6} {PREFIX}", "cache_control": {"type": "ephemeral"}}],
        "messages": turns,
        "stop_sequences": [MARK],
        "metadata": {"user_id": MARK, f"{MARK}_key": MARK},
    }


def response(route):
    direct = route == "direct"
    content = [
        {"type": "thinking", "thinking": MARK, **({"signature": MARK * 9} if direct else {})},
        {"type": "text", "text": f"{MARK} {route}", "citations": [{"cited_text": MARK, "url": MARK}] if direct else []},
        {"type": "tool_use", "id": f"{MARK}{route}", "name": MARK, "input": {f"{MARK}_{route}": {MARK: MARK}}},
    ]
    body = message(cache_read_input_tokens=2000 * direct, cache_creation_input_tokens=0, service_tier=f"{MARK}{route}")
    extra = {"note": MARK, "metadata": {MARK: MARK}} if direct else {"model": MARK, "echo": MARK}
    return body | {"id": MARK + body["id"], "content": content, "stop_sequence": MARK if direct else None} | extra


async def echo(http, seen):
    headers = dict.fromkeys(("x-request-id", "x-litellm-model-name", "x-portkey-cache-status", "server"), MARK)
    if seen.route == "gateway" and f"{MARK} 4" in json.dumps(seen.body["messages"]):
        error = {"type": MARK, "message": f"{dict(http.headers)} {http.url} {seen.body}"}
        return web.json_response({"error": error}, status=400, reason=MARK, headers=headers)
    if seen.body.get("stream"):
        return await streamed(http, events(MARK, seen.route))
    return web.json_response(response(seen.route), headers=headers)


def write_lines(name, values):
    Path(name).write_text("\n".join(map(json.dumps, values)), encoding="utf-8")
    return name


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("KEY", f"sk-{MARK}")
    with serve(echo) as server:
        url = server.url.replace("//", f"//{MARK}:{MARK}-password@")
        routes = (
            f'[routes.{name}]\napi = "messages"\nbase_url = "{url}/{name}/token-{MARK}?key={MARK}-query"\n'
            f'key_env = "KEY"\nheaders = {{ x-team = "{MARK}" }}\n'
            for name in ("direct", "gateway")
        )
        rest = "[traffic]\ncalls_per_day = 1000\n[rule]\nmargin_points = 5\n[replay]\nretries = 0\nmax_usd = 500"
        Path("capkit.toml").write_text("".join(routes) + rest, encoding="utf-8")
        yield server


def parameters_for(name):
    rows = [{"request": request(n), "workload": MARKUP, "headers": {"anthropic-beta": MARK}} for n in range(12)]
    calls = [row | {"response": response("gateway"), "timestamp": 1.8e9 + 60 * n} for n, row in enumerate(rows)]
    if name == "eval":
        return {"tasks": write_lines("tasks.jsonl", [row | {"grader": "contains", "expected": MARK} for row in rows])}
    if name == "cache":
        return {"log": write_lines("log.jsonl", calls)}
    if name == "contract":
        files = {"contract": example("contract.json"), "baseline": example("contract-baseline.json")}
        return files | {"candidate": write_lines("calls.jsonl", calls), "mode": "review"}
    return {"sample": write_lines("s.jsonl", rows)} if name == "replay" else {}


def shareable_texts():
    write_report("out.ipynb")
    paths = [Path("out.ipynb"), Path("out.html"), *Path("run").glob("*.csv"), *Path("run").glob("*.md")]
    paths += [path for path in Path("run").glob("*.json") if path.name != "plan.json"]
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def assert_no_marker(texts):
    found = {name: re.findall(f".{{0,60}}{MARK}.{{0,20}}", text, re.IGNORECASE)[:2] for name, text in texts.items()}
    assert not any(found.values()), found


@pytest.mark.parametrize("name", ["replay", "eval", "cache", "probe", "contract"])
@pytest.mark.slow
def test_no_marker_is_shared_and_text_stays_text(name, server, run_notebook, tmp_path):
    run_notebook(name, tmp_path, run_dir="run", **parameters_for(name))
    texts = shareable_texts()
    assert "summary.json" in texts
    assert_no_marker(texts)
    assert "<img src=x" not in texts["out.html"]
    assert not [name for name, text in texts.items() if name.endswith(".csv") and re.search(r'(^|,)"?=', text, re.M)]
    if name == "replay":
        assert "&lt;img src=x" in texts["out.html"]
        assert MARK in Path("run/calls.jsonl").read_text(encoding="utf-8")


def test_no_marker_is_shared_when_a_route_refuses_and_echoes(server, run_notebook, tmp_path):
    sample = write_lines("s.jsonl", [request(4)])
    with pytest.raises(papermill.PapermillExecutionError, match="HTTP 400"):
        run_notebook("replay", tmp_path, sample=sample, run_dir="run")
    assert_no_marker(shareable_texts())


def test_no_marker_is_shared_when_code_that_reads_bodies_fails(tmp_path):
    notebook = nbformat.read(STARTER / "notebooks" / "replay.ipynb", as_version=4)
    broken = "import capkit.investigation\ncapkit.investigation.send = lambda *_, **__: int(open('private.txt').read())"
    notebook.cells.insert(3, nbformat.v4.new_code_cell(broken))
    Path("private.txt").write_text(MARK, encoding="utf-8")
    with pytest.raises(papermill.PapermillExecutionError, match="ValueError"):
        papermill.execute_notebook(notebook, "out.ipynb", progress_bar=False)
    texts = shareable_texts()
    assert "did not finish" in texts["out.html"]
    assert_no_marker(texts)
