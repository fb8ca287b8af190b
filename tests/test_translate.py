import copy
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_lines import read_lines

from capkit.apis.translate import Untranslatable, translate
from capkit.config import Config, Route
from capkit.replay.prepare import body_for
from capkit.sample import parse_row

DIRECTIONS = [("messages", "chat"), ("chat", "messages"), ("chat", "responses"), ("messages", "responses")]
HOUR = {"type": "ephemeral", "ttl": "1h"}
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "string"}, "a": {"type": "integer"}},
    "additionalProperties": False,
}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "sig"}
ASK = [{"role": "user", "content": "Hi"}]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def call(arguments="{}", call_id="c1"):
    return {"id": call_id, "type": "function", "function": {"name": "find", "arguments": arguments}}


FULL = {
    "model": "claude",
    "max_tokens": 4000,
    "stream": True,
    "cache_control": HOUR,
    "system": [text("Rules", cache_control=HOUR), text("Notes")],
    "tools": [{"name": "find", "description": "Finds.", "input_schema": SCHEMA, "strict": True, "cache_control": HOUR}],
    "tool_choice": {"type": "tool", "name": "find", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": {
        "effort": "high",
        "format": {"type": "json_schema", "schema": SCHEMA},
    },
    "stop_sequences": ["END"],
    "metadata": {"user_id": "u1"},
    "service_tier": "standard_only",
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
                {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
                {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BBBB"}},
                {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}},
                text("Question", cache_control=HOUR),
            ],
        },
        {
            "role": "assistant",
            "content": [
                THOUGHT,
                {"type": "redacted_thinking", "data": "opaque"},
                text("Looking."),
                {
                    "type": "tool_use",
                    "id": "t1",
                    "name": "find",
                    "input": {"z": "é", "a": 2**70},
                    "cache_control": HOUR,
                },
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "t1", "content": [text("Found")], "cache_control": HOUR},
                text("And?"),
            ],
        },
        {"role": "system", "content": "A reminder"},
    ],
}


def test_messages_to_chat_and_back_loses_nothing():
    before = json.dumps(FULL)
    chat, lost = translate(FULL, "messages", "chat", 99)
    assert (lost, translate(chat, "chat", "messages", 99)) == ([], (FULL, []))
    assert json.dumps(FULL) == before


def test_chat_spelling():
    chat, _ = translate(FULL, "messages", "chat", 99)
    system, user, assistant, tool, _, reminder = chat["messages"]
    assert system["content"][0]["cache_control"] == tool["cache_control"] == chat["tools"][0]["cache_control"] == HOUR
    assert user["content"][0]["image_url"] == {"url": "data:image/png;base64,AAAA"}
    assert user["content"][2]["file"]["file_data"] == "data:application/pdf;base64,BBBB"
    assert assistant["thinking_blocks"][0] == assistant["content_blocks"][0] == THOUGHT
    assert assistant["tool_calls"][0]["function"]["arguments"] == f'{{"z":"é","a":{2**70}}}'
    assert reminder == {"role": "system", "content": "A reminder"}
    assert chat["tools"][0]["function"]["parameters"] is SCHEMA
    assert (chat["stop"], chat["user"], chat["reasoning_effort"]) == (["END"], "u1", "high")
    assert (chat["parallel_tool_calls"], chat["stream_options"]) == (False, {"include_usage": True})


@pytest.mark.parametrize(
    ("thinking", "reasoning", "lost"),
    [
        ({"type": "enabled", "budget_tokens": 2000}, {"max_tokens": 2000}, ["root['output_config']['effort']"]),
        ({"type": "disabled"}, {"enabled": False}, ["root['output_config']['effort']"]),
        ({"type": "adaptive"}, {"enabled": True, "effort": "high"}, []),
    ],
)
def test_thinking_in_openrouters_spelling(thinking, reasoning, lost):
    request = FULL | {"thinking": thinking}
    before = json.dumps(request)
    chat, not_carried = translate(request, "messages", "chat", 99, "reasoning")
    assert (chat["reasoning"], not_carried, json.dumps(request)) == (reasoning, lost, before)
    assert not {"thinking", "reasoning_effort", "thinking_blocks", "content_blocks"} & {*chat, *chat["messages"][2]}
    back = translate(chat, "chat", "messages", 99)[0]
    assert (back["thinking"], back["messages"]) == (thinking, FULL["messages"])
    assert "root['thinking']" in translate(request, "messages", "responses", 99, "reasoning")[1]


