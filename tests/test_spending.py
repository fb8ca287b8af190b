"""The cap, and whatever else keeps a replay from costing more than it should."""

import asyncio
import json
from contextlib import suppress

import pytest
from aiohttp import web
from msgspec.structs import replace
from scripted import PREFIX, config_for, message, request_body, rows, serve

from capkit import CapkitError, load_config, send
from capkit.calls import Row
from capkit.frames import calls_frame
from capkit.runs import recorded_run
from capkit.summary import route_stats


def billed_usd(server):
    """What the `at_the_limit` server charges at list prices: 3.75 a million written and 15 a million out."""
    return sum(len(seen.raw) // 4 * 3.75e-6 + seen.body.get("max_tokens", 64_000) * 15e-6 for seen in server.seen)


async def at_the_limit(request, seen):
    await asyncio.sleep(0.005)
    output = seen.body.get("max_tokens", 64_000)
    usage = {"input_tokens": 0, "cache_creation_input_tokens": len(seen.raw) // 4, "output_tokens": output}
    usage["cache_read_input_tokens"] = 0
    return web.json_response(message(**usage))


def test_the_cap_holds_across_resumes_and_a_higher_one_finishes_the_run(capsys):
    sample = rows(40, max_tokens=4000)
    with serve(at_the_limit) as server:
        for _ in range(2):
            run = send(sample, config_for(server, max_usd=1, concurrency=32), "run")
            assert 0.8 < billed_usd(server) <= 1
            assert (run.stopped, run.spent_usd) == ("cap", pytest.approx(billed_usd(server)))
        assert run.pairs("gateway")
        told = capsys.readouterr().err
        assert told.index("Expected spend") < told.index("Stopped by the cap")
        run = send(sample, config_for(server, max_usd=10), "run")
    assert (run.stopped, len(server.seen)) == (None, run.plan.calls)


def test_a_request_with_no_output_limit_reserves_the_models_maximum():
    bodies = [{"model": "claude-sonnet-4-6", "messages": [{"role": "user", "content": f"q{n}"}]} for n in range(30)]
    with serve(at_the_limit) as server:
        config = config_for(server, {"api": "chat"}, max_usd=5, concurrency=32)
        config = replace(config, routes={name: replace(route, api="chat") for name, route in config.routes.items()})
        run = send([Row(str(n), "chat", body) for n, body in enumerate(bodies)], config)
    assert run.stopped == "cap"
    assert 0 < billed_usd(server) <= 5


def test_server_tool_fees_are_reserved():
    search = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 5000}]
    with serve() as server, pytest.raises(CapkitError, match="worst case is above the cap"):
        send(rows(1, tools=search), config_for(server))
    assert not server.seen


def test_a_stored_thread_is_reserved_at_a_full_context_and_a_tool_that_the_caller_runs_is_not():
    with serve() as server:
        config = config_for(server, max_usd=0.5, same_account=True)
        with pytest.raises(CapkitError, match="worst case is above the cap"):
            send(rows(1, thread={"type": "continue", "previous_message_id": "msg_1"}), config)
        tools = [{"type": "browser_toolset_20260801"}, {"type": "wait_20261101", "name": "wait"}]
        assert not send(rows(1, thread={"type": "create"}, tools=tools), config).stopped


def test_a_call_with_no_usage_counts_at_its_worst_case():
    async def silent(request, seen):
        return web.json_response({key: value for key, value in message().items() if key != "usage"})

    with serve(silent) as server:
        run = send(rows(30, max_tokens=4000), config_for(server, max_usd=1))
    assert run.stopped == "cap"
    assert billed_usd(server) <= 1


def test_usage_of_zero_is_not_taken_for_a_free_call():
    async def zeros(request, seen):
        return web.json_response(message(input_tokens=0, output_tokens=0))

    with serve(zeros) as server:
        run = send(rows(30, max_tokens=4000), config_for(server, max_usd=1))
    assert run.stopped == "cap"
    assert billed_usd(server) <= 1


def test_a_route_that_charges_above_the_worst_case_is_allowed_for():
    async def padded(request, seen):
        await asyncio.sleep(0.005)
        tokens = 30_000 if seen.route == "gateway" else 2000
        return web.json_response(message(input_tokens=tokens, cache_read_input_tokens=0, cache_creation_input_tokens=0))

    with serve(padded) as server:
        run = send(rows(30), config_for(server, max_usd=1, concurrency=32))
    assert 0.8 < run.spent_usd <= 1


def test_streams_with_no_usage_and_no_limit_get_through_the_default_cap(capsys):
    chunk = {"object": "chat.completion.chunk", "choices": [{"delta": {"content": "Fine."}, "finish_reason": "stop"}]}

    async def uncounted(request, seen):
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    body = {"model": "gpt-5", "stream": True, "messages": [{"role": "user", "content": PREFIX}]}
    with serve(uncounted) as server:
        config = config_for(server)
        config = replace(config, routes={name: replace(route, api="chat") for name, route in config.routes.items()})
        run = send([Row(str(n), "chat", body) for n in range(100)], config)
    assert run.stopped is None
    assert run.spent_usd > len(run.calls) * len(PREFIX) / 4 * 1.25e-6
    assert "`stream = true`" in capsys.readouterr().err


def test_a_missing_cache_price_does_not_void_the_counts(tmp_path):
    (tmp_path / "capkit.toml").write_text("[prices]\ninput = 3\noutput = 15\n", encoding="utf-8")

    async def cached(request, seen):
        return web.json_response(message(cache_read_input_tokens=2000))

    with serve(cached) as server:
        config = replace(config_for(server, max_usd=2), prices=load_config().prices)
        assert send(rows(20, model="unlisted", max_tokens=30_000), config).stopped is None


