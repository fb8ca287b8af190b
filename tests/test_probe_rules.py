"""The rules of the wire test: on both sides of real gateways, on small cases with their look-alikes, and on junk."""

import json
import re

import pytest
import sdk_types
from hypothesis import given
from hypothesis import strategies as st

from capkit.apis import api_of_url
from capkit.apis.asked import Asked
from capkit.apis.compose import MARKED, MARKED_1H, request, text, tool, tool_call, tool_result, turn
from capkit.apis.corpus import assembled, entries
from capkit.apis.defined import defined
from capkit.calls import Call, Row
from capkit.diff import rules
from capkit.diff.schemas import schema_changes
from capkit.findings import CODES
from capkit.probes.emulation import undefined_values
from capkit.probes.matrix import CAPABILITIES

APIS = ("messages", "chat", "responses")
SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "minLength": 2}, "bed": {"$ref": "#/$defs/bed"}},
    "required": ["title", "bed"],
    "$defs": {"bed": {"enum": ["single", "double"]}},
    "$comment": "ours",
}
TITLE, BED = SCHEMA["properties"]["title"], SCHEMA["$defs"]["bed"]
HELLO = {"model": "claude-sonnet-4-6", "max_tokens": 64, "messages": [{"role": "user", "content": "Hello"}]}


def flagged(sent, arrived, answer=None, returned=None, private=False):
    call = Call(row=Row("r", sent.api, sent.body), route="gateway", api=sent.api, body=returned)
    return [one for one in rules.explain(call, sent, arrived, answer, private)[0] if one.severity in ("loss", "review")]


def harmed(sent, arrived, apis=("messages", "messages")):
    return {one.capability for one in flagged(Asked(apis[0], HELLO | sent), Asked(apis[1], HELLO | arrived))}


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("direct.messages.anthropic", ""),
        ("direct.chat.openai", ""),
        ("direct.responses.openai", ""),
        ("litellm.messages.anthropic", ""),
        ("litellm-passthrough.messages.anthropic", "user_id"),
        ("litellm.chat.anthropic", "strict_tools beta_headers structured_output"),
        ("litellm.responses.anthropic", "strict_tools beta_headers cache_tool_result structured_output"),
        ("litellm.messages.openai", "stop_sequences documents"),
        ("portkey.messages.anthropic", "cache_top_level reasoning_effort structured_output"),
        (
            "portkey.chat.anthropic",
            "cache_ttl_1h cache_tool_result cache_top_level reasoning_effort strict_tools tool_schema "
            "structured_output parallel_limit documents",
        ),
    ],
)
def test_real_captures_lose_what_was_measured_and_no_more(capture, expected, shared_data):
    found = set()
    for line in (shared_data / "gateways" / f"{capture}.jsonl").read_text(encoding="utf-8").splitlines():
        sides = [json.loads(line)[side] for side in ("client_request", "upstream_request")]
        if all(sides):
            both = (Asked(api_of_url(side["path"]), side["body"], side["headers"]) for side in sides)
            found |= {one.capability for one in flagged(*both)}
    assert found - {"request_fields"} == set(expected.split())


@pytest.mark.parametrize(
    ("properties", "changes"),
    [
        ({"title": TITLE | {"title": "A comment"}, "bed": {"enum": ["double", "single"]}}, []),
        ({"title": TITLE | {"maxLength": 9}, "bed": BED}, ["maxLength added"]),
        ({"bed": BED, "title": TITLE}, ["properties reordered"]),
        ({"bed": BED}, ["properties changed"]),
        ({"title": {"type": "string"}, "bed": BED}, ["minLength lost"]),
        ({"title": TITLE, "bed": {"$ref": "#/$defs/bed"}}, ["enum lost", "$ref added"]),
    ],
)
def test_a_schema_may_be_tidied_but_not_weakened_or_reordered(properties, changes):
    assert schema_changes(SCHEMA, {"required": ["bed", "title"], "properties": properties, "type": "object"}) == changes


def test_a_schema_that_refers_to_itself_is_compared_once():
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}}
    assert schema_changes(tree | {"title": "Tree"}, tree) == []


