"""Bedrock, Vertex, Azure and Gemini: what capkit sends beside what each official SDK sends, and the clouds' sign-in."""

import json
import re
import socket
import struct
import sys
import time
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from msgspec.structs import replace
from scripted import message, serve

from capkit.calls import Row
from capkit.config import Config, Replay, Route, load_config
from capkit.errors import CapkitError
from capkit.prices import freeze_prices
from capkit.replay import send
from capkit.sandbox import serve_provider

KEY, CLAUDE, GEMINI = "dummy-key-123", "claude-sonnet-4-5@20250929", "gemini-2.5-flash"
PROFILE = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-sonnet-4-6"
ASK = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
CONTENTS = [{"parts": [{"text": "Hi"}], "role": "user"}]
TURNS = [{"role": "user", "content": [{"text": "Hi"}]}]
VERSION = {"anthropic-version": "2026-10-21"}
# Of the connection, of telemetry, or changing with the time.
INCIDENTAL = (
    "x-stainless",
    "amz-sdk",
    "x-goog-api-client",
    "user-agent",
    "connection",
    "accept-encoding",
    "content-length",
    "x-amz-date",
)


@pytest.fixture(autouse=True)
def _dummy_credentials_on_loopback(monkeypatch, tmp_path):
    connect = socket.socket.connect

    def only_loopback(self, address):
        assert address[0] == "127.0.0.1"
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", only_loopback)
    monkeypatch.setattr(
        "os.environ", {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    )
    for name, value in {"KEY": KEY, "AWS_ACCESS_KEY_ID": "AKIDDUMMY", "AWS_SECRET_ACCESS_KEY": "dummy"}.items():
        monkeypatch.setenv(name, value)


def replay(route, *rows, **settings):
    route = Route(prices={"input": 1.0, "output": 1.0}, **route)
    return send(list(rows), Config(routes={"r": route}, replay=Replay(**settings)), tag=False, repeat=False, quiet=True)


def gemini(url, stream, **client):
    from google import genai

    made = genai.Client(http_options={"base_url": url}, **client)
    ask = made.models.generate_content_stream if stream else made.models.generate_content
    list(ask(model=GEMINI, contents="Hi"))


def converse(url, stream):
    from botocore.session import get_session

    client = get_session().create_client("bedrock-runtime", "us-east-1", endpoint_url=url)
    (client.converse_stream if stream else client.converse)(modelId=PROFILE, messages=TURNS)


def claude(name, url, stream, model=CLAUDE, **client):
    import anthropic

    made = getattr(anthropic, name)(base_url=url, default_headers={"anthropic-beta": "a,b"}, **client)
    made.messages.create(model=model, **ASK, **({"stream": True} if stream else {}))


def gpt(url, stream, api, api_version=None):
    import openai

    made = (
        openai.AzureOpenAI(azure_endpoint=url, api_version=api_version, api_key=KEY)
        if api_version
        else openai.OpenAI(base_url=f"{url}/openai/v1", api_key=KEY)
    )
    body = ASK if api == "chat" else {"input": "Hi"}
    (made.chat.completions if api == "chat" else made.responses).create(
        model="mine", **body, **({"stream": True} if stream else {})
    )


KEYED, VERTEX = {"key_env": "KEY"}, {"cloud": "vertex", "project": "p-1", "region": "us-east5"}
DATED = {"cloud": "azure", "api_version": "2024-10-21", **KEYED}
CLOUDS = {
    "gemini": ({"api": "gemini", **KEYED}, lambda url, stream: gemini(url, stream, api_key=KEY)),
    "gemini on vertex": (
        {"api": "gemini", **VERTEX, **KEYED, "key_header": "authorization"},
        lambda url, stream: gemini(url, stream, vertexai=True, project="p-1", location="us-east5", credentials=token()),
    ),
    "gemini on vertex with a key": (
        {"api": "gemini", "cloud": "vertex", **KEYED},
        lambda url, stream: gemini(url, stream, vertexai=True, api_key=KEY),
    ),
    "converse": ({"api": "converse", "region": "us-east-1", "sign_in": True}, converse),
    "claude on bedrock": (
        {"api": "messages", "cloud": "bedrock", "model": PROFILE, **KEYED},
        lambda url, stream: claude("AnthropicBedrock", url, stream, PROFILE, aws_region="us-east-1", api_key=KEY),
    ),
    "claude on vertex": (
        {"api": "messages", **VERTEX, **KEYED},
        lambda url, stream: claude(
            "AnthropicVertex", f"{url}/v1", stream, region="us-east5", project_id="p-1", access_token=KEY
        ),
    ),
    "claude on azure": (
        {"api": "messages", "cloud": "azure", **KEYED},
        lambda url, stream: claude("AnthropicFoundry", f"{url}/anthropic", stream, api_key=KEY),
    ),
    "chat on azure": ({"api": "chat", **DATED}, lambda url, stream: gpt(url, stream, "chat", "2024-10-21")),
    "responses on azure": (
        {"api": "responses", **DATED},
        lambda url, stream: gpt(url, stream, "responses", "2024-10-21"),
    ),
    "chat on bedrock": ({"api": "chat", "cloud": "bedrock", **KEYED}, lambda url, stream: gpt(url, stream, "chat")),
}
BODIES = {
    "gemini": {"model": GEMINI, "contents": CONTENTS},
    "converse": {"modelId": PROFILE, "messages": TURNS},
    "messages": {"model": CLAUDE, **ASK},
    "chat": {"model": "mine", **ASK},
    "responses": {"model": "mine", "input": "Hi"},
}


def token():
    from google.oauth2.credentials import Credentials

    return Credentials(KEY)


async def streams_nothing(request, seen):
    is_stream = "stream" in seen.url.lower() or seen.body.get("stream")
    return web.Response(content_type="text/event-stream") if is_stream else web.json_response(message())


def on_the_wire(seen):
    headers = {name.lower(): value.partition(", Signature=")[0] for name, value in seen.headers.items()}
    return (
        seen.target,
        {name: value for name, value in headers.items() if not name.startswith(INCIDENTAL) and value != "*/*"},
        seen.body,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_capkit_sends_what_the_official_sdk_sends(cloud, stream):
    route, call_the_sdk = CLOUDS[cloud]
    api = route["api"]
    headers = VERSION | {"anthropic-beta": "a,b"} if api == "messages" else {}
    row = Row("1", api, BODIES[api] | ({"stream": True} if stream else {}), headers=headers)
    with serve(streams_nothing) as server:
        call_the_sdk(server.url, stream)
        config = Config(routes={"r": Route(base_url=server.url, prices={"input": 1.0, "output": 1.0}, **route)})
        send([row], config, tag=False, repeat=False, quiet=True, expect_errors=True)
    theirs, ours = map(on_the_wire, server.seen[:2])
    assert ours == theirs


def test_aws_accepts_the_signature_of_the_bytes_that_arrive():
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    with serve() as server:
        replay(
            {"api": "converse", "base_url": server.url, "region": "eu-west-1", "sign_in": True},
            Row("1", "converse", BODIES["converse"]),
        )
    [seen] = server.seen
    signed = {name: seen.headers[name] for name in ("content-type", "x-amz-date")}
    arrived = AWSRequest("POST", server.url + seen.target, signed, seen.raw)
    arrived.context["timestamp"] = signed["x-amz-date"]
    signer = SigV4Auth(Credentials("AKIDDUMMY", "dummy"), "bedrock", "eu-west-1")
    expected = signer.signature(signer.string_to_sign(arrived, signer.canonical_request(arrived)), arrived)
    assert seen.headers["authorization"].endswith(f"Signature={expected}")


def issuing(lifetime_s, valid_for_calls):
    """A server that issues tokens, and refuses each after so many calls."""
    uses = []

    async def answer(request, seen):
        if "/token" in seen.url:
            uses.append(0)
            ends = {"expires_in": lifetime_s, "expires_on": str(int(time.time()) + lifetime_s), "resource": "r"}
            return web.json_response({"access_token": f"dummy-token-{len(uses)}", "token_type": "Bearer"} | ends)
        number = int(seen.headers["authorization"].rpartition("-")[2]) - 1
        uses[number] += 1
        if uses[number] > valid_for_calls:
            return web.json_response({"error": {"message": f"expired: {seen.headers['authorization']}"}}, status=401)
        return web.json_response(message(seen.headers["authorization"]))

    return answer, uses


@pytest.fixture
def signed_in(monkeypatch, tmp_path):
    """Point a cloud's own library at a loopback issuer of tokens, and return the route."""

    def point(cloud, url):
        if cloud == "azure":
            monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
            monkeypatch.setenv("IDENTITY_ENDPOINT", f"{url}/token")
            monkeypatch.setenv("IDENTITY_HEADER", "dummy")
            return {"api": "messages", "cloud": "azure", "base_url": url, "sign_in": True}
        from cryptography.hazmat.primitives import serialization as pem
        from cryptography.hazmat.primitives.asymmetric import rsa

        key = rsa.generate_private_key(65537, 2048).private_bytes(
            pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
        )
        account = {"type": "service_account", "project_id": "p", "client_email": "dummy@example.com"}
        account |= {"private_key": key.decode(), "token_uri": f"{url}/token"}
        (tmp_path / "account.json").write_text(json.dumps(account), encoding="utf-8")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        return {"api": "messages", **VERTEX, "base_url": url, "sign_in": True}

    return point


@pytest.mark.parametrize("cloud", ["vertex", "azure"])
@pytest.mark.parametrize(
    ("lifetime_s", "valid_for_calls", "tokens"), [(3600, 99, {1}), (3600, 2, {3}), (5, 99, range(6, 20))]
)
def test_a_token_is_reused_while_it_lasts_then_renewed_and_never_stored(
    cloud, lifetime_s, valid_for_calls, tokens, signed_in
):
    answer, uses = issuing(lifetime_s, valid_for_calls)
    with serve(answer) as server:
        run = replay(
            signed_in(cloud, server.url),
            *(Row(str(n), "messages", BODIES["messages"]) for n in range(6)),
            concurrency=1,
        )
    assert [call.error for call in run.calls] == [None] * 6
    assert sum(map(bool, uses)) in tokens
    assert not [file for file in run.path.iterdir() if b"dummy-token" in file.read_bytes()]


def test_missing_credentials_or_libraries_stop_a_run_before_it_starts(monkeypatch, tmp_path):
    row = Row("1", "converse", BODIES["converse"] | {"stream": True})
    with serve() as server:
        route = {"api": "converse", "base_url": server.url, "region": "us-east-1"}
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(CapkitError, match=r"Route `r`: signing in to bedrock failed.*aws sso login"):
            replay(route | {"sign_in": True}, row)
        monkeypatch.setitem(sys.modules, "botocore.eventstream", None)
        with pytest.raises(CapkitError, match=r"capkit\[aws\]"):
            replay(route, row)
    assert (server.seen, (tmp_path / "runs").exists()) == ([], False)


def frame(name, payload, kind="event"):
    named = {":message-type": kind, f":{kind}-type": name}
    headers = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in named.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    whole = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return whole + struct.pack(">I", zlib.crc32(whole))


def framed(data):
    async def answer(request, seen):
        response = web.StreamResponse(headers={"content-type": "application/vnd.amazon.eventstream"})
        await response.prepare(request)
        for start in range(0, len(data), 97):
            await response.write(data[start : start + 97])
        return response

    return answer


def streamed_call(server, api, data):
    server.answer = framed(data)
    route = Route(api, server.url, cloud="bedrock", model=PROFILE, prices={"input": 1.0, "output": 1.0})
    row = Row(f"{api}-{len(server.seen)}", api, BODIES[api] | {"stream": True})
    config = Config(routes={"r": route}, replay=Replay(retries=0))
    return send([row], config, tag=False, repeat=False, quiet=True, expect_errors=True).calls[0]


def test_recorded_aws_streams_give_their_recorded_answers(shared_data):
    from json_lines import read_lines

    from capkit.apis.streams import read_stream

    rows = read_lines(shared_data / "recorded" / "exchanges.jsonl")
    rows = [row for row in rows if "response_events" in row and row["api"] in ("converse", "messages")]
    assert {row["api"] for row in rows} == {"converse", "messages"}
    with serve() as server:
        for row in rows[::3]:
            data = b"".join(frame(one["type"], one["payload"], one["kind"]) for one in row["response_events"])
            call = streamed_call(server, row["api"], data)
            assert (call.error, call.body) == (None, read_stream(json.dumps(row["response_events"])).body)
            assert call.usage.output_tokens and call.ttft_s


START = frame("messageStart", {"role": "assistant"}) + frame(
    "contentBlockDelta", {"delta": {"text": "é"}, "contentBlockIndex": 0}
)
STOP = frame("messageStop", {"stopReason": "end_turn"})


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (STOP, None),
        (STOP[:-9], "stream_truncated"),
        (STOP[:-1] + b"?", "stream_truncated"),
        (frame("throttlingException", {"message": "Slow down"}, "exception"), "stream_error"),
    ],
)
def test_a_stream_of_frames_that_ends_badly_is_a_failure(ending, error):
    with serve() as server:
        assert streamed_call(server, "converse", START + ending).error == error