@pytest.mark.parametrize(
    ("host", "setting", "field"),
    [
        ("openrouter.ai", None, "reasoning"),
        ("not-openrouter.ai", None, "thinking"),
        ("localhost:4000", "reasoning", "reasoning"),
    ],
)
def test_a_route_gets_thinking_in_the_one_field_that_it_reads(host, setting, field):
    config = Config(routes={"r": Route(api="chat", base_url=f"https://{host}/v1", thinking_field=setting)})
    row = parse_row(FULL | {"messages": ASK}, "", "row")
    assert body_for(row, "r", config)[0].keys() & {"thinking", "reasoning"} == {field}


def test_responses_spelling():
    body, lost = translate(FULL, "messages", "responses", 99)
    kinds = [item.get("role") or item["type"] for item in body["input"]]
    assert kinds == [
        "system",
        "user",
        "reasoning",
        "assistant",
        "function_call",
        "function_call_output",
        "user",
        "system",
    ]
    assert lost == ["root['messages'][*]['content'][*]['type']", "root['stop_sequences']"]
    assert json.dumps(body).count('"ttl": "1h"') == json.dumps(FULL).count('"ttl": "1h"')
    assert json.loads(body["input"][2]["encrypted_content"])[0] == THOUGHT
    assert body["input"][1]["content"][3] == {"type": "input_text", "text": "Body"}
    assert body["tool_choice"] == {"type": "function", "name": "find"}
    assert body["text"]["format"]["schema"] is SCHEMA
    assert (body["max_output_tokens"], body["reasoning"], body["store"]) == (4000, {"effort": "high"}, False)
    assert "stream_options" not in body


def test_responses_keeps_chats_defaults():
    tool = {"type": "function", "function": {"name": "find", "parameters": SCHEMA}}
    body, _ = translate({"messages": ASK, "tools": [tool]}, "chat", "responses", 99)
    assert body["tools"][0]["strict"] is False
    assert set(body) == {"input", "tools", "store"}


def test_output_limit_is_added_only_where_required():
    assert translate({"messages": ASK}, "chat", "messages", 99)[0] == {"max_tokens": 99, "messages": ASK}
    assert translate({"messages": ASK, "max_completion_tokens": 7}, "chat", "messages", 99)[0]["max_tokens"] == 7


@pytest.mark.parametrize("target", ["messages", "responses"])
def test_a_marker_on_a_chat_message_moves_to_its_last_block(target):
    request = {"messages": [{"role": "user", "content": "Hi", "cache_control": HOUR}]}
    body, lost = translate(request, "chat", target, 99)
    assert (body.get("messages") or body["input"])[0]["content"][0]["cache_control"] == HOUR
    assert lost == []


@pytest.mark.parametrize(
    "spelling",
    [
        {"thinking_blocks": [THOUGHT]},
        {"content_blocks": [THOUGHT, text("Yes")]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "hm", "signature": "sig"}]},
    ],
)
def test_signed_thinking_is_read_in_each_gateways_spelling(spelling):
    request = {"messages": [*ASK, {"role": "assistant", "content": "Yes", **spelling}]}
    assert translate(request, "chat", "messages", 99)[0]["messages"][1]["content"] == [THOUGHT, text("Yes")]


def test_everything_dropped_is_listed_once_and_without_user_data():
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "no", "is_error": True}
    request = {
        "messages": [
            {"role": "assistant", "content": [text("a", novel=1), THOUGHT]},
            {"role": "user", "content": [result, result]},
        ],
        "future_field": 1,
        "unset": None,
        "sk-ant-4242": 1,
        "metadata": {"acme": 1},
    }
    assert translate(request, "messages", "chat", 99)[1] == [
        "root['*']",
        "root['future_field']",
        "root['messages'][*]['content']",
        "root['messages'][*]['content'][*]['is_error']",
        "root['messages'][*]['content'][*]['novel']",
        "root['metadata']['*']",
    ]


def test_values_that_messages_rejects_are_listed():
    turns = [*ASK, {"role": "assistant", "tool_calls": [call(call_id="functions.find:0")]}]
    body, lost = translate({"messages": turns, "temperature": 1.5, "seed": 1}, "chat", "messages", 99)
    assert lost == ["root['messages'][*]['tool_calls'][*]['id']", "root['seed']", "root['temperature']"]
    assert body["messages"][1]["content"][0]["id"] == "functions_find_0"
    assert "temperature" not in body


