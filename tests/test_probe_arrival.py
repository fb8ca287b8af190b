"""The arrival checks, on requests recorded on both sides of real gateways and on junk."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.apis import api_of_url
from capkit.apis.asked import essentials, read_request
from capkit.apis.compose import MARKED, request, text, turn
from capkit.probes.arrival import CHECKS, same_schema

SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "minLength": 2}, "bed": {"$ref": "#/$defs/bed"}},
    "required": ["title", "bed"],
    "$defs": {"bed": {"enum": ["single", "double"]}},
    "$comment": "ours",
}
TITLE, BED = SCHEMA["properties"]["title"], SCHEMA["$defs"]["bed"]


def failing(sent, arrived):
    return {name for name, check in CHECKS.items() if check(sent, arrived) is False}


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("direct.messages.anthropic", ""),
        ("direct.chat.openai", ""),
        ("direct.responses.openai", ""),
        ("litellm.messages.anthropic", ""),
        ("litellm-passthrough.messages.anthropic", "user_id"),
        ("litellm.chat.anthropic", "strict_tools beta_headers"),
        ("litellm.responses.anthropic", "strict_tools beta_headers cache_tool_result"),
        ("litellm.messages.openai", "stop_sequences documents"),
        ("portkey.messages.anthropic", "cache_top_level reasoning_effort structured_output"),
        (
            "portkey.chat.anthropic",
            "cache_ttl_1h cache_tool_result cache_top_level reasoning_effort strict_tools tool_schema "
            "structured_output parallel_limit documents citations",
        ),
    ],
)
def test_real_captures_lose_what_was_measured_and_no_more(capture, expected, shared_data):
    found = set()
    for line in (shared_data / "gateways" / f"{capture}.jsonl").read_text(encoding="utf-8").splitlines():
        sides = [json.loads(line)[side] for side in ("client_request", "upstream_request")]
        if all(sides):
            found |= failing(*(read_request(api_of_url(s["path"]), s["body"], s["headers"]) for s in sides))
    assert found == set(expected.split())


@pytest.mark.parametrize(
    ("properties", "same"),
    [
        ({"title": TITLE, "bed": BED}, True),
        ({"title": TITLE | {"description": "added"}, "bed": {"enum": ["double", "single"]}}, True),
        ({"bed": BED, "title": TITLE}, False),
        ({"bed": BED}, False),
        ({"title": {"type": "string"}, "bed": BED}, False),
        ({"title": TITLE, "bed": {"$ref": "#/$defs/bed"}}, False),
    ],
)
def test_a_schema_may_be_tidied_but_not_weakened_or_reordered(properties, same):
    assert same_schema(SCHEMA, {"required": ["bed", "title"], "properties": properties, "type": "object"}) is same


def test_a_schema_that_refers_to_itself_is_compared_once():
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}}
    assert same_schema(tree | {"title": "Tree"}, tree)


@pytest.mark.parametrize(
    ("system", "lost"),
    [
        ([text("Steady rules.") | MARKED, text("Today.") | MARKED], set()),
        ([text("Steady rules.\nToday.") | MARKED], set()),
        ([text("Steady rules."), text("Today.") | MARKED], {"cache_system"}),
        ([text("Steady rules.") | MARKED], {"whole_prompt"}),
    ],
)
def test_a_marker_must_stay_on_its_text(system, lost):
    sent = request(turn("user", "Hi"), system=[text("Steady rules.") | MARKED, text("Today.")])
    assert failing(read_request("messages", sent), read_request("messages", sent | {"system": system})) == lost


@pytest.mark.parametrize(("model", "lost"), [("gpt-5.4", set()), ("anthropic/claude-sonnet-4-6", {"cache_messages"})])
def test_a_marker_is_lost_only_to_a_model_that_takes_markers(model, lost):
    sent, arrived = (request(turn("user", text("Hi") | marker)) | {"model": model} for marker in (MARKED, {}))
    assert failing(read_request("chat", sent), read_request("chat", arrived)) == lost


WORDS = """messages input system tools content role type text function name parameters input_schema properties $ref
strict cache_control thinking budget_tokens reasoning tool_choice stop max_tokens output_config format schema signature
citations anthropic_beta metadata assistant"""
KEYS = st.sampled_from(WORDS.split())
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
    max_leaves=25,
)


@given(st.sampled_from(["messages", "chat", "responses"]), *[st.dictionaries(KEYS, JUNK, max_size=6)] * 2)
def test_any_request_can_be_checked_and_loses_nothing_against_itself(api, one, other):
    sent = read_request(api, one)
    assert not failing(sent, sent)
    assert failing(sent, read_request(api, other)) <= CHECKS.keys()
    assert essentials(one, api).keys() <= one.keys()
