"""Gemini, Bedrock, Vertex and Azure, as their official clients see the sandbox. Every credential is a dummy."""

import json
from urllib.parse import quote

import pytest

from capkit.apis.answers import read_answer
from capkit.apis.streams import read_stream
from capkit.config.sections import Sandbox
from capkit.sandbox import serve_gateway, serve_provider, stand_in

CLAUDE = "us.anthropic.claude-sonnet-4-6"
ARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-haiku-4-5-20251001-v1:0"
QUESTION = "What is the weather in Oslo and Lima?"
THINKING = {"type": "enabled", "budget_tokens": 2000}
GEMINI = "/v1beta/models/gemini-2.5-flash:generateContent"
CONVERSE = f"/model/{CLAUDE}/converse"


@pytest.fixture(scope="module", params=["provider", "gateway"])
def url(request, provider):
    """The provider, and then a faultless gateway, which has to pass the same tests."""
    with serve_gateway(provider.url) as gateway:
        yield provider.url if request.param == "provider" else gateway.url


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    for name in ("AWS_PROFILE", "AWS_BEARER_TOKEN_BEDROCK"):
        monkeypatch.delenv(name, raising=False)


def bedrock_client(url):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    once = Config(retries={"total_max_attempts": 1})
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=once, **keys)


def google_client(url, vertex=False):
    from google import genai
    from google.oauth2.credentials import Credentials

    on_vertex = {"vertexai": True, "project": "p", "location": "us-east5", "credentials": Credentials("dummy")}
    options = {"base_url": url, "retry_options": {"attempts": 1}}
    return genai.Client(**(on_vertex if vertex else {"api_key": "dummy"}), http_options=options)


def gemini_request(text, system="Be brief.", **fields):
    return {"systemInstruction": {"parts": [{"text": system}]}, "contents": [{"parts": [{"text": text}]}], **fields}


def converse_request(text, **fields):
    return {"messages": [{"role": "user", "content": [{"text": text}]}], **fields}


def cached_system(text, **ttl):
    return [{"text": text}, {"cachePoint": {"type": "default", **ttl}}]


@pytest.mark.parametrize("vertex", [False, True])
def test_googles_sdk_finishes_a_tool_turn_whole_and_streamed(url, weather, vertex):
    parameters = {"type": "OBJECT", "properties": {"city_name": {"type": "STRING"}, "days": {"type": "INTEGER"}}}
    tools = [{"function_declarations": [{"name": weather["name"], "parameters": parameters}]}]
    config = {"tools": tools, "thinking_config": {"include_thoughts": True, "thinking_level": "low"}}
    asked = {"model": "gemini-3-flash-preview", "config": config}
    with google_client(url, vertex) as client:
        whole = [client.models.generate_content(contents=QUESTION, **asked)]
        for chunks in (whole, list(client.models.generate_content_stream(contents=QUESTION, **asked))):
            parts, usage = [part for chunk in chunks for part in chunk.parts], chunks[-1].usage_metadata
            calls = [part.function_call for part in parts if part.function_call]
            assert parts[0].thought and chunks[-1].candidates[0].finish_reason == "STOP"
            assert [call.args for call in calls] == [{"city_name": city, "days": 3} for city in ("Oslo", "Lima")]
            assert usage.cached_content_token_count is None
            output = usage.candidates_token_count + usage.thoughts_token_count
            assert usage.total_token_count == usage.prompt_token_count + output
            results = [{"function_response": {"name": call.name, "response": {"sky": "clear"}}} for call in calls]
            turns = [QUESTION, {"role": "model", "parts": parts}, {"role": "user", "parts": results}]
            assert client.models.generate_content(contents=turns, **asked).text


def test_gemini_3_wants_its_signature_back_intact(url, post):
    path = "/v1/models/gemini-3-pro-preview:generateContent"
    request = gemini_request(QUESTION, tools={"function_declarations": [{"name": "get_weather"}]})
    turn = post(url, request, path).body["candidates"][0]["content"]
    (signed,) = [part for part in turn["parts"] if "thoughtSignature" in part]
    request["contents"] += [turn, {"parts": [{"functionResponse": {"name": "get_weather", "response": {}}}]}]
    assert "functionCall" in signed and post(url, request, path).status == 200
    signed["thoughtSignature"] = signed["thoughtSignature"][:-4]
    assert post(url, request, path).status == 400
    del signed["thoughtSignature"]
    assert "missing a thought_signature" in post(url, request, path).body["error"]["message"]
    assert post(url, request, GEMINI).status == 200


