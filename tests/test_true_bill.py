"""The cap against a provider that keeps its own bill, and prices for every tier and kind of token."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web
from metered import Billing
from msgspec.structs import replace
from scripted import PREFIX, config_for, message, question, request_body, rows, serve

from capkit import CapkitError, investigate, load_run, send
from capkit.calls import Row
from capkit.config import Config
from capkit.config.sections import Traffic

COUNTERS = ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]


def chat_config(server, prices=None, **settings):
    config = config_for(server, **settings)
    routes = {name: replace(route, api="chat") for name, route in config.routes.items()}
    return replace(config, routes=routes, prices=prices or {})


def completion(model, prompt, output, heard=0, spoken=0, **more):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage["prompt_tokens_details"] = {"cached_tokens": 0, "audio_tokens": heard}
    usage["completion_tokens_details"] = {"audio_tokens": spoken}
    choice = {"message": {"role": "assistant", "content": "Fine."}, "finish_reason": "stop"}
    return {"model": model, "choices": [choice], "usage": usage, **more}


def chat_rows(count, model, content="Hello.", **fields):
    body = {"model": model, "max_completion_tokens": 1500, "messages": [{"role": "user", "content": content}]}
    return [Row(f"r{n}", "chat", body | fields) for n in range(count)]


AUDIO = [{"type": "input_audio", "input_audio": {"data": "UklGRg00" * 500, "format": "wav"}}]


@pytest.mark.parametrize("seed", range(40))
def test_no_gateway_takes_the_true_bill_past_the_cap_or_the_stated_spend(seed):
    chance = random.Random(seed)
    provider = Billing(
        seed,
        keeps=chance.choice([None, COUNTERS[:2], COUNTERS[:3], COUNTERS[1:2], []]),
        zeroes=chance.random() < 0.3,
        breaks_cache=chance.random() < 0.6,
        inflates=chance.choice([1, 1.3, 2]),
        pads=chance.choice(["system", "question"]),
        fails=chance.choice([0, 0, 0.3, 0.9]),
    )
    # Zeroed counters beside a padded question read exactly as an honest uncached call does.
    provider.pads = "system" if provider.zeroes else provider.pads
    system, asked = PREFIX * chance.choice([1, 15]), "Is it so? " * chance.choice([1, 1500])
    sample = [Row(f"r{n}", "messages", request_body(f"{n} {asked}", system, max_tokens=400)) for n in range(30)]
    cap_usd = chance.uniform(0.4, 2)
    with serve(provider) as server, suppress(CapkitError):
        send(sample, config_for(server, max_usd=cap_usd, concurrency=chance.choice([1, 8, 32])), "run")
    assert 0 < provider.usd <= min(cap_usd, load_run("run").spent_usd + 1e-9)


def test_an_honest_route_is_counted_at_what_it_costs():
    provider = Billing(breaks_cache=True)
    with serve(provider) as server:
        run = send(rows(100, system=PREFIX * 15), config_for(server))
    assert (run.stopped, run.spent_usd) == (None, pytest.approx(provider.usd))


@pytest.mark.parametrize(
    ("route", "status", "error", "is_free"),
    [
        ("direct", 400, {"type": "invalid_request_error"}, True),
        ("direct", 400, {"type": "invalid_request_error", "message": "Output blocked by content filtering"}, False),
        ("gateway", 400, {"type": "invalid_request_error"}, False),
        ("gateway", 403, {}, False),
        ("gateway", 446, {"type": "hooks_failed"}, False),
        ("direct", 500, {}, False),
        ("gateway", 529, {"type": "overloaded_error"}, True),
    ],
)
def test_a_failed_attempt_counts_unless_it_is_known_to_be_free(route, status, error, is_free):
    async def failing(request, seen):
        return web.json_response({"error": error}, status=status if seen.route == route else 401)

    with serve(failing) as server:
        run = send(rows(1), config_for(server, retries=0), repeat=False, expect_errors=True)
    assert (run.spent_usd == 0) == is_free


def test_a_few_failures_with_a_high_limit_do_not_end_an_ordinary_sample():
    async def fails_some(request, seen):
        if seen.route == "gateway" and (status := {"q7": 504, "q8": 504}.get(question(seen))):
            return web.Response(status=status)
        if seen.route == "gateway" and question(seen).endswith("09"):
            return web.Response(status=500, headers={"retry-after-ms": "1"})
        return web.json_response(message(cache_read_input_tokens=2000, cache_creation_input_tokens=0))

    with serve(fails_some) as server:
        run = send(rows(500, max_tokens=64_000), config_for(server))
    assert run.stopped != "cap" and run.spent_usd < 5


@pytest.mark.parametrize("hides", ["reasoning", "tier"])
def test_what_the_baseline_shows_and_a_gateway_hides_is_counted(hides):
    async def answer(request, seen):
        body = completion("gpt-5.4", 1000, 1400, service_tier="priority")
        body["usage"]["completion_tokens_details"]["reasoning_tokens"] = 1397
        hidden = {"reasoning": completion("gpt-5.4", 1000, 3), "tier": body | {"service_tier": "default"}}
        return web.json_response(hidden[hides] if seen.route == "gateway" else body)

    with serve(answer) as server:
        run = send(chat_rows(100, "gpt-5.4", service_tier="priority"), chat_config(server, max_usd=3))
    assert 2.5 < len(server.seen) * 2 * (1000 * 2.5 + 1400 * 15) / 1e6 <= min(3, run.spent_usd + 1e-9)


def test_a_more_expensive_model_is_counted_at_its_own_prices():
    async def substitute(request, seen):
        answer = message(cache_read_input_tokens=2000, cache_creation_input_tokens=0, output_tokens=50)
        return web.json_response(answer | {"model": "claude-opus-4-1"})

    with serve(substitute) as server:
        run = send(rows(1), config_for(server), repeat=False)
    assert run.spent_usd == pytest.approx(2 * (100 * 15 + 2000 * 1.5 + 50 * 75) / 1e6)


@pytest.mark.parametrize("reports_audio", [True, False])
def test_audio_is_counted_at_its_own_rates(reports_audio):
    async def spoken(request, seen):
        return web.json_response(completion("gpt-audio", 3000, 1400, *((3000, 1400) if reports_audio else ())))

    with serve(spoken) as server:
        run = send(chat_rows(500, "gpt-audio", AUDIO, modalities=["text", "audio"]), chat_config(server))
    true_usd = len(server.seen) * (3000 * 32 + 1400 * 64) / 1e6
    assert run.stopped == "cap"
    assert 15 < true_usd == pytest.approx(run.spent_usd) and true_usd <= 25


@pytest.mark.parametrize("echoed", [{"service_tier": "ultrafast"}, {}])
def test_a_tier_is_counted_at_its_multiple_even_if_the_answer_does_not_name_it(echoed):
    async def fast(request, seen):
        return web.json_response(completion("gpt-5.4", 1000, 1400, **echoed))

    with serve(fast) as server:
        run = send(chat_rows(500, "gpt-5.4", service_tier="ultrafast"), chat_config(server))
    true_usd = len(server.seen) * 6 * (1000 * 2.5 + 1400 * 15) / 1e6
    assert 24 < true_usd == pytest.approx(run.spent_usd) and true_usd <= 25


@pytest.mark.parametrize(
    ("fields", "key", "price"),
    [
        ({"service_tier": "warp"}, "tier_factors.warp", {"tier_factors": {"warp": 9}}),
        ({"content": AUDIO}, "audio_input", {"audio_input": 40}),
        ({"modalities": ["text", "audio"]}, "audio_output", {"audio_output": 80}),
    ],
)
def test_a_row_with_no_price_is_held_back_until_it_has_one(fields, key, price, capsys):
    async def answer(request, seen):
        return web.json_response(completion("gpt-4o", 100, 10))

    look_alike = Row("plain", "chat", chat_rows(1, "gpt-4o", "Transcribe this audio.", service_tier="auto")[0].request)
    sample = [*chat_rows(1, "gpt-4o", **fields), look_alike]
    with serve(answer) as server:
        run = send(sample, chat_config(server), "run")
        assert (run.stopped, {call.row.id for call in run.calls}) == ("unpriced", {"plain"})
        assert f'`{key}` under [prices."gpt-4o"]' in capsys.readouterr().err
        assert send(sample, chat_config(server, {"gpt-4o": price}), "run").stopped is None


def test_monthly_costs_price_each_kind_of_token_and_each_tier():
    def line(number, model, answer, **fields):
        request = chat_rows(1, model, **fields)[0].request
        return {"id": number, "workload": model, "request": request, "responses": {"a": answer, "b": answer}}

    lines = [line(n, "gpt-audio", completion("gpt-audio", 3100, 1500, 3000, 1400)) for n in range(2)]
    lines += [line(2, "gpt-5.4", completion("gpt-5.4", 100, 1000), service_tier="ultrafast")]
    lines += [line(3, "gpt-5.4", completion("gpt-5.4", 100, 1000, service_tier="default"), service_tier="priority")]
    Path("s.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    found = investigate("s.jsonl", Config(traffic=Traffic(calls_per_day=4000, days_per_month=1)), "run")
    assert found.costs.query("route == 'a'").set_index("workload").total_usd.to_dict() == pytest.approx(
        {"gpt-audio": 2 * (100 * 2.5 + 3000 * 32 + 100 * 10 + 1400 * 64) / 1e3, "gpt-5.4": 7 * (250 + 15_000) / 1e3}
    )
