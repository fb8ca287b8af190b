"""Answers against their own requests and their API, in a replay."""

import json
import socket

import pytest

from capkit.apis.asked import constraints_of
from capkit.apis.streams import read_stream
from capkit.apis.translate import translate
from capkit.calls import Row
from capkit.checks import response_findings
from capkit.checks.validity import fits, unreadable
from capkit.config import Config
from capkit.diff import diff_run
from capkit.runs import recorded_run
from capkit.runs.records import Exchange, read_call
from capkit.sample import parse_row
from capkit.sandbox.answers import encode, events_of

SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]}
TOOLS = {"tools": [{"name": "StockCheck", "input_schema": SCHEMA}]}
FORMAT = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}


def said(text="Fine.", tokens=9, stop="end_turn", calls=()):
    content = [
        {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": own} for n, (name, own) in enumerate(calls)
    ]
    fields = {"type": "message", "role": "assistant", "content": content or [{"type": "text", "text": text}]}
    return fields | {
        "stop_reason": "tool_use" if calls else stop,
        "usage": {"input_tokens": 9, "output_tokens": tokens},
    }


def findings(fields, direct, routed, codes=("request_ignored", "answer_unreadable"), rows=8):
    def row(n):
        request = {"model": "claude-sonnet-4-6", "max_tokens": 64, "messages": [{"role": "user", "content": str(n)}]}
        answers = {name: answer | {"id": f"{name}{n}"} for name, answer in (("direct", direct), ("gateway", routed))}
        return parse_row({"api": "messages", "request": request | fields, "responses": answers}, "row", str(n))

    run = recorded_run([row(n) for n in range(rows)], Config())
    return [one for one in response_findings(run, diff_run(run)) if one.code in codes]


GOOD_CALL = ("StockCheck", {"zone": "a"})


@pytest.mark.parametrize(
    ("fields", "good", "bad", "words"),
    [
        (FORMAT, said('{"zone": "a"}'), said("Zone a."), "not JSON"),
        (FORMAT, said('{"zone": "a"}'), said('{"area": "a"}'), "output schema"),
        (TOOLS, said(calls=[GOOD_CALL]), said(calls=[("stockcheck", {"zone": "a"})]), "another case"),
        (TOOLS, said(calls=[GOOD_CALL]), said(calls=[("search", {})]), "does not declare"),
        (TOOLS, said(calls=[GOOD_CALL]), said(calls=[("StockCheck", {"zone": 1})]), "fit their schemas"),
        (TOOLS | {"tool_choice": {"type": "any"}}, said(calls=[GOOD_CALL]), said(), "demands one"),
        (TOOLS | {"tool_choice": {"type": "none"}}, said(), said(calls=[GOOD_CALL]), "forbids"),
        ({}, said(tokens=64, stop="max_tokens"), said(tokens=81), "output limit"),
        ({}, said(), said() | {"content": [{"type": "text"}]}, "`content[].text` is missing"),
    ],
)
def test_a_breach_is_the_routes_unless_the_baseline_shares_it(fields, good, bad, words):
    (finding,) = findings(fields, good, bad)
    assert (finding.severity, finding.count, words in finding.message) == ("loss", 8, True)
    assert not findings(fields, bad, bad) + findings(fields, good, good)


@pytest.mark.parametrize("api", ["chat", "responses", "gemini", "converse"])
def test_an_output_schema_is_read_in_every_api(api):
    request = {"model": "acme", "max_tokens": 64, "messages": [{"role": "user", "content": "Hi"}]} | FORMAT
    assert constraints_of(translate(request, "messages", api, 64)[0]).output_schema == SCHEMA


def test_a_request_without_a_tool_choice_forbids_no_tool():
    assert not findings(TOOLS, said(), said(calls=[GOOD_CALL]))


def test_a_cut_answer_need_not_be_json_and_a_count_may_differ_a_little():
    assert not findings(FORMAT, said('{"zone": "a"}'), said('{"zo', 64, "max_tokens"))
    assert not findings({}, said(tokens=64, stop="max_tokens"), said(tokens=80, stop="max_tokens"))


def test_an_ignored_limit_is_not_called_a_relabelled_ending():
    both = ("request_ignored", "stop_reason_collapsed")
    assert [one.code for one in findings({}, said(tokens=64, stop="max_tokens"), said(tokens=300), both)] == [both[0]]


def test_a_dropped_redacted_block_is_not_called_a_lost_signature():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "Ab3" * 12}
    sealed = {"type": "redacted_thinking", "data": "Cd4" * 12}
    direct, routed = (said() | {"content": [*own, *said()["content"]]} for own in ([thought, sealed], [thought]))
    (finding,) = findings({}, direct, routed, ("signature_lost",))
    assert finding.message.startswith("Blocks of redacted thinking are missing")


