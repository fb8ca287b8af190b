"""Fingerprints change when a cache would miss, and not otherwise."""

import copy
import json
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_lines import read_lines
from support_workflow import capkit, write

from capkit.apis.edits import route_tag, with_tag
from capkit.apis.http import gateway_retries
from capkit.apis.translate import translate
from capkit.apis.usage import Usage
from capkit.calls import Call, Row
from capkit.contracts.contract import BUILT_IN, Contract, Selector, parse_path
from capkit.contracts.tally import tally

MARKER = {"type": "ephemeral"}
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
REQUEST = {
    "model": "claude",
    "max_tokens": 9,
    "tools": [{"name": name, "description": "Finds.", "input_schema": SCHEMA} for name in ("one", "two")],
    "system": [{"type": "text", "text": "Policy"}, {"type": "text", "text": "<docs>Pack</docs> at noon"}],
    "messages": [
        {"role": "user", "content": "Earlier"},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": [{"type": "text", "text": "Question"}]},
    ],
    "metadata": {"user_id": "pack-7"},
}

# Made with capkit 0.1.0. Never remake them with later code.
RELEASED_DIGESTS = {
    "messages": "57f1da4c7dd6aa5b",
    "chat": "7b08b5848a546796",
    "responses": "52061e3eb4b74b7d",
    "gemini": "bf2b42e14d572b18",
    "converse": "7c1ca876a5b11e33",
}


def record_of(*requests, api="messages", names=BUILT_IN, **segments):
    contract = Contract(
        contract_id="c", stable_segments=[*names, *segments], segments=segments, minimum_cached_input_ratio=0
    )
    usage = Usage(100, 0, 0, 1)
    return tally(contract, (Call(row=Row("r", api, body), route="direct", api=api, usage=usage) for body in requests))


def changed(edit, **how):
    request = copy.deepcopy(REQUEST)
    edit(request)
    before, after = (record_of(body, **how).segment_fingerprints for body in (REQUEST, request))
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def reverse_keys(parent, key):
    parent[key] = dict(reversed(parent[key].items()))


@pytest.mark.parametrize(
    ("edit", "segments"),
    [
        (lambda r: r["tools"].reverse(), {"tool_schema"}),
        (lambda r: reverse_keys(r["tools"][0]["input_schema"], "properties"), {"tool_schema"}),
        (lambda r: r["tools"][1].update(strict=True), {"tool_schema"}),
        (lambda r: r["system"][0].update(text="Policy "), {"system_policy"}),
        (lambda r: r["system"][1].update(text="Other"), {"knowledge_pack"}),
        (lambda r: r["messages"][2].update(content="Other"), {"user_question"}),
        (lambda r: r["messages"][1].update(content="No"), {"conversation_tail"}),
        (lambda r: r.update(thinking={"type": "adaptive"}), {"cache_settings"}),
        (lambda r: reverse_keys(r["tools"], 0), set()),
        (lambda r: reverse_keys(r["system"], 0), set()),
        (lambda r: reverse_keys(r["messages"], 0), set()),
        (lambda r: r["system"][0].update(cache_control=MARKER), set()),
        (lambda r: r["tools"][1].update(cache_control=MARKER), set()),
        (lambda r: r["messages"][2]["content"][0].update(cache_control=MARKER), set()),
        (lambda r: r["messages"][2].update(content="Question"), set()),
        (lambda r: r.update(max_tokens=5, stream=True, metadata={}), set()),
        (lambda r: r.update(with_tag("messages", r, route_tag("run", "direct"))), set()),
    ],
)
def test_what_changes_a_fingerprint(edit, segments):
    assert changed(edit) == segments


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_same_prompt_has_the_same_fingerprints_in_each_api(api):
    translated = with_tag(api, translate(REQUEST, "messages", api, 9)[0], route_tag("run", "gateway"))
    assert record_of(translated, api=api).segment_fingerprints == record_of(REQUEST).segment_fingerprints


def test_the_policy_is_the_whole_system_prompt_unless_another_segment_claims_a_part():
    def edit(request):
        request["system"][1]["text"] = "Other"

    assert changed(edit, names=["system_policy"]) == {"system_policy"}
    assert changed(edit, names=["system_policy"], notes="system[-1]") == {"notes"}


