"""Probes on Gemini and Converse, and on routes that reach each model at an address of its own."""

import copy
from contextlib import ExitStack

import pytest
from company import BEDROCK, CLAUDE, GEMINI, GPT
from json_lines import write_lines
from ports import reserved_port

from capkit import CapkitError, run_probes
from capkit.apis import compose
from capkit.apis.asked import Asked
from capkit.apis.compose import MARKED, MARKED_1H, request, text, tool_result, turn
from capkit.calls import Call, Row
from capkit.config import Config, Route
from capkit.config.sections import Probe
from capkit.diff.rules import explain
from capkit.diff.schemas import schema_changes
from capkit.probes import prompts
from capkit.sandbox import serve_provider, simulated_route

APIS = {CLAUDE: "messages", GPT: "chat", GEMINI: "gemini", BEDROCK: "converse"}
MODELS = {"gemini": GEMINI, "converse": BEDROCK}
SIGNATURE = "EqQBCkYIBRgCKkBzaWduZWQgYnkgbm8gcHJvdmlkZXI"
RICH = (
    prompts.after_tool(tool_result('{"degrees": 4}') | MARKED)
    | {"system": [text("Steady.") | MARKED_1H, text("Changing.")], "tools": [prompts.booking_tool(prompts.WEATHER)]}
    | compose.TEMPERATURE
    | compose.stop_at("STOP")
    | compose.force_tool(prompts.WEATHER)
)


def spelt(api, model, body=RICH):
    return compose.spelt_for(api, model, body, False, "thinking")


def harmed(sent, arrived, answer=None, returned=None):
    call = Call(row=Row("r", sent.api, sent.body), route="gateway", api=sent.api, body=returned)
    differences, _ = explain(call, sent, arrived, answer, False)
    return {one.capability for one in differences if one.severity in ("loss", "review")}


def without(body, path):
    holder = body = copy.deepcopy(body)
    *keys, last = (int(key) if key.isdecimal() else key for key in path.split("."))
    for key in keys:
        holder = holder[key]
    del holder[last]
    return body


@pytest.mark.parametrize("client", ["chat", "own"])
@pytest.mark.parametrize(
    ("api", "path", "capability"),
    [
        ("converse", "system.1", "cache_system"),
        ("converse", "system.1.cachePoint.ttl", "cache_ttl_1h"),
        ("converse", "messages.2.content.1", "cache_tool_result"),
        ("converse", "toolConfig.tools.0.toolSpec.inputSchema.json.properties.code.pattern", "tool_schema"),
        ("converse", "toolConfig.toolChoice", "tool_choice"),
        ("converse", "inferenceConfig.temperature", "temperature"),
        ("converse", "messages.3", "whole_prompt"),
        ("gemini", "tools.0.functionDeclarations.0.parametersJsonSchema.properties.nights.maximum", "tool_schema"),
        ("gemini", "toolConfig.functionCallingConfig.allowedFunctionNames", "tool_choice"),
        ("gemini", "generationConfig.stopSequences", "stop_sequences"),
        ("gemini", "generationConfig.maxOutputTokens", "request_fields"),
        ("gemini", "systemInstruction.parts.1", "whole_prompt"),
        ("gemini", "contents.2.parts.0.functionResponse.response.degrees", "whole_prompt"),
    ],
)
def test_a_dropped_field_is_found_and_a_faithful_translation_is_not(client, api, path, capability):
    client = api if client == "own" else client
    sent, faithful = Asked(client, spelt(client, MODELS[api])), spelt(api, MODELS[api])
    assert harmed(sent, Asked(api, faithful)) == set()
    assert harmed(sent, Asked(api, without(faithful, path))) == {capability}


def test_geminis_signature_is_followed_both_ways():
    part = {"functionCall": {"name": "look", "args": {"at": 1}}, "thoughtSignature": SIGNATURE}
    answer = {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    body = {
        "model": GEMINI,
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [part]}],
    }
    sent = Asked("gemini", body)
    assert harmed(sent, sent, answer, answer) == set()
    unsigned = without(answer, "candidates.0.content.parts.0.thoughtSignature")
    assert harmed(sent, sent, answer, unsigned) == {"reasoning_signature"}
    assert harmed(sent, Asked("gemini", without(body, "contents.1.parts.0.thoughtSignature"))) == {
        "reasoning_signature"
    }


