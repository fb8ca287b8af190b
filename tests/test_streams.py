import json

import orjson
import pytest
from answers import junk, recorded, sse
from hypothesis import given
from hypothesis import strategies as st

from capkit import CapkitError, assemble_stream
from capkit.apis import response_api
from capkit.apis.answers import is_error, read_answer
from capkit.apis.streams import read_stream

START = {"type": "message_start", "message": {"type": "message", "usage": {"input_tokens": 9, "output_tokens": 1}}}
END = {
    "type": "message_delta",
    "delta": {"stop_reason": "end_turn"},
    "usage": {"input_tokens": None, "output_tokens": 7},
}


def block(index, start, *deltas):
    events = [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    return [{"type": "content_block_start", "index": index, "content_block": start}, *events]


def chunk(finish=None, **delta):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def stream_of(api, pieces):
    if api == "messages":
        return sse(START, *block(0, {"type": "text", "text": ""}, *({"text": piece} for piece in pieces)), END)
    if api == "chat":
        return sse(*(chunk(content=piece) for piece in pieces), chunk("stop"), "[DONE]")
    if api == "gemini":
        parts = ({"candidates": [{"content": {"parts": [{"text": piece}]}}]} for piece in pieces)
        return sse(*parts, {"candidates": [{"finishReason": "STOP"}]})
    deltas = ({"type": "response.output_text.delta", "output_index": 0, "delta": piece} for piece in pieces)
    return sse(*deltas, {"type": "response.completed", "response": {"status": "completed", "output": []}})


APIS = st.sampled_from(["messages", "chat", "responses", "gemini"])


@given(APIS, st.lists(st.text(min_size=1), min_size=1), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_any_chunking_and_line_ending_gives_the_same_text(api, pieces, newline, comments):
    text = "\ufeff" + stream_of(api, pieces).replace("\n\n", "\n\n: ping\n\n" if comments else "\n\n")
    text = text.replace("\n", newline)
    stream = read_stream(text)
    assert (response_api(stream.body), stream.finished, stream.error) == (api, True, False)
    assert read_answer(stream.body).text == "".join(pieces)
    assert [text[end - 1 : end + 1] for end in stream.content_ends] == ["}" + newline[0]] * len(pieces)


@given(APIS, st.floats(0, 1))
def test_a_stream_cut_before_its_ending_is_unfinished(api, share):
    text = stream_of(api, ["one", "two"])
    last_content = read_stream(text).content_ends[-1]
    assert not read_stream(text[: int(last_content * share)]).finished


def test_messages_usage_is_cumulative_and_unknown_fields_stay():
    thought = block(0, {"type": "thinking", "thinking": "", "new": 1}, {"thinking": "hm"}, {"signature": "S"})
    call = block(1, {"type": "tool_use", "input": {}}, {"partial_json": '{"a"'}, {"partial_json": ": 1}"})
    body = assemble_stream(sse(START, *thought, *call, END | {"novel": True}, END))
    assert body["usage"] == {"input_tokens": 9, "output_tokens": 7}
    assert body["novel"] is True
    assert body["content"] == [
        {"type": "thinking", "thinking": "hm", "new": 1, "signature": "S"},
        {"type": "tool_use", "input": {"a": 1}},
    ]


def test_chat_extensions_are_joined_by_index_and_type():
    details = [
        {"type": "reasoning.text", "index": 0, "format": "f", "text": "a"},
        {"type": "reasoning.text", "index": 0, "format": "f", "text": "b", "signature": "S"},
        {"type": "reasoning.encrypted", "index": 0, "data": "D"},
    ]
    usage = {"choices": [], "usage": {"prompt_tokens": 3}, "obfuscation": "x"}
    body = assemble_stream(sse(*(chunk(role="assistant", reasoning_details=[item]) for item in details), usage))
    assert body["choices"][0]["message"]["role"] == "assistant"
    assert body["choices"][0]["message"]["reasoning_details"] == [details[1] | {"text": "ab"}, details[2]]
    assert (body["usage"], "obfuscation" in body) == ({"prompt_tokens": 3}, False)


@pytest.mark.parametrize(("indexes", "names"), [((0, 1), ["f", "f"]), ((None, None), ["f", "f"]), ((0, 0), ["ff"])])
def test_only_calls_that_share_an_index_are_glued(indexes, names):
    calls = [{"index": i, "id": f"c{n}", "function": {"name": "f", "arguments": "{}"}} for n, i in enumerate(indexes)]
    body = assemble_stream(sse(*(chunk(tool_calls=[call]) for call in calls)))
    assert [call.name for call in read_answer(body).tool_calls] == names


def test_encrypted_reasoning_is_taken_from_the_finished_item():
    item = {"type": "reasoning", "id": "rs"}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item | {"encrypted_content": "E"}}
    body = assemble_stream(sse(done, {"type": "response.completed", "response": {"output": [item]}}))
    assert read_answer(body).signatures == ("E",)


def test_gemini_keeps_thought_apart_and_its_late_signature():
    parts = [{"text": "hm", "thought": True}, {"text": "a"}, {"text": "b"}, {"text": "", "thoughtSignature": "S"}]
    chunks = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    for text in (sse(*chunks), json.dumps(chunks)):
        content = assemble_stream(text)["candidates"][0]["content"]
        assert content["parts"] == [parts[0], {"text": "ab", "thoughtSignature": "S"}]


@pytest.mark.parametrize(
    "text",
    [
        sse(START, {"type": "error", "error": {"type": "overloaded_error"}}),
        sse(START) + "event: error\ndata: upstream went away\n\n",
        sse(chunk(content="a"), {"error": {"code": 500}}, "[DONE]"),
        sse(chunk("overloaded_error"), "[DONE]"),
        sse(chunk(content="a") | {"x_groq": {"error": "over capacity"}}),
        sse({"type": "response.failed", "response": {"status": "failed"}}),
    ],
)
def test_errors_under_a_200(text):
    stream = read_stream(text)
    assert stream.error and is_error(stream.body)


def test_split_emoji_and_multiline_data():
    halves = sse(chunk(content="\ud83d"), chunk(content="\ude00"))
    assert read_answer(assemble_stream(halves)).text == "😀"
    lines = json.dumps(chunk(content="a"), indent=1).replace("\n", "\ndata: ")
    assert read_answer(assemble_stream(sse(lines))).text == "a"


@pytest.mark.parametrize("text", ["", "<html>", "data: [DONE]\n\n", "data: " + "[" * 5000, None])
def test_what_is_no_stream_is_refused(text):
    with pytest.raises(CapkitError, match="data:"):
        assemble_stream(text)


KINDS = ["message_start", "message_delta", "content_block_start", "content_block_delta", "response.completed"]
KINDS += ["response.output_item.added", "response.output_text.delta", "response.function_call_arguments.delta"]
MEMBERS = ["message", "delta", "content_block", "response", "item", "index"]
EVENTS = (
    st.fixed_dictionaries({"type": st.sampled_from(KINDS)}, optional=dict.fromkeys(MEMBERS, junk))
    | st.builds(lambda delta: {"choices": [{"delta": delta}]}, junk)
    | st.builds(lambda call: chunk(tool_calls=[call]), junk)
    | st.builds(lambda part: {"candidates": [{"content": {"parts": [part]}}]}, junk)
    | junk
)


@given(st.lists(EVENTS, max_size=6))
def test_junk_events_give_a_storable_body(events):
    body = read_stream(sse(*events)).body
    assert orjson.loads(orjson.dumps(body)) == body
    assert isinstance(read_answer(body).text, str)


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (
            {
                "content": [
                    {"type": "thinking", "signature": "S"},
                    {"type": "tool_use", "name": "f", "input": {"signature": "no"}},
                ],
                "stop_reason": "tool_use",
            },
            "tool_call",
        ),
        (
            {
                "choices": [
                    {
                        "message": {"tool_calls": [{"id": "c__thought__S", "function": {"name": "f"}}]},
                        "finish_reason": "length",
                    }
                ]
            },
            "length",
        ),
        (
            {
                "output": [
                    {"type": "reasoning", "encrypted_content": '[{"signature": "S"}]'},
                    {"type": "function_call", "name": "f"},
                ],
                "status": "completed",
            },
            "tool_call",
        ),
        (
            {
                "candidates": [
                    {
                        "content": {"parts": [{"functionCall": {"name": "f"}, "thoughtSignature": "S"}]},
                        "finishReason": "SAFETY",
                    }
                ]
            },
            "refusal",
        ),
        (
            {
                "output": {
                    "message": {"content": [{"reasoningContent": {"redactedContent": "S"}}, {"toolUse": {"name": "f"}}]}
                },
                "stopReason": "new",
            },
            "other",
        ),
    ],
)
def test_an_answer_reads_the_same_in_every_api(body, ending):
    answer = read_answer(body)
    assert (answer.signatures, [call.name for call in answer.tool_calls], answer.ending) == (("S",), ["f"], ending)