def test_boto3_finishes_a_tool_turn_whole_and_streamed(url, weather):
    client = bedrock_client(url)
    tools = [{"toolSpec": {"name": weather["name"], "inputSchema": {"json": weather["input_schema"]}}}]
    fields = {"toolConfig": {"tools": tools}, "additionalModelRequestFields": {"thinking": THINKING}}
    system = cached_system(f"{url} " + "word " * 4000, ttl="1h")
    request = converse_request(f"{QUESTION} SANDBOX:redacted", modelId=ARN, system=system, **fields)
    whole = client.converse(**request)
    turn, (written,) = whole["output"]["message"], whole["usage"]["cacheDetails"]
    assert [next(iter(item)) for item in turn["content"]] == ["reasoningContent"] * 2 + ["text"] + ["toolUse"] * 2
    events = list(client.converse_stream(**request)["stream"])
    deltas = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
    arguments = "".join(each["delta"]["toolUse"]["input"] for each in deltas if each["contentBlockIndex"] == 4)
    assert json.loads(arguments)["city"] == "Lima" and events[-2] == {"messageStop": {"stopReason": "tool_use"}}
    usage = events[-1]["metadata"]["usage"]
    assert written == {"ttl": "1h", "inputTokens": usage["cacheReadInputTokens"]}
    assert usage["totalTokens"] == usage["inputTokens"] + usage["cacheReadInputTokens"] + usage["outputTokens"]
    ids = [item["toolUse"]["toolUseId"] for item in turn["content"][3:]]
    results = [{"toolResult": {"toolUseId": each, "content": [{"json": {"sky": "clear"}}]}} for each in ids]
    request["messages"] += [turn, {"role": "user", "content": results}]
    assert client.converse(**request)["stopReason"] == "end_turn"
    turn["content"][0]["reasoningContent"]["reasoningText"]["text"] += " edited"
    with pytest.raises(client.exceptions.ValidationException, match="Invalid `signature`"):
        client.converse(**request)


def test_boto3_reads_citations(url):
    request = converse_request("What is the code word?", modelId=CLAUDE)
    source = {"bytes": b"The code word is heron."}
    document = {"name": "notes", "format": "txt", "source": source, "citations": {"enabled": True}}
    request["messages"][0]["content"].insert(0, {"document": document})
    client = bedrock_client(url)
    (item,) = client.converse(**request)["output"]["message"]["content"]
    (citation,) = item["citationsContent"]["citations"]
    assert citation["sourceContent"] == [{"text": "The code word is heron."}]
    events = list(client.converse_stream(**request)["stream"])
    assert events[1]["contentBlockDelta"]["delta"] == {"citation": citation}


def test_the_sdks_raise_their_own_errors(url):
    from botocore.exceptions import ClientError, EventStreamError
    from google.genai.errors import APIError

    bedrock = bedrock_client(url)
    with google_client(url) as google:
        for script, aws_code, google_status in [
            ("400", "ValidationException", "INVALID_ARGUMENT"),
            ("429", "ThrottlingException", "RESOURCE_EXHAUSTED"),
            ("529", "ServiceUnavailableException", "UNAVAILABLE"),
            ("stream-error", "serviceUnavailableException", "UNAVAILABLE"),
        ]:
            with pytest.raises(EventStreamError if script == "stream-error" else ClientError, match=aws_code):
                list(bedrock.converse_stream(**converse_request(f"SANDBOX:{script}", modelId=CLAUDE))["stream"])
            with pytest.raises(APIError, match=google_status):
                list(google.models.generate_content_stream(model="gemini-2.5-flash", contents=f"SANDBOX:{script}"))


@pytest.mark.parametrize("cloud", ["bedrock", "vertex", "foundry"])
def test_anthropics_cloud_clients_accept_both_forms(url, asking, weather, cloud):
    import anthropic

    if cloud == "bedrock":
        keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy"}
        client, model = anthropic.AnthropicBedrock(base_url=url, aws_region="us-east-1", **keys), ARN
    elif cloud == "vertex":
        place = {"region": "us-east5", "project_id": "p"}
        client = anthropic.AnthropicVertex(base_url=f"{url}/v1", access_token="dummy", **place)
        model = "claude-sonnet-4-5@20250929"
    else:
        client, model = anthropic.AnthropicFoundry(base_url=f"{url}/anthropic", api_key="dummy"), "claude-haiku-4-5"
    system = [{"type": "text", "text": f"{url} {cloud} " + "word " * 4000, "cache_control": {"type": "ephemeral"}}]
    request = asking(QUESTION, model=model, system=system, tools=[weather], thinking=THINKING)
    with client:
        whole = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert streamed.usage.cache_read_input_tokens == whole.usage.cache_creation_input_tokens > 0


def test_azures_clients_accept_both_forms(url, post):
    import openai

    request = {"model": "gpt-5.4", "messages": [{"role": "user", "content": "Reply with exactly: OK"}]}
    dated = openai.AzureOpenAI(azure_endpoint=url, api_key="dummy", api_version="2024-10-21")
    for client in (dated, openai.OpenAI(base_url=f"{url}/openai/v1", api_key="dummy")):
        with client:
            assert client.chat.completions.create(**request).choices[0].message.content == "OK"
            chunks = client.chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "OK"
            assert client.responses.create(model="gpt-5.4", input="Reply with exactly: OK").output_text == "OK"
    assert post(url, request, "/openai/deployments/mine/chat/completions?api-version=1").body["model"] == "mine"
    assert post(url, request, "/openai/deployments/mine/chat/completions").status == 404