def test_googles_400_for_a_bad_key_stops_the_run_and_its_429_is_waited_out():
    bad_key = {"error": {"code": 400, "status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}}
    busy = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [{"retryDelay": "0.01s"}]}}
    rows = [Row(str(n), "gemini", BODIES["gemini"]) for n in range(30)]

    async def answer(request, seen):
        error = bad_key if "x-goog-api-key" in seen.headers else busy if len(server.seen) < 9 else None
        fine = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]}
        return web.json_response(error or fine, status=error["error"]["code"] if error else 200)

    with serve(answer) as server:
        run = replay({"api": "gemini", "base_url": server.url}, *rows[:2], concurrency=1)
        assert ([call.error for call in run.calls], run.calls[0].rate_limited) == ([None, None], 8)
        with pytest.raises(CapkitError, match="Check the key"):
            replay({"api": "gemini", "base_url": server.url, **KEYED}, *rows, concurrency=1)


@pytest.mark.parametrize(
    ("route", "model", "input_usd"),
    [
        (VERTEX, "claude-sonnet-4-6", 3.3),
        (VERTEX | {"region": "eu", "base_url": "https://private.example"}, "claude-sonnet-4-6", 3.3),
        (VERTEX | {"region": "global"}, "claude-sonnet-4-6", 3.0),
        (VERTEX, "claude-sonnet-4@20250514", 3.0),
        ({"cloud": "bedrock", "region": "us-east-1"}, "us.anthropic.claude-sonnet-4-6", 3.3),
        ({"cloud": "bedrock", "region": "us-east-1"}, "global.anthropic.claude-sonnet-4-6", 3.0),
        ({"api": "chat", "base_url": "https://eu.api.openai.com/v1"}, "gpt-5.4", 2.75),
        ({"api": "chat", "base_url": "https://api.openai.com/v1"}, "gpt-5.4", 2.5),
        ({"api": "chat", "cloud": "azure", "base_url": "https://a.openai.azure.com", "model": "prod"}, "gpt-5.4", 2.5),
    ],
)
def test_prices_follow_the_region_and_a_gateway_passes_them_on(route, model, input_usd):
    direct = Route(**{"api": "messages"} | route)
    config = Config(routes={"direct": direct, "gateway": Route("chat", "http://127.0.0.1:1/v1")})
    sent = direct.model_for(model)
    named = {("direct", sent): model, ("gateway", "alias"): model}
    prices = freeze_prices(config, {"direct": {sent: sent}, "gateway": {"alias": sent}}, named=named)
    assert [prices["direct"][sent].input, prices["gateway"]["alias"].input] == pytest.approx([input_usd] * 2)


