"""A recorded response counts as a failure exactly when it is one."""

import json
import random
from base64 import b64encode

import pytest
from answers import recorded
from scripted import events, message, request_body

from capkit import CapkitError, load_run, read_sample, read_usage, send
from capkit.apis.answers import read_answer
from capkit.calls import Row
from capkit.config import Config
from capkit.runs import load, recorded_run
from capkit.runs.folder import rows_sha256


def delta(index, **fields):
    return {"contentBlockDelta": {"contentBlockIndex": index, "delta": fields}}


CONVERSE = [
    {"messageStart": {"role": "assistant"}},
    delta(0, reasoningContent={"text": "Hm."}),
    delta(0, reasoningContent={"signature": "sig"}),
    delta(1, text="One "),
    delta(1, text="moment."),
    {"contentBlockStart": {"contentBlockIndex": 2, "start": {"toolUse": {"name": "find", "toolUseId": "t"}}}},
    delta(2, toolUse={"input": '{"a"'}),
    delta(2, toolUse={"input": ": 1}"}),
    {"messageStop": {"stopReason": "tool_use"}},
    {"metadata": {"usage": {"inputTokens": 9, "outputTokens": 4, "totalTokens": 13}}},
]


def row(**responses):
    return Row("r", "messages", request_body("q"), responses=responses)


def call_of(response):
    return load.recorded_calls([row(direct=response)])[0]


def test_converse_events_make_the_unstreamed_body():
    call = call_of(CONVERSE)
    assert (call.error, call.api, call.usage.output_tokens) == (None, "converse", 4)
    assert call.body["output"]["message"]["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "sig"}}},
        {"text": "One moment."},
        {"toolUse": {"name": "find", "toolUseId": "t", "input": {"a": 1}}},
    ]
    assert call_of(CONVERSE[:4]).error == "stream_truncated"
    assert call_of([*CONVERSE[:4], {"throttlingException": {"message": "Slow down."}}]).error == "stream_error"


def test_a_models_own_events_are_taken_out_of_bedrocks_chunks():
    chunks = [{"chunk": {"bytes": b64encode(event.partition(b"data:")[2]).decode()}} for event in events("a", "b")]
    call = call_of(chunks)
    assert (call.error, call.api, read_answer(call.body).text) == (None, "messages", "ab")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_junk_in_bedrocks_events_never_raises():
    chance = random.Random(0)
    for _ in range(1500):
        stream = json.loads(json.dumps([*CONVERSE, {"chunk": {"bytes": "e30="}}, delta(1, citation={"title": "t"})]))
        for _ in range(3):
            parent, key = chance.choice(list(places(stream)))
            parent[key] = chance.choice([None, 1, "é", [], {}, [None], {"text": []}, {"citations": "x"}])
        call = call_of(stream)
        assert call.error or read_answer(call.body)


@pytest.mark.parametrize("foreign", [{"message": {"content": "Hi."}, "done": True}, 'data: {"type": "chunk"}\n\n'])
def test_a_route_in_an_unknown_api_is_refused_rather_than_accused(foreign):
    with pytest.raises(CapkitError, match="`responses` for `gateway`"):
        recorded_run([row(direct=message(), gateway=foreign)])
    for failure in ("<html>Bad gateway</html>", {"error": {"message": "Overloaded"}}):
        assert recorded_run([row(direct=message(), gateway=failure)]).calls[1].error


def test_recorded_responses_are_read_once(monkeypatch):
    read, read_call = [], load.read_call
    monkeypatch.setattr(load, "read_call", lambda *given: read.append(given) or read_call(*given))
    assert len(send([row(direct=message(), gateway=message())], Config()).calls) == len(read) == 2


def test_a_stream_outside_ascii_is_held_compactly_and_reads_the_same(tmp_path):
    text = b"".join(events("naïve 🙂", *"abc" * 100)).decode()
    line = {"id": "r", "request": request_body("q"), "responses": {"direct": text}}
    (tmp_path / "s.jsonl").write_text(json.dumps(line), encoding="utf-8")
    sample = read_sample("s.jsonl")
    assert not isinstance(sample.rows[0].responses["direct"], str)
    assert rows_sha256(sample.rows) == rows_sha256([row(direct=text)])
    run = load_run(send(sample, Config()).path)
    assert (run.raw(run.calls[0]), run.calls[0].body) == (text, call_of(text).body)


def test_real_responses_fail_exactly_when_they_failed(shared_data):
    failed_under_a_200 = []
    for exchange in recorded(shared_data, "exchanges"):
        if exchange["api"] == "other":
            continue
        call = call_of(next(value for key, value in exchange.items() if key.startswith("response")))
        if exchange["status"] != 200:
            assert call.error, exchange["id"]
        elif call.error:
            failed_under_a_200.append(call.error)
        elif "response_events" in exchange:
            assert (call.api, bool(read_usage(call.body).output_tokens)) == (exchange["api"], True), exchange["id"]
    assert sorted(failed_under_a_200) == ["not_an_answer"] * 2 + ["stream_error"] * 2  # two were only queued