def test_an_answer_in_another_apis_envelope_has_not_arrived():
    chat = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Fine."}, "finish_reason": "stop"}]}

    def breaches(api, body=chat, stream=False):
        exchange = Exchange("r", "gateway", status=200, stream=stream, headers={"server": "x"}, text=json.dumps(body))
        call = read_call(exchange, Row("r", api, {}), api)
        return unreadable(call.body, call.breaches)

    assert breaches("chat") == []
    assert breaches("messages") == ["the answer is in the form of the chat API, on a route that speaks messages"]
    assert breaches("chat", stream=True) == ["one body comes where a stream was asked for"]
    assert breaches("messages", said() | {"content": {"text": "Fine."}}) == [
        "`content` holds a dict, which the API does not allow there"
    ]


THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "Ab3"}
MESSAGES = encode(events_of(said() | {"content": [THINKING, *said()["content"]]})).decode()
CHAT = encode([{"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, "id": "a"}]}}]}, "[DONE]"]).decode()
ITEM = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
RESPONSES = encode(
    [
        {"type": "response.created", "response": {"id": "r1"}},
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "message", "content": []}},
        {"type": "response.content_part.added", "output_index": 0, "content_index": 0},
        {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": "Hi"},
        {"type": "response.completed", "response": {"output": [ITEM], "id": "r1"}},
    ]
).decode()


@pytest.mark.parametrize(
    ("stream", "old", "new", "words"),
    [
        (MESSAGES, "event: content_block_delta\n", "", "no `event:` line"),
        (MESSAGES, '"signature_delta"', '"thinking_delta","thinking":""', "`signature` comes inside"),
        (MESSAGES, '"thinking_delta","thinking"', '"text_delta","text"', "does not match"),
        (MESSAGES, '"index":1', '"index":2', "count up"),
        (MESSAGES, "message_start", "message_begin", "does not open"),
        (MESSAGES, "content_block_stop", "ping", "no `content_block_stop`"),
        (CHAT, '{"index":0,"id"', '{"index":-1,"id"', "count up"),
        (
            CHAT,
            'data: {"ch',
            'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\ndata: {"ch',
            "after its",
        ),
        (CHAT, "data: [DONE]", "data: oops\n\ndata: [DONE]", "not JSON"),
        (RESPONSES, "content_part.added", "in_progress", "before its `response.content_part.added`"),
        (RESPONSES, "response.created", "response.queued", "does not open"),
        (RESPONSES, '"delta":"Hi"', '"delta":"H"', "do not add up"),
        (RESPONSES, '],"id":"r1"', '],"id":"r2"', "`id` changes"),
    ],
    ids=lambda value: value[:20],
)
def test_what_the_lenient_reader_repairs_in_a_stream_is_noted(stream, old, new, words):
    assert read_stream(stream).breaches == ()
    assert words in " ".join(read_stream(stream.replace(old, new)).breaches)


def test_the_vendors_own_answers_are_all_readable(shared_data):
    rows = map(json.loads, (shared_data / "recorded" / "exchanges.jsonl").read_text(encoding="utf-8").splitlines())
    own = [row for row in rows if row["host"] in ("api.anthropic.com", "api.openai.com") and row["status"] == 200]
    breaches = []
    for row in (row for row in own if row["api"] != "other" and "rig" not in row["source"]):  # rig redacts its streams
        stream = read_stream(row.get("response_sse") or json.dumps(row["response"]))
        breaches += unreadable(stream.body, stream.breaches) if stream.finished else []
    assert len(own) > 500
    assert not breaches


def test_a_users_schema_can_neither_fetch_nor_hang_nor_raise(monkeypatch):
    fetched = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *where, **_: fetched.append(where) or [])
    slow, draft = "a" * 60 + "!", "http://json-schema.org/draft-07/schema#"
    unions = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": False}
    assert fits(1, {"$ref": "http://127.0.0.1:9/schema.json"})
    assert fits([slow], {"items": {"$schema": draft, "pattern": "^(a+)+$"}})
    assert fits({slow: 1}, {"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False})
    assert fits(1, {"$ref": "#/$defs/d0", "$defs": unions})
    assert all(fits(1, schema) for schema in ({"$ref": "#"}, {"type": "OBJECT"}, {"minimum": "a"}, [1]))
    assert not fits([1], {"$schema": draft, "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"type": "string"}}})
    assert not fetched


@pytest.mark.parametrize(("direct", "codes"), [("early", ["signature_moved"]), ("late", [])])
def test_a_signature_that_comes_only_at_the_end_is_the_routes_unless_the_baselines_does_too(direct, codes):
    signed = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAA" + "k3Zq" * 20}
    events = [
        {"type": "response.created", "response": {"id": "r1"}},
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "reasoning", "summary": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": signed},
        {"type": "response.completed", "response": {"output": [signed], "id": "r1", "status": "completed"}},
    ]
    unsigned = events[2] | {"item": events[1]["item"]}
    streams = {"early": encode(events).decode(), "late": encode([*events[:2], unsigned, events[3]]).decode()}
    request = {"model": "gpt-5.4", "input": "Hi", "stream": True}
    row = Row("1", "responses", request, responses={"direct": streams[direct], "gateway": streams["late"]})
    run = recorded_run([row])
    assert [one.code for one in response_findings(run, diff_run(run)) if one.code.startswith("signature")] == codes
