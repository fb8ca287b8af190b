"""What the sender puts on the wire, and in which order."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web
from msgspec.structs import replace
from scripted import MODEL, PREFIX, config_for, events, message, question, request_body, rows, serve, streamed

from capkit import CapkitError, load_run, send
from capkit.apis.edits import without_tag
from capkit.calls import Row
from capkit.config import Config, Route
from capkit.config.routes import FromEnv


async def slow(request, seen):
    await asyncio.sleep(0.02)
    return web.json_response(message())


def test_a_body_goes_as_recorded_but_for_its_tag():
    body = {"temperature": 1.0, **request_body("é"), "unheard_of": {"z": 1, "a": 2}}
    headers = {"anthropic-version": "2026-10-21", "anthropic-beta": "a,b"}
    with serve() as server:
        run = send([Row("r", "messages", body, headers=headers)], config_for(server))
    for seen in server.seen:
        assert json.dumps(without_tag("messages", seen.body)) == json.dumps(body)
        assert {name: seen.headers[name] for name in headers} == headers
    assert sorted(json.dumps(run.sent(call)) for call in run.calls) == sorted(json.dumps(s.body) for s in server.seen)


def test_tags_differ_by_route_and_run_and_lead_the_tools():
    tools = [{"name": "find", "description": "Finds.", "input_schema": {"type": "object"}}]
    with serve() as server:
        for folder in ("one", "two"):
            send(rows(3, tools=tools), config_for(server), folder)
    descriptions = {seen.body["tools"][0]["description"] for seen in server.seen}
    assert len(descriptions) == 4
    assert len(set(map(len, descriptions))) == 1
    assert {seen.body["system"][0]["text"] for seen in server.seen} == {PREFIX}


@pytest.mark.parametrize(
    ("model", "tagged"), [("claude-sonnet-4-6", True), ("claude-opus-5-5", False), ("ours", False)]
)
def test_signed_reasoning_is_tagged_unless_the_model_may_bind_it_to_the_prompt(model, tagged):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}
    body = request_body("q") | {"model": model}
    body["messages"] += [thought, {"role": "user", "content": "more"}]
    with serve() as server:
        run = send([Row("r", "messages", body)], replace(config_for(server), prices={"input": 3, "output": 15}))
    assert {seen.body != body for seen in server.seen} == {call.tagged for call in run.calls} == {tagged}


def test_the_first_call_of_each_prefix_goes_alone_and_the_rest_together():
    sample = [Row(f"r{n}", "messages", request_body(f"q{n}", system=f"{n % 2}{PREFIX}")) for n in range(16)]
    with serve(slow) as server:
        send(sample, config_for(server, concurrency=32))
    for prefix in {seen.body["system"][0]["text"] for seen in server.seen}:
        first, *rest = [seen for seen in server.seen if seen.body["system"][0]["text"] == prefix]
        assert all(seen.began >= first.ended for seen in rest)
        assert any(later.began < earlier.ended for earlier, later in pairwise(rest))


@pytest.mark.parametrize("kind", ["unmarked", "untagged"])
def test_a_row_that_writes_another_entry_does_not_stand_in_for_the_first_call(kind):
    sample = rows(5)
    if kind == "unmarked":
        sample[0].request["system"] = PREFIX
    else:
        for row in sample[1:]:
            row.request["messages"].insert(0, {"role": "assistant", "content": [{"type": "redacted_thinking"}]})
    with serve(slow) as server:
        send(sample, config_for(server), repeat=False)
    first, *rest = [seen for seen in server.seen if seen.route == "direct" and question(seen) != "q0"]
    assert all(seen.began >= first.ended for seen in rest)


def test_when_the_first_call_fails_the_next_goes_alone():
    async def answer(request, seen):
        await asyncio.sleep(0.02)
        return web.Response(status=400) if question(seen) == "q0" else web.json_response(message())

    with serve(answer) as server:
        send(rows(6), config_for(server), repeat=False)
    _, second, *rest = [seen for seen in server.seen if seen.route == "direct"]
    assert all(seen.began >= second.ended for seen in rest)


def test_turns_keep_their_order_in_time():
    sample = [
        Row(f"r{n}", "messages", request_body(f"q{n}", system=str(n)), conversation="c", timestamp_s=n)
        for n in (2, 0, 3, 1)
    ]
    with serve(slow) as server:
        send(sample, config_for(server), repeat=False)
    turns = [seen for seen in server.seen if seen.route == "gateway"]
    assert list(map(question, turns)) == ["q0", "q1", "q2", "q3"]
    assert all(later.began >= earlier.ended for earlier, later in zip(turns, turns[1:], strict=False))  # noqa: RUF007


def test_five_rows_are_repeated_byte_for_byte_on_every_route():
    with serve() as server:
        run = send(rows(20), config_for(server))
    assert Counter(Counter(seen.raw for seen in server.seen).values()) == {1: 30, 2: 10}
    assert [a.row.id for a, _ in run.repeats("direct")] == [a.row.id for a, _ in run.repeats("gateway")]


def test_a_translation_lists_what_capkit_dropped_and_added():
    body = {"model": MODEL, "messages": [{"role": "user", "content": "q"}], "frequency_penalty": 0.5}
    with serve() as server:
        run = send([Row("r", "chat", body)], config_for(server, {"api": "chat"}, output_limit=77))
    assert {seen.body["max_tokens"] for seen in server.seen} == {77}
    assert [list(fields) for fields in run.not_carried.values()] == [["root['frequency_penalty']"]]
    assert list(run.not_carried) == ["direct"]
    assert "77" in next(iter(run.plan.added))


def test_a_route_gets_its_model_its_extra_fields_and_the_rows_own_body():
    own = {"model": MODEL, "max_tokens": 5, "messages": [{"role": "user", "content": "own"}], "metadata": {"a": 1}}
    gateway = {"api": "chat", "model": "alias", "body": {"metadata": {"b": 2}}}
    with serve() as server:
        send(
            [Row("r", "messages", request_body("q"), requests={"gateway": own})], config_for(server, gateway), tag=False
        )
    sent = next(seen.body for seen in server.seen if seen.route == "gateway")
    assert sent == own | {"model": "alias", "metadata": {"a": 1, "b": 2}}


def test_one_model_for_several_is_refused():
    sample = [*rows(1), Row("other", "messages", request_body("q", model="claude-haiku-4-5"))]
    with serve() as server, pytest.raises(CapkitError, match="models = "):
        send(sample, config_for(server, {"model": "alias"}))
    assert not server.seen


def test_time_to_first_token_waits_for_content():
    start, block, *rest = events("Hello", " there")

    async def answer(request, seen):
        return await streamed(request, [start, block, b": ping\n\n", 0.1, rest[0], 0.1, *rest[1:]])

    with serve(answer) as server:
        run = send(rows(1, stream=True), config_for(server), repeat=False)
    for call in run.calls:
        assert 0.1 <= call.ttft_s < call.last_content_s <= call.total_s
        assert call.body["content"][0]["text"] == "Hello there"
        assert run.raw(call).startswith("event: message_start")


def test_keys_are_sent_but_never_stored_even_when_echoed(monkeypatch):
    monkeypatch.setenv("KEY", "sk-first-secret")
    monkeypatch.setenv("OTHER", "second-secret")

    async def echo(request, seen):
        text = f"{dict(request.headers)} {request.url}"
        return web.json_response(message(text), headers={"x-request-id": request.headers.get("x-api-key", "")})

    with serve(echo) as server:
        url = server.url.replace("//", "//user:third-secret@") + "/gateway?key=fourth-secret"
        headers = {"x-team": FromEnv("OTHER"), "x-gateway-key": "fifth-secret"}
        run = send(rows(2), config_for(server, {"base_url": url, "key_env": "KEY", "headers": headers}))
    routed = next(seen for seen in server.seen if seen.route == "gateway")
    assert (routed.headers["x-api-key"], routed.headers["x-team"]) == ("sk-first-secret", "second-secret")
    assert routed.url.endswith("/gateway/v1/messages?key=fourth-secret")
    assert not any("x-api-key" in seen.headers for seen in server.seen if seen.route == "direct")
    assert not [path.name for path in run.path.iterdir() if b"-secret" in path.read_bytes()]


@pytest.mark.parametrize("key", ["sk-1234", "upstream/secret"])
def test_a_key_that_another_route_echoes_is_not_stored(monkeypatch, key):
    monkeypatch.setenv("KEY", key)

    async def echo(request, seen):
        return web.Response(text=json.dumps(message(f"sent with {key}")).replace("/", "\\/"))

    with serve(echo) as server:
        run = send(rows(1), config_for(server, {"key_env": "KEY"}))
    assert {call.body["content"][0]["text"].rstrip("*") for call in run.calls} == {"sent with "}


def test_a_missing_key_stops_the_run_before_any_call():
    with serve() as server, pytest.raises(CapkitError, match="`NO_SUCH_KEY`, which is not set"):
        send(rows(2), config_for(server, {"key_env": "NO_SUCH_KEY"}))
    assert not server.seen
    assert not Path("runs").exists()


def test_a_redirect_is_not_followed():
    with serve() as elsewhere:

        async def answer(request, seen):
            return web.Response(status=307, headers={"location": elsewhere.url + "/x"})

        with serve(answer) as server, pytest.raises(CapkitError, match="follows no redirect"):
            send(rows(5), config_for(server))
    assert not elsewhere.seen


@pytest.mark.parametrize(("no_proxy", "proxied"), [("", True), ("127.0.0.1", False)])
def test_proxy_variables_are_honoured(monkeypatch, no_proxy, proxied):
    with serve() as proxy, serve() as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", no_proxy)
        send(rows(1), config_for(server))
    assert (bool(proxy.seen), bool(server.seen)) == (proxied, not proxied)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_certificate_is_trusted_only_when_named(monkeypatch, variable):
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    with serve(ssl_context=context) as server:
        with pytest.raises(CapkitError, match="certificate is not trusted"):
            send(rows(1), config_for(server, retries=0), "untrusted")
        monkeypatch.setenv(variable, "ca.pem")
        assert not any(call.error for call in send(rows(1), config_for(server), "trusted").calls)


ADAPTERS = """
import json
from scripted import events, message