@pytest.mark.parametrize("path", [f"/model/{CLAUDE}/invoke", "/v1/publishers/anthropic/models/claude:rawPredict"])
def test_hosted_claude_wants_a_version_and_no_model(url, post, asking, path):
    request = asking("Hello", anthropic_version="2023")
    assert "model: Extra inputs" in post(url, request, path).text
    del request["model"]
    assert post(url, request, path).status == 200
    del request["anthropic_version"]
    assert "anthropic_version: Field required" in post(url, request, path).text


@pytest.mark.parametrize(("model", "minimum_tokens"), [(CLAUDE, 1024), (ARN, 4096), ("claude-opus-4-7@20260416", 2048)])
def test_a_clouds_model_id_has_its_models_minimum(provider, post, model, minimum_tokens):
    for tokens, written in ((minimum_tokens - 1, 0), (minimum_tokens, minimum_tokens)):
        request = converse_request("Hello", system=cached_system("four" * tokens))
        answer = post(provider.url, request, f"/model/{quote(model, safe='')}/converse")
        assert answer.body["usage"]["cacheWriteInputTokens"] == written


@pytest.mark.parametrize("header", ["x-goog-api-key", "api-key", "authorization"])
def test_gemini_caches_unasked_for_each_key(provider, post, header):
    def read(key, call, tokens=2048):
        value = f"AWS4-HMAC-SHA256 Credential={key}/day, Signature={call}" if header == "authorization" else key
        request = gemini_request(f"Call {call}", system="four" * tokens)
        return post(provider.url, request, GEMINI, {header: value}).body["usageMetadata"].get("cachedContentTokenCount")

    assert [read(header, 1), read(header, 2), read(f"{header}-2", 3), read(header, 4, 2000)] == [None, 2048, None, None]


def test_faults_show_in_the_clouds_apis(provider, post):
    faults = ["marker-stripped", "signature-dropped", "stop-reason-collapsed", "usage-undercounted"]
    config = {"maxOutputTokens": 300, "thinkingConfig": {"thinkingBudget": 1024}}
    gemini = gemini_request("Write 900 words.", generationConfig=config)
    converse = converse_request("Hello", system=cached_system("fault " * 1000))
    with serve_gateway(provider.url, faults) as gateway:
        for url, is_faulty in ((gateway.url, True), (provider.url, False)):
            answer = post(url, gemini, GEMINI)
            assert [word in answer.text for word in ("thoughtSig", "MAX_TOKENS", "thoughtsTok")] == [not is_faulty] * 3
            assert ("cacheDetails" in post(url, converse, CONVERSE).body["usage"]) != is_faulty


@pytest.mark.parametrize(("api", "path"), [("gemini", GEMINI), ("converse", CONVERSE)])
def test_a_chat_gateway_shares_the_direct_routes_cache(post, api, path):
    text, model = "four" * 2048, "gemini-2.5-flash" if api == "gemini" else CLAUDE
    direct = gemini_request("Hi", text) if api == "gemini" else converse_request("Hi", system=cached_system(text))
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
    chat = {"model": model, "messages": [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]}
    with stand_in(Sandbox(faults=(), api="chat", direct_api=api, pace=0)) as routes:
        assert post(routes["direct"].base_url, direct, path).status == 200
        usage = post(routes["gateway"].base_url.removesuffix("/v1"), chat, "chat").body["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 2048


def test_a_framed_stream_is_recorded_as_text_with_its_model():
    with serve_provider(record=True, pace=0) as provider:
        request = converse_request("Reply with exactly: OK", modelId=ARN)
        list(bedrock_client(provider.url).converse_stream(**request)["stream"])
    (exchange,) = provider.exchanges
    assert (exchange.api, exchange.model, exchange.stream) == ("converse", ARN, True)
    assert read_answer(read_stream(exchange.response).body).text == f"OK {exchange.stamp}"
    assert "dummy" not in repr(exchange)


@pytest.mark.parametrize("path", [GEMINI, CONVERSE, f"/model/{CLAUDE}/invoke"])
def test_junk_gets_a_400(url, post, path):
    for junk in (b"{", [], 3, {}, {"contents": [3], "messages": [3]}, gemini_request("Hi", stream=True)):
        assert post(url, junk, path).status == 400


def test_real_cloud_requests_are_answered(provider, post, shared_data):
    with (shared_data / "recorded" / "exchanges.jsonl").open(encoding="utf-8") as lines:
        rows = [row for row in map(json.loads, lines) if row["status"] == 200 and row["api"] != "other"]
    rows = [row for row in rows if any(word in row["url_path"] for word in ("/model/", "/models/"))]
    query = {row["id"]: "" if "?" in row["url_path"] else "?alt=sse" for row in rows}  # a few recordings lost it
    answers = {row["id"]: post(provider.url, row["request"], row["url_path"] + query[row["id"]]) for row in rows}
    assert len(rows) > 390
    assert {name: answer.text for name, answer in answers.items() if answer.status != 200} == {}