def test_a_small_cap_sends_images_and_passes_over_an_expensive_row():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 400_000}}
    pdf = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
    sample = [Row("pdf", "messages", request_body([pdf])), Row("image", "messages", request_body([image])), *rows(5)]
    with serve(at_the_limit) as server:
        run = send(sample, config_for(server, max_usd=2))
    assert run.stopped == "cap"
    assert {call.row.id for call in run.calls} == {row.id for row in sample} - {"pdf"}


@pytest.mark.parametrize("piece", ["7 3 ", "漢字", "qzxv"])
def test_text_that_is_not_words_is_reserved_at_a_token_a_byte(piece):
    text = piece * 10_000
    cost_usd = len(text.encode()) * 3.75e-6
    with serve() as server, pytest.raises(CapkitError, match="worst case is above the cap"):
        send(rows(1, system=text), config_for(server, max_usd=cost_usd))


@pytest.mark.parametrize(("ttl", "sent"), [("5m", True), ("1h", False)])
def test_the_longer_lifetime_is_reserved_only_where_it_is_asked_for(ttl, sent):
    sample = rows(1, system="7" * 100_000)
    sample[0].request["system"][0]["cache_control"]["ttl"] = ttl
    with serve() as server, suppress(CapkitError):
        send(sample, config_for(server, max_usd=0.5))
    assert bool(server.seen) == sent


def test_a_stopped_run_compares_cached_shares_on_the_same_rows():
    warm = message(cache_read_input_tokens=900)
    answers = [{"direct": message(), "gateway": message()}, {"direct": warm}]
    run = recorded_run([replace(row, responses=answer) for row, answer in zip(rows(2), answers, strict=True)])
    assert route_stats(calls_frame(run), run.routes)["direct"]["cached_share"] == 0.9
    assert route_stats(calls_frame(run), run.routes, stopped=True)["direct"]["cached_share"] is None


def test_an_unknown_price_is_asked_for_and_zero_is_one(tmp_path):
    sample = rows(2, model="my-local-model")
    with serve() as server:
        with pytest.raises(CapkitError, match=r'\[prices."my-local-model"\]'):
            send(sample, config_for(server))
        assert not server.seen
        (tmp_path / "capkit.toml").write_text("[prices]\ninput = 0\noutput = 0\n", encoding="utf-8")
        run = send(sample, replace(config_for(server, max_usd=0), prices=load_config().prices))
    assert (run.stopped, run.spent_usd) == (None, 0)


def test_new_prices_in_the_config_reprice_a_finished_run_without_a_call(tmp_path):
    (tmp_path / "capkit.toml").write_text("[prices]\ninput = 7\noutput = 9\n", encoding="utf-8")
    with serve() as server:
        before = send(rows(2), config_for(server), "run")
        after = send(rows(2), replace(config_for(server), prices=load_config().prices), "run")
    assert [run.prices["direct"]["claude-sonnet-4-6"].input for run in (before, after)] == [3, 7]
    assert len(server.seen) == before.plan.calls


@pytest.mark.parametrize(
    "fields",
    [
        {"mcp_servers": [{"type": "url", "url": "https://tools.example", "name": "t"}]},
        {"tools": [{"type": "mcp", "server_url": "https://tools.example"}]},
        {"conversation": "conv_1"},
        {"fallbacks": [{"model": "claude-opus-4-8"}]},
        {"tools": [{"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-8"}]},
        {"tools": [{"type": "shell", "environment": {"type": "container_reference", "container_id": "cntr_1"}}]},
    ],
)
def test_rows_that_could_act_are_skipped_unless_allowed(fields):
    look_alike = [{"name": "mcp__files__read", "input_schema": {"type": "object"}}]
    sample = [*rows(1, tools=look_alike), Row("acts", "messages", request_body("q", **fields))]
    with serve() as server:
        run = send(sample, config_for(server))
        assert ({call.row.id for call in run.calls}, sum(run.skipped.values())) == ({"r0"}, 1)
        run = send(sample, config_for(server, allow_side_effects=True, max_usd=100))
        assert ({call.row.id for call in run.calls}, run.skipped) == ({"r0", "acts"}, {})


def test_a_refusing_route_stops_the_run_early_and_resumes_once_fixed():
    async def refuse(request, seen):
        if seen.route == "direct":
            return web.json_response(message())
        await asyncio.sleep(0.05)
        return web.json_response({"error": {"message": "invalid x-api-key for Ada Lovelace"}}, status=401)

    with serve(refuse) as server:
        with pytest.raises(CapkitError) as refusal:
            send(rows(200), config_for(server), "run")
        assert f"{server.url}/gateway/v1/messages" in str(refusal.value)
        assert 'HTTP 401 Unauthorized ("invalid x-api-key for …")' in str(refusal.value)
        assert len(server.seen) <= 20
        server.answer = at_the_limit
        run = send(rows(200), config_for(server), "run")
    assert (len(run.calls), sum(bool(call.error) for call in run.calls)) == (run.plan.calls, 0)
    assert sum(seen.route == "direct" for seen in server.seen) == run.plan.calls / 2


def test_one_refused_workload_does_not_stop_the_run():
    async def picky(request, seen):
        refused = seen.route == "gateway" and "top_k" in seen.body
        return web.Response(status=400) if refused else web.json_response(message())

    sample = [Row(f"r{n}", "messages", request_body("q", top_k=n), "odd") for n in range(30)]
    with serve(picky) as server:
        run = send([*sample, Row("last", "messages", request_body("q"), "plain")], config_for(server), repeat=False)
    assert (run.stopped, sum(bool(call.error) for call in run.calls)) == (None, 30)
