import json
import socket

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from capkit.apis.answers import read_answer
from capkit.apis.streams import read_stream
from capkit.apis.translate import translate
from capkit.errors import CapkitError
from capkit.sandbox import serve_gateway, serve_provider

APIS = ("messages", "chat", "responses")


@pytest.fixture(scope="module", params=["provider", "gateway"])
def url(request, provider):
    """The provider, and then a faultless gateway, which has to pass the same tests."""
    with serve_gateway(provider.url) as gateway:
        yield provider.url if request.param == "provider" else gateway.url


@pytest.fixture
def rich(asking, weather):
    thinking = {"type": "enabled", "budget_tokens": 2000}
    return asking("What is the weather in Oslo and Lima?", tools=[weather], thinking=thinking)


def test_the_anthropic_sdk_accepts_both_forms(url, rich):
    with anthropic.Anthropic(base_url=url, api_key="none", _strict_response_validation=True) as client:
        whole = client.messages.create(**rich)
        with client.messages.stream(**rich) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert message.content[0].signature and message.content[3].input["city"] == "Lima"


def test_the_openai_sdk_accepts_both_apis_in_both_forms(url, rich):
    chat, responses = (translate(rich, "messages", api, 0)[0] for api in ("chat", "responses"))
    extra = {"extra_body": {"thinking": chat.pop("thinking") and responses.pop("thinking")}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True) as client:
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**chat, **extra, stream=True):
            state.handle_chunk(chunk)
        for completion in (client.chat.completions.create(**chat, **extra), state.get_final_completion()):
            assert "Lima" in completion.choices[0].message.tool_calls[1].function.arguments
        with client.responses.stream(**responses, **extra) as stream:
            streamed = stream.get_final_response()
        for response in (client.responses.create(**responses, **extra), streamed):
            assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
            assert response.output[0].encrypted_content


@pytest.mark.parametrize("api", APIS)
def test_scripted_failures(url, post, asking, api):
    def send(script, stream):
        return post(url, translate(asking(f"SANDBOX:{script}", stream=stream), "messages", api, 0)[0], api)

    for status in (400, 429, 529):
        answer = send(status, stream=True)
        assert (answer.status, answer.headers["retry-after"]) == (status, None if status == 400 else "1")
    cut = send("cut", stream=True)
    assert cut.cut and read_stream(cut.text).content_ends and not read_stream(cut.text).finished
    failed = send("stream-error", stream=True)
    assert failed.status == 200 and read_stream(failed.text).error
    whole = send("cut", stream=False)
    assert whole.cut or whole.status == 502


def test_recording_keeps_both_sides_and_no_credential(post, asking):
    headers = {"X-Api-Key": "sk-hidden", "Zeta": "1", "Authorization": "Bearer sk-hidden", "X-Key-Id": "sk-hidden"}
    raw = json.dumps(asking("Reply with exactly: OK"), indent=3).encode()
    with serve_provider(record=True, pace=0) as provider:
        answer = post(provider.url, raw, headers=headers, query="?key=sk-hidden")
    (exchange,) = provider.exchanges
    assert (exchange.raw, exchange.response, exchange.status) == (raw, answer.text, 200)
    assert [name for name, _ in exchange.headers][-4:] == list(headers)
    assert "sk-hidden" not in repr(exchange)
    assert read_answer(answer.body).text == f"OK {exchange.stamp}"


def test_every_recorded_answer_carries_its_stamp_outside_its_ids(post, asking, rich):
    seen = []
    with serve_provider(record=seen.append, pace=0) as provider:
        for request in (rich, rich | {"max_tokens": 5}, asking("Count from 1 to 9", stop_sequences=["2"])):
            answer = read_answer(post(provider.url, request).body)
            assert seen[-1].stamp in answer.text + repr([call.arguments for call in answer.tool_calls])
    assert len({exchange.stamp for exchange in seen}) == 3 and not provider.exchanges


def test_a_port_in_use_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CapkitError, match="Choose a free port"):
        serve_provider(taken.getsockname()[1]).__enter__()


FIELDS = "model messages input content role type text tools name input_schema system cache_control thinking stream"
NAMES = st.sampled_from([*FIELDS.split(), "max_tokens", "tool_choice", "user", "tool_result", "output_config"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)


@given(api=st.sampled_from(APIS), junk=st.dictionaries(NAMES, JUNK, max_size=2) | st.binary(max_size=20))
def test_junk_gets_an_answer_or_a_400(url, post, asking, api, junk):
    assert post(url, junk if isinstance(junk, bytes) else asking("Hello") | junk, api).status in (200, 400)


def test_real_requests_are_answered(provider, post, shared_data):
    with (shared_data / "recorded" / "exchanges.jsonl").open(encoding="utf-8") as lines:
        rows = [row for row in map(json.loads, lines) if row["api"] in APIS and row["status"] == 200]
    beta = {"anthropic-beta": "compact-2026-01-12"}  # the recordings lost their headers
    answers = [post(provider.url, {"model": "claude", **row["request"]}, row["api"], beta) for row in rows]
    assert len(rows) > 1000
    assert [row["id"] for row, answer in zip(rows, answers, strict=True) if "usage" not in answer.body] == [
        row["id"] for row in rows if row["api"] == "chat" and row["stream"] and not asks_for_usage(row["request"])
    ]


def asks_for_usage(request):
    return (request.get("stream_options") or {}).get("include_usage")
