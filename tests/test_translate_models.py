"""Translations are ones that the model accepts, and Gemini and Converse translate like the other APIs."""

import copy
import json
import re
from collections import Counter
from itertools import pairwise

import pytest
from json_lines import read_lines

from capkit.apis import APIS
from capkit.apis.edits import route_tag, with_tag, without_tag
from capkit.apis.prompt import Request
from capkit.apis.requests import model_of, output_limit, standalone
from capkit.apis.translate import Untranslatable, translate
from capkit.config import Config, Route
from capkit.evals.tasks import read_tasks
from capkit.replay.prepare import body_for

ASK = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def to_messages(model, **fields):
    return translate({"model": model, "max_tokens": 8000, "messages": ASK} | fields, "chat", "messages", 99)


@pytest.mark.parametrize(
    ("model", "asked", "thinking", "effort"),
    [
        ("claude-sonnet-4-6", {"reasoning_effort": "high"}, {"type": "adaptive"}, "high"),
        ("claude-haiku-4-5", {"reasoning_effort": "high"}, {"type": "enabled", "budget_tokens": 4096}, None),
        ("claude-opus-4-7", {"reasoning": {"max_tokens": 2048}}, {"type": "adaptive"}, "medium"),
        ("claude-sonnet-4-6", {"reasoning": {"max_tokens": 2048}}, {"type": "enabled", "budget_tokens": 2048}, None),
        ("claude-opus-5-5", {"reasoning_effort": "none"}, None, None),
        ("claude-sonnet-4-6", {"reasoning_effort": "none"}, {"type": "disabled"}, None),
    ],
)
def test_thinking_is_asked_for_as_the_model_takes_it(model, asked, thinking, effort):
    body, _ = to_messages(model, **asked)
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, effort)


def test_an_effort_without_thinking_does_not_turn_it_on_at_a_gateway():
    asked = {"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": ASK, "output_config": {"effort": "low"}}
    body, lost = translate(asked, "messages", "chat", 99)
    assert ("reasoning_effort" in body, lost) == (False, ["root['output_config']['effort']"])
    assert translate(asked | {"thinking": {"type": "adaptive"}}, "messages", "chat", 99)[0]["reasoning_effort"] == "low"


@pytest.mark.parametrize(("model", "is_kept"), [("claude-sonnet-4-6", False), ("claude-opus-5", True)])
def test_a_later_system_message_keeps_its_place(model, is_kept):
    body, lost = to_messages(model, messages=[*ASK, {"role": "system", "content": "Be brief"}])
    assert ("system" in body, body["messages"][-1]["role"] == "system", not lost) == (False, is_kept, is_kept)
    assert "Be brief" in json.dumps(body["messages"][-1])


def test_what_cannot_be_respelt_is_not_sent():
    assert to_messages("claude-opus-5", tools=[TOOL], tool_choice="required")[0]["tool_choice"] == {"type": "any"}
    with pytest.raises(Untranslatable, match="forced tool"):
        to_messages("claude-opus-5-5", tools=[TOOL], tool_choice="required")


@pytest.mark.parametrize(
    "task", [{"system": "Be brief", "model": "gpt-5"}, {"max_tokens": 500, "model": "gpt-5"}, {"system": "Be brief"}]
)
def test_a_task_for_gpt_5_is_never_sent_max_tokens(task, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"prompt": "Hi", "expected": "x"} | task), encoding="utf-8")
    config = Config(routes={"r": Route("chat", "http://127.0.0.1:1/v1", model="gpt-5")})
    body = body_for(read_tasks(tmp_path / "t.jsonl", config).sample.rows[0], "r", config)[0]
    assert body.keys() & {"max_tokens", "max_completion_tokens"} == {"max_completion_tokens"}


@pytest.fixture(scope="module")
def recorded(shared_data):
    """Each request that its provider accepted, with its API."""
    rows = [row for row in read_lines(shared_data / "recorded" / "exchanges.jsonl") if row["api"] in APIS]
    return [
        (row["api"], standalone(row["api"], row["request"], row["url_path"])[0]) for row in rows if row["status"] < 400
    ]


@pytest.fixture(scope="module")
def translated(recorded):
    before, bodies = copy.deepcopy(recorded), []
    for source, request in recorded:
        for target in APIS.keys() - {source}:
            try:
                bodies.append((source, target, request, translate(request, source, target, 4096)[0]))
            except Untranslatable as refusal:
                bodies.append((source, target, request, refusal.reason))
    assert recorded == before
    return bodies


def schemas(value):
    if isinstance(value, dict):
        yield value
        for inner in [*value.get("properties", {}).values(), *value.get("$defs", {}).values(), value.get("items")]:
            yield from schemas(inner)