def test_one_schema_in_two_spellings_has_not_changed():
    sent = {"properties": {"kind": {"const": "a"}, "size": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}
    arrived = {"properties": {"kind": {"enum": ["a"]}, "size": {"type": ["integer", "null"]}}}
    assert schema_changes(sent, arrived) == []
    assert schema_changes(sent, {"properties": arrived["properties"] | {"size": {"type": "integer"}}}) == [
        "type changed"
    ]


@pytest.mark.parametrize("api", MODELS)
def test_a_request_without_a_limit_is_given_none(api):
    body = spelt(api, MODELS[api], request(turn("user", "Hello"), limit=None))
    assert not body.keys() & {"inferenceConfig", "generationConfig"}


def by_model(urls):
    addresses = {model: simulated_route(url, APIS[model]) for model, url in urls.items()}
    return Route(overrides={model: {"api": one.api, "base_url": one.base_url} for model, one in addresses.items()})


def test_the_wire_test_stands_in_for_every_table_and_follows_each_providers_rows(tmp_path):
    rows = [spelt(api, model, prompts.ask("Hello")) for model, api in APIS.items()]
    write_lines(tmp_path / "s.jsonl", rows)
    port, capabilities = reserved_port(), ("cache_system", "later_system", "tool_choice", "truncation")
    with serve_provider(record=True) as real:
        routes = {
            "direct": by_model(dict.fromkeys(APIS, real.url)),
            "gateway": by_model(dict.fromkeys(APIS, f"http://127.0.0.1:{port}")),
        }
        probe = Probe(upstream_port=port, models=(GEMINI, BEDROCK), capabilities=capabilities)
        probed = run_probes(Config(routes=routes, probe=probe), tmp_path / "s.jsonl")
    assert not real.exchanges
    assert {(cell.model, cell.api) for cell in probed.cells} == {(GEMINI, "gemini"), (BEDROCK, "converse")}
    unverified = {(cell.api, cell.capability) for cell in probed.cells if cell.state != "working"}
    assert unverified >= {("gemini", "cache_system"), ("converse", "later_system")}
    assert {capability for _, capability in unverified} == {"cache_system", "later_system"}
    assert ("converse", "cache_system") not in unverified and not probed.findings
    assert probed.sample.arrivals["row"].nunique() == len(rows)


def test_a_table_that_leads_to_a_provider_stops_the_wire_test_before_any_call(monkeypatch):
    monkeypatch.setattr("capkit.probes.sending._send_stage", lambda *_, **__: pytest.fail("A call was about to go."))
    gateway = by_model({CLAUDE: "http://127.0.0.1:9", GPT: "https://api.openai.com"})
    config = Config(routes={"gateway": gateway}, probe=Probe(upstream_port=reserved_port(), models=(CLAUDE, GPT)))
    with pytest.raises(CapkitError, match=r"api\.openai\.com, and the wire test calls no real provider"):
        run_probes(config)


def test_a_live_probe_goes_only_to_its_models_address():
    models, capabilities = (GEMINI, BEDROCK), ("tool_choice", "later_system", "reasoning_signature")
    with ExitStack() as stack:
        providers = {model: stack.enter_context(serve_provider(record=True, pace=0)) for model in APIS}
        route = by_model({model: provider.url for model, provider in providers.items()})
        routes = {"direct": route, "gateway": route}
        probed = run_probes(Config(routes=routes, probe=Probe(models=models, capabilities=capabilities)))
        with pytest.raises(CapkitError, match="`direct` has no address for `grok-4`"):
            run_probes(Config(routes=routes, probe=Probe(models=("grok-4",))))
    for model, provider in providers.items():
        assert {(one.api, one.model) for one in provider.exchanges} == (
            {(APIS[model], model)} if model in models else set()
        )
    assert {cell.state for cell in probed.cells if cell.capability != "later_system"} == {"working"}
    assert not probed.findings