@pytest.mark.parametrize(
    ("request_", "source", "target", "reason"),
    [
        ({"input": "Hi"}, "responses", "chat", "does not translate responses to chat"),
        ({"messages": ASK, "tools": [{"type": "web_search_20250305"}]}, "messages", "chat", "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "chat", "messages", "input_audio"),
        ({"messages": ASK, "n": 3}, "chat", "responses", "one answer"),
        ({"messages": [{"role": "assistant", "tool_calls": [call("{private")]}]}, "chat", "messages", "JSON object"),
        ({"messages": ASK, "reasoning": {"max_tokens": 2000}}, "chat", "messages", "thinking budget"),
        ({"messages": [7]}, "messages", "chat", "well-formed"),
    ],
)
def test_a_request_that_would_change_its_meaning_is_refused(request_, source, target, reason):
    with pytest.raises(Untranslatable, match=f"{reason}.*give the row a body") as refusal:
        translate(request_, source, target, 99)
    assert "private" not in str(refusal.value)


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@given(st.sampled_from(DIRECTIONS), st.integers(0, 999), st.sampled_from([None, 0, 1.5, True, "", "x", [], [1], {}]))
def test_junk_anywhere_is_translated_or_refused(direction, place, junk):
    request = copy.deepcopy(translate(FULL, "messages", direction[0], 99)[0])
    spots = list(places(request))
    parent, key = spots[place % len(spots)]
    parent[key] = junk
    before = json.dumps(request)
    try:
        assert json.dumps(translate(request, *direction, 99))
    except Untranslatable as refusal:
        assert refusal.reason
    assert json.dumps(request) == before


def recorded(shared_data, *apis):
    return [row for row in read_lines(shared_data / "recorded" / "exchanges.jsonl") if row["api"] in apis]


def test_every_recorded_request_loads_and_is_translated_or_refused(shared_data):
    outcomes = Counter()
    for exchange in recorded(shared_data, "messages", "chat", "responses"):
        row = parse_row({"api": exchange["api"], "request": exchange["request"]}, "recorded", exchange["id"])
        before = json.dumps(row.request)
        for target in [target for source, target in DIRECTIONS if source == row.api]:
            try:
                body, _ = translate(row.request, row.api, target, 4096)
            except Untranslatable as refusal:
                assert "well-formed" not in refusal.reason or exchange["status"] == 400
                outcomes["refused"] += 1
            else:
                assert body.keys() & {"temperature", "top_p", "top_k"} <= row.request.keys()
                outcomes["translated"] += 1
        assert json.dumps(row.request) == before
    assert outcomes["translated"] > 9 * outcomes["refused"] > 0


def leaves(value, path="root"):
    """Each value under its collapsed path, with defaults left out and plain text spelt as a block."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key in ("content", "system") and isinstance(inner, str):
                inner = [text(inner)]
            if (key, inner) != ("is_error", False) and key != "role":
                yield from leaves(inner, f"{path}['{key}']")
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, f"{path}[*]")
    elif value is not None:
        yield path, value


def test_recorded_messages_requests_survive_the_round_trip_but_for_what_is_listed(shared_data):
    survived = 0
    for exchange in recorded(shared_data, "messages"):
        try:
            chat, lost = translate(exchange["request"], "messages", "chat", 4096)
        except Untranslatable:
            continue
        back, lost_again = translate(chat, "chat", "messages", 4096)
        missing = Counter(leaves(exchange["request"])) - Counter(leaves(back))
        assert [path for path, _ in missing if not path.startswith(tuple(lost))] == lost_again == []
        survived += 1
    assert survived > 200


def test_translation_spells_requests_as_the_real_gateway_was_sent_them(shared_data):
    def bodies(name):
        rows = [row for row in read_lines(shared_data / "gateways" / f"{name}.anthropic.jsonl") if not row["stream"]]
        return {row["case"]: row["client_request"]["body"] | {"model": "m"} for row in rows}

    messages, chat = bodies("direct.messages"), bodies("litellm.chat")
    features = [
        "thinking_budget",
        "strict_tool",
        "metadata",
        "service_tier",
        "top_k",
        "stop",
        "no_parallel",
        "doc_citations",
    ]
    for case in [case for case in messages if case.startswith("cc_")] + features:
        ours = json.dumps(translate(messages[case], "messages", "chat", 99)[0], sort_keys=True)
        assert ours.replace(" ", "") == json.dumps(chat[case], sort_keys=True).replace(" ", ""), case
        assert translate(chat[case], "chat", "messages", 99) == (messages[case], []), case