@pytest.mark.parametrize(
    ("selector", "inside", "outside"),
    [
        ("messages[:2]", lambda r: r["messages"][1].update(content="No"), lambda r: r["messages"].pop()),
        (
            "messages[0].content[0].text",
            lambda r: r["messages"][0].update(content=[{"type": "text", "text": "Later"}]),
            lambda r: r["messages"][0].update(content=[{"type": "text", "text": "Earlier", "cache_control": MARKER}]),
        ),
        ("metadata.user_id", lambda r: r.update(metadata={"user_id": "pack-8"}), lambda r: r.pop("system")),
        (
            Selector("system", after="<docs>", before="</docs>"),
            lambda r: r.update(system="<docs>Pick</docs>"),
            lambda r: r.update(system="<docs>Pack</docs> at one"),
        ),
    ],
)
def test_a_named_segment_covers_its_own_part_only(selector, inside, outside):
    assert changed(inside, names=[], mine=selector) == {"mine"}
    assert changed(outside, names=[], mine=selector) == set()


def test_a_pack_may_be_the_context_before_the_question():
    def asking(question):
        return {"system": "Policy", "messages": [{"role": "user", "content": text} for text in ("Pack", question)]}

    record = record_of(asking("One?"), asking("Two?"), names=["knowledge_pack", "user_question"])
    assert (record.varying_segments, record.missing_segments) == ({"user_question": 2}, {})
    assert record_of({"messages": [{"role": "user", "content": "One?"}]}).missing_segments["knowledge_pack"] == 1


def test_a_shared_start_inside_one_string_counts_as_repeated():
    requests = [{"messages": [{"role": "user", "content": "x" * 90 + digit * 10}]} for digit in "12"]
    assert record_of(*requests).reuse.repeated_share == 0.45


@pytest.mark.parametrize(("setting", "share"), [("user", 0.5), ("tool_choice", 0.45), ("prompt_cache_key", 0)])
def test_nothing_is_repeated_from_the_segment_where_a_setting_breaks_the_prefix(setting, share):
    body = {"system": "x" * 90, "messages": [{"role": "user", "content": "y" * 10}]}
    assert record_of(body | {setting: "a"}, body | {setting: "b"}).reuse.repeated_share == share
    assert record_of(body | {setting: "a"}, body).reuse.repeated_share == share


def test_stored_baselines_keep_their_fingerprints():
    """If this fails, every user's baseline would too: change FINGERPRINT_METHOD along with these values."""
    fingerprints = record_of(REQUEST).segment_fingerprints
    assert [fingerprints[name][:8] for name in BUILT_IN] == [
        "4509475a",
        "6a6d3614",
        "4363f819",
        "4fc4c714",
        "d0e18f18",
        "bf00fce6",
    ]


@pytest.mark.parametrize(("api", "digest"), RELEASED_DIGESTS.items())
def test_real_requests_keep_the_fingerprints_of_the_first_release(shared_data, api, digest):
    """A fingerprint covers every value that its segment took, so one record speaks for all of an API's requests."""
    exchanges = [row for row in read_lines(shared_data / "recorded" / "exchanges.jsonl") if row["api"] == api]
    calls = write("calls.jsonl", *({"request": row["request"], "api": api} for row in exchanges))
    paths = {
        "opening": ["messages[0]", "input[:2]", "contents[0].parts", "system[0].text", "model"],
        "span": {"path": ["system_policy", "user_question"], "after": "e", "before": "."},
    }
    segments = []
    for names, defined in ((BUILT_IN, {}), (["system_policy", *paths], paths)):
        contract = {"contract_id": "c", "stable_segments": names, "segments": defined, "minimum_cached_input_ratio": 0}
        capkit("check", write("contract.json", contract), calls, "--out", "evidence")
        record = json.loads(Path("evidence/record.json").read_bytes())
        segments += [record[name] for name in ("segment_fingerprints", "varying_segments", "missing_segments")]
    assert sha256(json.dumps(segments, sort_keys=True).encode()).hexdigest()[:16] == digest


@given(
    st.text("system[]:.-01'", max_size=12) | st.sampled_from(["tools[5]", "model[0]", "messages[-9:].role", "system.x"])
)
def test_any_path_is_refused_or_followed(path):
    try:
        parse_path(path)
    except ValueError:
        with pytest.raises(ValueError, match=r"segments\.mine"):
            record_of(REQUEST, names=[], mine=path)
    else:
        record = record_of(REQUEST, names=[], mine=path)
        assert ("mine" in record.segment_fingerprints) != ("mine" in record.missing_segments)


def test_retries_that_a_gateway_discloses():
    assert gateway_retries({"x-litellm-attempted-retries": "2"}) == 2
    assert gateway_retries({"x-portkey-retry-attempt-count": "0", "x-litellm-attempted-retries": "many"}) == 0