def documented_refusals(api, body):
    """The providers' documented 400s, written out apart from the table of models."""
    model = re.sub(r"[.]", "-", model_of(body) or "")
    thinking, output = body.get("thinking", {}).get("type"), body.get("output_config", {})
    if api == "messages" and "claude" in model:
        is_old = re.search(r"claude-(3|4-|(haiku|sonnet)-4(?!-6))", model)
        output_schemas = list(schemas(output.get("format", {}).get("schema")))
        return {
            "adaptive thinking or effort": is_old and (thinking == "adaptive" or "effort" in output),
            "budget": re.search(r"opus-(4-[7-9]|5)", model) and thinking == "enabled",
            "disabled": "opus-5-5" in model and thinking == "disabled",
            "forced": "opus-5-5" in model and body.get("tool_choice", {}).get("type") in ("any", "tool"),
            "system": "sonnet-4-6" in model and any(turn["role"] == "system" for turn in body["messages"]),
            "open": any("properties" in one and one.get("additionalProperties") is not False for one in output_schemas),
            "minimum": any("minimum" in one for one in output_schemas),
            "temperature": "sonnet-5" in model and "temperature" in body,
        }
    return {
        "max_tokens": api == "chat" and re.search(r"gpt-[5-9]", model) and "max_tokens" in body,
        "tools": api == "chat" and "gpt-5-6" in model and body.get("tools") and body.get("reasoning_effort"),
        "limit": api == "responses" and body.get("max_output_tokens", 16) < 16,
    }


def test_no_recorded_request_translates_into_a_documented_refusal(translated):
    made = [(target, body) for _, target, _, body in translated if isinstance(body, dict)]
    assert sum(target == "messages" and "claude" in str(model_of(body)) for target, body in made) > 100
    assert not Counter(why for api, body in made for why, holds in documented_refusals(api, body).items() if holds)


@pytest.mark.parametrize("source", ["gemini", "converse"])
def test_recorded_requests_reach_chat_with_every_text_limit_and_tool(translated, source):
    own = [(request, body) for api, target, request, body in translated if (api, target) == (source, "chat")]
    made = [(request, body) for request, body in own if isinstance(body, dict)]
    assert len(made) > 0.75 * len(own)
    for request, body in made:
        sent = json.dumps(body, ensure_ascii=False)
        texts = [block.text for block in Request(source, request).blocks if block.text]
        assert all(json.dumps(text, ensure_ascii=False) in sent for text in texts)
        assert (model_of(body), output_limit(body)) == (model_of(request), output_limit(request))
        calls = [call["id"] for turn in body["messages"] for call in turn.get("tool_calls", ())]
        assert {turn["tool_call_id"] for turn in body["messages"] if turn["role"] == "tool"} <= set(calls)
        assert not any(one.get("tool_calls") and after["role"] != "tool" for one, after in pairwise(body["messages"]))
        assert len(Request("chat", body).prefixes.marked) == len(Request(source, request).prefixes.marked)


def test_what_is_translated_to_converse_passes_the_sdks_validation(translated):
    from botocore.session import get_session
    from botocore.validate import ParamValidator

    shape = get_session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    bodies = [body for _, target, _, body in translated if target == "converse" and isinstance(body, dict)]
    assert len(bodies) > 500
    for body in bodies:
        sent = {"modelId": "m"} | {key: value for key, value in body.items() if key != "stream"}
        assert ParamValidator().validate(sent, shape).generate_report() == ""


def test_what_is_translated_to_gemini_passes_the_sdks_validation(translated):
    from google.genai import types

    bodies = [body for _, target, _, body in translated if target == "gemini" and isinstance(body, dict)]
    assert len(bodies) > 500
    for body in bodies[::5]:
        for turn in body["contents"]:
            types.Content.model_validate(
                turn | {"parts": [part | {"thoughtSignature": None} for part in turn["parts"]]}
            )
        types.GenerateContentConfig.model_validate(body.get("generationConfig", {}) | {"tools": body.get("tools")})


def test_a_tag_changes_the_start_of_every_recorded_prompt_and_comes_off_again(recorded):
    tag = route_tag("nonce", "direct")
    for api, request in recorded:
        if api in ("gemini", "converse"):
            tagged = with_tag(api, request, tag)
            assert json.dumps(tagged).count(tag) == 1
            assert Request(api, without_tag(api, tagged)).prefixes.sizes[-1] <= Request(api, request).prefixes.sizes[-1]


def test_thinking_leaves_no_temperature_and_gemini_3_no_unsigned_call():
    body, lost = to_messages("claude-sonnet-4-6", reasoning_effort="low", temperature=0.2)
    assert ("temperature" in body, lost) == (False, ["root['temperature']"])
    assert to_messages("claude-sonnet-4-6", temperature=0.2)[0]["temperature"] == 0.2
    call = {"id": "c", "function": {"name": "find", "arguments": "{}"}}
    turns = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "1"}]
    for model, is_signed in (("gemini-3-flash", True), ("gemini-2.5-flash", False)):
        contents = translate({"model": model, "messages": turns}, "chat", "gemini", 99)[0]["contents"]
        assert ("thoughtSignature" in contents[1]["parts"][0]) == is_signed