@pytest.mark.parametrize(
    ("system", "lost"),
    [
        ([text("Steady rules.") | MARKED, text("Today.") | MARKED], set()),
        ([text("Steady"), text("rules.") | MARKED, text("Today.")], set()),
        ([text("Steady rules.\nToday.") | MARKED], {"cache_breakpoint"}),
        ([text("Steady rules."), text("Today.") | MARKED], {"cache_system"}),
        ([text("Steady rules.") | MARKED], {"whole_prompt"}),
        ([text("Steady") | MARKED, text("Today.")], {"whole_prompt"}),
        ([text("Today."), text("Steady rules.") | MARKED], {"whole_prompt"}),
        ([text("Steady rules.") | MARKED, text("Today."), text("Today.")], {"no_added_prompt"}),
        ([text("Steady rules.") | MARKED_1H, text("Today.")], {"request_fields"}),
    ],
)
def test_texts_keep_their_words_their_order_and_their_markers(system, lost):
    assert harmed({"system": [text("Steady rules.") | MARKED, text("Today.")]}, {"system": system}) == lost


@pytest.mark.parametrize(("model", "lost"), [("gpt-5.4", set()), ("anthropic/claude-sonnet-4-6", {"cache_messages"})])
def test_a_marker_is_lost_only_to_a_model_that_takes_markers(model, lost):
    sent, arrived = (request(turn("user", text("Hi") | marker)) | {"model": model} for marker in (MARKED, {}))
    assert harmed(sent, arrived, ("chat", "chat")) == lost


@pytest.mark.parametrize(("result_id", "lost"), [("call_1", set()), ("toolu_01CapkitProbe", {"whole_prompt"})])
def test_an_id_may_be_rewritten_if_its_result_follows(result_id, lost):
    def loop(call, result):
        return request(turn("assistant", tool_call("f", {"a": 1}) | call), turn("user", tool_result("Done.") | result))

    assert harmed(loop({}, {}), loop({"id": "call_1"}, {"tool_use_id": result_id})) == lost


FUNCTION = {"tools": [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}]}
TOOL = {"tools": [tool("f", "F.", SCHEMA)]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("sent", "arrived", "lost"),
    [
        (FUNCTION | {"tool_choice": "none"}, {}, set()),
        (FUNCTION | {"tool_choice": "none"}, TOOL, {"tool_choice"}),
        (FUNCTION | {"tool_choice": "required"}, TOOL | {"tool_choice": {"type": "any"}}, set()),
        (FUNCTION | {"tool_choice": "required"}, TOOL | {"tool_choice": {"type": "auto"}}, {"tool_choice"}),
        (FORMAT, TOOL | {"tool_choice": {"type": "tool", "name": "f"}}, set()),
        (FORMAT, {}, {"structured_output"}),
        ({"stop": "END"}, {"stop_sequences": ["END"]}, set()),
        ({"stop": ["END"]}, {"stop": ["END"]}, {"request_fields"}),  # a spelling that Messages does not read
        ({"reasoning_effort": "low"}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, set()),
        ({"reasoning_effort": "high"}, {"output_config": {"effort": "low"}}, {"reasoning_effort"}),
        ({"seed": 7}, {}, set()),  # Messages has no place for it
        ({"top_p": 0.5}, {}, {"request_fields"}),
        ({}, {"temperature": 0.5}, {"request_fields"}),
    ],
)
def test_a_translation_is_judged_by_what_it_means(sent, arrived, lost):
    assert harmed(sent, arrived, ("chat", "messages")) == lost


def test_a_translation_into_an_unknown_api_accuses_of_nothing():
    assert not flagged(Asked("chat", HELLO), Asked("an unknown API", {"contents": [{"parts": [{"text": "Hello"}]}]}))


def test_no_word_of_a_row_is_in_a_difference():
    secret = {"metadata": {"zebra": "zebra"}, "stop": ["zebra"], "guard": {"zebra_flag": 1}, "user": "zebra"}
    differences = flagged(Asked("chat", HELLO | secret), Asked("chat", HELLO | {"user": "zebras"}), private=True)
    assert len(differences) == 4
    assert "zebra" not in repr(differences)