def events_of(text):
    return [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data:") and "[DONE]" not in line[:13]]


def by_anthropic(events):
    from anthropic.lib.streaming._beta_messages import accumulate_event

    snapshot, buffers = None, {}
    for event in events:
        if event["type"] != "ping":
            snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers, request_headers={})
    return snapshot


def by_openai_chat(events):
    from openai._models import construct_type
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(construct_type(type_=ChatCompletionChunk, value=event))
    return state.current_completion_snapshot


def by_openai_responses(events):
    from openai import omit
    from openai._models import construct_type
    from openai.lib.streaming.responses import ResponseStreamState
    from openai.types.responses import ResponseStreamEvent

    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    return state._completed_response


ACCUMULATORS = {"messages": by_anthropic, "chat": by_openai_chat, "responses": by_openai_responses}


def test_recorded_streams_assemble(shared_data):
    rows = [row for row in recorded(shared_data, "exchanges") if "response_sse" in row and row["api"] != "other"]
    streams = [(row["api"], read_stream(row["response_sse"])) for row in rows]
    assert len(streams) > 330
    assert sum(stream.error for _, stream in streams) == 2
    assert all(stream.error or (stream.finished and response_api(stream.body) == api) for api, stream in streams)


def disagreements(ours, theirs, key=""):
    """The keys at which the official client has a value that we lack. It drops many that we keep."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {found for name in theirs for found in disagreements(ours.get(name), theirs[name], name)}
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return {found for pair in zip(ours, theirs, strict=True) for found in disagreements(*pair, key)}
    glued_label = isinstance(ours, str) and isinstance(theirs, str) and key in ("role", "format", "channel", "id")
    return set() if not theirs or ours == theirs or (glued_label and theirs.startswith(ours)) else {key}


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize(("api", "at_least"), [("messages", 60), ("chat", 180), ("responses", 40)])
@pytest.mark.slow
def test_recorded_streams_agree_with_the_official_clients(shared_data, api, at_least):
    accepted = 0
    for row in recorded(shared_data, "exchanges"):
        if row["api"] != api or "response_sse" not in row or read_stream(row["response_sse"]).error:
            continue
        try:
            theirs = ACCUMULATORS[api](events_of(row["response_sse"])).to_dict(mode="json", warnings=False)
        except (RuntimeError, IndexError):
            continue
        ours = assemble_stream(row["response_sse"])
        if api == "chat" and isinstance(ours["choices"][0]["message"]["content"], list):
            assert read_answer(ours).text == "144"  # Mistral's content parts, of which the client keeps only "44"
            continue
        accepted += 1
        one, other = read_answer(ours), read_answer(theirs)
        assert (one.text, one.tool_calls, one.ending) == (other.text, other.tool_calls, other.ending), row["id"]
        # It keeps a tool call's stream index, and fuses reasoning items of two types.
        assert disagreements(ours, theirs) <= ({"index", "reasoning_details"} if api == "chat" else set())
    assert accepted >= at_least
