import ast
import json
import re
from pathlib import Path

import pytest

import capkit.sandbox
from capkit.apis.answers import read_answer
from capkit.apis.streams import assemble_stream
from capkit.apis.translate import translate
from capkit.apis.usage import read_usage
from capkit.config import load_config
from capkit.config.sections import LOOK_ALIKES, SWITCHES
from capkit.errors import CapkitError
from capkit.sandbox import serve_gateway, serve_provider

MARKER = {"type": "ephemeral", "ttl": "1h"}
# Stamps, signatures, filler and the counts that follow from its length.
VARYING = re.compile(r'rcpt\w+|EsBx[^"]+|Let me[^"]+|"(created|\w*(completion|total|reasoning)_tokens)":\d+')


@pytest.fixture(scope="module")
def upstream():
    with serve_provider(record=True, pace=0) as served:
        yield served


@pytest.fixture
def request_body(asking, weather):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    question = {"type": "text", "text": "What is the weather in Oslo and Lima?", "cache_control": MARKER}
    return asking(
        [{"type": "document", "source": source, "title": "Notes"}, question],
        system=[{"type": "text", "text": "Be brief. " * 500, "cache_control": MARKER}],
        tools=[weather | {"strict": True}],
        thinking={"type": "enabled", "budget_tokens": 2000},
        output_config={"effort": "low"},
    )


def test_messages_pass_through_byte_for_byte(upstream, post, request_body):
    with serve_gateway(upstream.url) as gateway:
        for stream in (False, True):
            raw = json.dumps(request_body | {"stream": stream}, indent=1).encode()
            answer = post(gateway.url, raw, headers={"anthropic-beta": "one,two"})
            exchange = upstream.exchanges[-1]
            assert (exchange.raw, exchange.response) == (raw, answer.text)
            assert ("anthropic-beta", "one,two") in exchange.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_other_apis_carry_request_and_answer_whole(upstream, post, request_body, api, stream):
    request = request_body | {"stream": stream}
    with serve_gateway(upstream.url) as gateway:
        routed = post(gateway.url, translate(request, "messages", api, 0)[0], api).body
    exchange = upstream.exchanges[-1]
    assert json.loads(exchange.raw) == request
    direct = assemble_stream(exchange.response)
    for field in ("text", "tool_calls", "signatures", "ending", "model"):
        assert getattr(read_answer(routed), field) == getattr(read_answer(direct), field)
    assert read_usage(routed) == read_usage(direct)


@pytest.mark.parametrize("faults", [[], ["signature-wrapped", "tool-ids-rewritten"]])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_an_answer_handed_back_reaches_the_provider_as_it_left(upstream, post, request_body, api, faults):
    first = translate(request_body | {"model": "claude-fable-5-1"}, "messages", api, 0)[0]  # it binds signatures
    with serve_gateway(upstream.url, faults) as gateway:
        answer = post(gateway.url, first, api).body
        said = json.loads(upstream.exchanges[-1].response)["content"]
        turn = {"messages": [answer["choices"][0]["message"]]} if api == "chat" else {"input": answer["output"]}
        assert post(gateway.url, first | {key: first[key] + turn[key] for key in turn}, api).status == 200
    arrived = json.loads(upstream.exchanges[-1].raw)["messages"][-1]["content"]
    assert arrived == [{key: value for key, value in block.items() if key != "caller"} for block in said]


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
def test_all_switches_at_once_still_give_answers(upstream, post, request_body, api):
    with serve_gateway(upstream.url, SWITCHES) as gateway:
        for stream in (False, True):
            answer = post(gateway.url, translate(request_body | {"stream": stream}, "messages", api, 0)[0], api)
            assert read_answer(answer.body).tool_calls


def test_there_are_thirty_kinds_and_no_other_name_is_taken(tmp_path):
    assert len(LOOK_ALIKES) == 30
    with pytest.raises(CapkitError, match="Did you mean `marker-stripped`"):
        serve_gateway("http://127.0.0.1", ["marker_stripped"]).__enter__()
    (tmp_path / "capkit.toml").write_text('[sandbox]\nfaults = ["ttl-downgrade"]\n', encoding="utf-8")
    with pytest.raises(CapkitError, match=r"capkit\.toml.*unknown fault `ttl-downgrade`"):
        load_config()


@pytest.mark.parametrize("switch", sorted({*LOOK_ALIKES.values()} - {None, "latency-added"}))
def test_each_look_alike_really_changes_something(upstream, post, request_body, weather, switch):
    """Or the test that it is not reported could not fail."""
    source = {"type": "text", "media_type": "text/plain", "data": "Dry."}
    question = {"type": "text", "text": "Reply with exactly: dry", "cache_control": {"type": "ephemeral"}}
    cited = [{"type": "document", "source": source, "citations": {"enabled": True}}, question]
    tools = [weather | {"strict": False, "input_schema": weather["input_schema"] | {"$comment": "A note."}}]
    turns = [{"role": "user", "content": cited}, {"role": "system", "content": "It is late."}]
    other = request_body | {"messages": turns, "tools": tools, "system": "Be brief. " * 500}
    cases = [("chat", request_body), ("chat", other), ("messages", request_body | {"stream": True, "max_tokens": 1})]

    def traces(faults):
        with serve_gateway(upstream.url, faults) as gateway:
            for api, body in cases * 2:  # the second time round, the cache is warm
                text = post(gateway.url, translate(body, "messages", api, 0)[0], api, {"anthropic-beta": "one"}).text
                arrived = upstream.exchanges[-1]
                yield arrived.raw, [name for name, _ in arrived.headers], VARYING.sub("", text)

    plain = list(traces([]))[3:]
    assert plain == list(traces([]))[3:] != list(traces([switch]))[3:]


def test_merged_system_blocks_keep_their_text_and_last_marker(upstream, post, asking):
    def arrived(system):
        post(gateway.url, asking("Hello", system=system))
        return json.loads(upstream.exchanges[-1].raw)["system"]

    one, two, three = ({"type": "text", "text": text} for text in ("One.", "Two.", "Three."))
    short = {"cache_control": {"type": "ephemeral"}}
    with serve_gateway(upstream.url, ["system-merged"]) as gateway:
        merged = arrived([one | {"cache_control": MARKER}, two | short, three])
        assert merged == [{"type": "text", "text": "One.\n\nTwo.\n\nThree.", **short}]
        assert arrived([one, two]) == [{"type": "text", "text": "One.\n\nTwo."}]
        assert arrived("One.") == "One."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
def test_the_hour_can_be_lost_on_messages_alone_and_its_split_hidden(post, asking, api, stream):
    block = {"type": "text", "text": "a" * 8000, "cache_control": MARKER}
    body = translate(asking([block], system=[block], stream=stream), "messages", api, 0)[0]

    def written(*faults):
        with serve_provider(pace=0) as provider, serve_gateway(provider.url, faults) as gateway:
            usage = read_usage(post(gateway.url, body, api).body)
        return usage.cache_write_tokens, usage.long_write_tokens

    assert written() == (4000, 4000)
    assert written("ttl-downgraded-on-messages") == (4000, 2000)
    assert written("cache-split-hidden") == (4000, None)


def test_the_sandbox_shares_no_cache_code_or_model_facts_with_what_measures_it():
    imported = {
        f"{node.module}.{alias.name}"
        for path in Path(capkit.sandbox.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    measuring = re.compile(r"capkit\.(cache|cost|models|apis\.(caching|prompt|outline|models))\b")
    assert imported and not list(filter(measuring.match, imported))