@pytest.mark.parametrize(
    ("route", "host"),
    [
        (VERTEX, "us-east5-aiplatform.googleapis.com"),
        (VERTEX | {"region": "eu"}, "aiplatform.eu.rep.googleapis.com"),
        (VERTEX | {"region": None}, "aiplatform.googleapis.com"),
        ({"cloud": "bedrock", "region": "eu-west-1"}, "bedrock-runtime.eu-west-1.amazonaws.com"),
    ],
)
def test_a_cloud_needs_no_base_url(route, host):
    assert urlsplit(Route("messages", **route).url_for("claude")).netloc == host


def manual_blocks(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("toml", manual_blocks("providers.md", "toml"))
def test_each_config_in_the_manual_reaches_the_sandbox_once_its_hosts_are_swapped(
    toml, signed_in, monkeypatch, tmp_path
):
    (tmp_path / "capkit.toml").write_text(toml, encoding="utf-8")
    for variable in re.findall(r'key_env = "(\w+)"', toml):
        monkeypatch.setenv(variable, KEY)
    with serve(issuing(3600, 99)[0]) as issuer, serve_provider(pace=0) as provider:
        signed_in("vertex", issuer.url)
        for route in load_config().routes["direct"].tables.values():
            local = replace(route, base_url=provider.url + urlsplit(route.base_url or "").path)
            model = {"chat": "gpt-5.4", "gemini": GEMINI}.get(route.api, CLAUDE)
            body = BODIES[route.api] | ({} if route.api == "converse" else {"model": model})
            rows = [Row(str(stream), route.api, body | {"stream": stream}) for stream in (False, True)]
            run = send(rows, Config(routes={"direct": local}), repeat=False, quiet=True)
            assert [call.error for call in run.calls] == [None, None]


def test_the_manuals_function_works_with_boto3(monkeypatch, tmp_path):
    (tmp_path / "bedrock_adapter.py").write_text(manual_blocks("configuration.md", "py")[0], encoding="utf-8")
    rows = [Row(str(stream), "messages", {"model": PROFILE, **ASK, "stream": stream}) for stream in (False, True)]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)  # another test's holds that test's environment
    with serve_provider(pace=0) as provider:
        monkeypatch.setenv("AWS_ENDPOINT_URL", provider.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        run = replay({"api": "messages", "call": "bedrock_adapter:call"}, *rows)
    assert [(call.error, call.usage.output_tokens > 0) for call in run.calls] == [(None, True)] * 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "regional",
    [
        Route("messages", **VERTEX),
        Route("messages", cloud="bedrock", region="us-east-1", model="us.anthropic.claude-sonnet-4-6"),
    ],
)
def test_a_provider_has_its_own_prices_whichever_is_the_baseline(regional, order):
    routes = dict([("anthropic", Route("messages", "https://api.anthropic.com")), ("regional", regional)][::order])
    sent = {name: route.model_for("claude-sonnet-4-6") for name, route in routes.items()}
    prices = freeze_prices(
        Config(routes=routes), {name: {model: next(iter(sent.values()))} for name, model in sent.items()}
    )
    assert {name: prices[name][model].input for name, model in sent.items()} == pytest.approx(
        {"anthropic": 3, "regional": 3.3}
    )