def test_every_rule_names_a_known_capability_and_code():
    every = [rule for side in ("request", "answer") for rule in rules._rules(side)]
    assert all(bool(rule.severity) + bool(rule.harmless) + rule.default == 1 for rule in every)
    assert {rule.capability for rule in every} - {""} <= CAPABILITIES.keys()
    assert {rule.code for rule in every} - {""} <= CODES.keys()


@pytest.mark.parametrize(
    ("api", "fields", "refused"),
    [
        ("responses", {"service_tier": "standard_only"}, ["service_tier"]),
        ("messages", {"service_tier": "standard_only", "a_new_field": 1}, []),
        ("messages", {"tool_choice": "auto", "max_tokens": "9"}, ["tool_choice", "max_tokens"]),
        ("messages", {"messages": [turn("user", {"type": "image_url"})]}, ["messages[].content[].type"]),
        ("chat", {"messages": [turn("user", {"type": "document"})]}, []),  # a dialect
    ],
)
def test_the_upstream_refuses_a_value_that_its_api_does_not_define(api, fields, refused):
    assert undefined_values(api, fields) == refused


def test_the_tables_hold_every_field_of_the_sdks():
    """If this fails, an SDK has gained a field or a value: run tests/sdk_types.py, which adds it to the corpus."""

    def facts(table):
        for record in table.values():
            tag = json.dumps(record.get("type!") or record.get("type") or record.get("role!"))
            for field, options in record.items():
                yield from (
                    (tag, field.rstrip("!"), word) for word in ["", *re.findall(r'"(=[^"]*)"', json.dumps(options))]
                )

    for api, sides in sdk_types.roots().items():
        shipped = json.loads((sdk_types.FOLDER / f"{api}.json").read_text(encoding="utf-8"))
        for side, root in sides.items():
            tags = {tag for tag, _, _ in facts(shipped[side])}
            new = {
                one if one[0] in tags else one[1:]
                for one in set(facts(sdk_types.table_of(root))) - set(facts(shipped[side]))
            }
            assert not new


@pytest.mark.parametrize("side", ["request", "answer"])
@pytest.mark.parametrize("api", APIS)
def test_the_corpus_holds_every_field_of_the_tables(api, side):
    root, held = defined(api, side), set()

    def visit(value, union):
        if isinstance(value, list) and union.items:
            for item in value:
                visit(item, union.items)
        for record in union.fitting(value) if isinstance(value, dict) else ():
            for name in value.keys() & record.fields.keys():
                held.add((record, name))
                visit(value[name], record.fields[name])

    for entry in entries(api, side):
        visit(assembled(api, [entry.body], dict.fromkeys(("url", "ask", "stamp"), "x")), root)
    records, pending = set(), [root]
    while pending:
        union = pending.pop()
        new = set(union.records) - records
        records |= new
        pending += [field for record in new for name, field in record.fields.items() if name != "error"]
        pending += [union.items] * bool(union.items)
    lacking = {name for record in records for name in record.fields if (record, name) not in held}
    # Every call has the first of these, streamed calls the second, and the others travel as headers or are failures.
    assert lacking <= {
        *("id", "model", "object", "type", "role", "created", "created_at"),
        *("stream_options", "include_usage", "include_obfuscation"),
        *("betas", "user_profile_id", "workspace_id", "error"),
    }


WORDS = """messages input system tools content role type text function name parameters input_schema properties $ref
strict cache_control thinking budget_tokens reasoning tool_choice stop max_tokens output_config format schema signature
citations anthropic_beta metadata assistant choices message output usage tool_calls arguments id"""
KEYS = st.sampled_from(WORDS.split())
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
    max_leaves=25,
)


@given(st.sampled_from(APIS), st.sampled_from(APIS), *[st.dictionaries(KEYS, JUNK, max_size=6)] * 2)
def test_any_payload_can_be_compared_and_loses_nothing_against_itself(api, other_api, one, other):
    assert not flagged(Asked(api, one), Asked(api, one), one, one)
    differences = flagged(Asked(api, one), Asked(other_api, other), one, other, private=True)
    assert {difference.capability for difference in differences} <= CAPABILITIES.keys()