def plain(body):
    body["messages"].clear()
    return message("plain")

async def awaited(body, headers):
    return message(headers["anthropic-version"])

def yielded(body):
    yield from events("yiel", "ded")

async def objects(body):
    for event in events("obj", "ects"):
        yield json.loads(event.partition(b"data: ")[2])

def broken(body):
    raise RuntimeError("sk-unknown-secret")
"""


@pytest.fixture
def through_function(monkeypatch):
    Path("adapters.py").write_text(ADAPTERS, encoding="utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name):
        with serve() as server:
            config = config_for(server)
            routes = config.routes | {"gateway": Route("messages", call=f"adapters:{name}")}
            return send(rows(2), replace(config, routes=routes), "run")

    yield run
    sys.modules.pop("adapters", None)


@pytest.mark.parametrize(
    ("name", "text"), [("plain", "plain"), ("awaited", "2023-06-01"), ("yielded", "yielded"), ("objects", "objects")]
)
def test_a_function_can_be_a_route(through_function, name, text):
    run = through_function(name)
    assert {routed.body["content"][0]["text"] for _, routed in run.pairs("gateway")} == {text}
    assert all(row.request["messages"] for row in run.rows)


def test_a_function_that_raises_is_named_without_its_message(through_function):
    with pytest.raises(CapkitError, match="raised RuntimeError"):
        through_function("broken")
    assert b"secret" not in Path("run/calls.jsonl").read_bytes()


def test_sending_works_inside_a_running_event_loop():
    async def cell(server):
        return send(rows(2), config_for(server))

    with serve() as server:
        assert len(asyncio.run(cell(server)).calls) == 8


def test_the_folder_is_private_small_and_ignored_by_git():
    subprocess.run(["git", "init", "-q"], check=True)
    sample = [Row(f"r{n}", "messages", request_body("q" * n, system=PREFIX * 15)) for n in range(1, 61)]
    with serve() as server:
        run = send(sample, config_for(server))
    assert sum(path.stat().st_size for path in run.path.iterdir()) < 4 * len(PREFIX * 15)
    assert not subprocess.run(["git", "status", "--porcelain"], capture_output=True, check=True).stdout
    if os.name == "posix":
        assert not [path for path in [run.path, *run.path.iterdir()] if path.stat().st_mode & 0o077]
    stored = load_run(run.path)
    assert (stored.rows, stored.calls) == (run.rows, run.calls)


def test_a_folder_of_other_files_is_not_taken_over(tmp_path):
    Path("notes.txt").touch()
    with serve() as server, pytest.raises(CapkitError, match="new or empty folder"):
        send(rows(1), config_for(server), tmp_path)
    assert not Path(".gitignore").exists()


def test_a_background_request_waits_for_its_answer_and_a_namespace_bears_the_tag():
    tools = [{"type": "namespace", "name": "crm", "description": "Accounts.", "tools": []}]
    body = {"model": "gpt-4o", "input": "Hello", "max_output_tokens": 20, "background": True, "tools": tools}
    with serve() as server:
        config = Config(routes={"direct": Route("responses", f"{server.url}/direct")})
        run = send([Row("r", "responses", body)], config, repeat=False)
    [seen] = server.seen
    assert "background" not in seen.body
    assert run.plan.added == {"background mode switched off, on every route": 1}
    assert seen.body["tools"][0]["description"].startswith("[capkit ")
