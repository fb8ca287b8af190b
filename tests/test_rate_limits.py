"""Limits, expired keys and outages lose no call, and accuse nobody."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web
from metered import Billing, Limited
from scripted import config_for, events, message, question, request_body, rows, serve, streamed, write_inputs

from capkit import CapkitError, evaluate, investigate, load_config, send
from capkit.calls import Row
from capkit.show import replay

QUICKLY = {"retry-after-ms": "1"}


@pytest.mark.parametrize(("routes", "count"), [(("direct", "gateway"), 500), (("gateway",), 150)])
def test_a_replay_slows_down_to_the_limit_and_loses_nothing(routes, count, tmp_path, capsys):
    async def steady(request, seen):
        answer = json.loads((await provider(request, seen)).body)
        return web.json_response(answer | {"usage": answer["usage"] | {"output_tokens": 10}})

    provider, limited = Billing(), Limited(steady, 0.3, routes)
    with serve(limited) as server:
        write_inputs(tmp_path, server, rows(count))
        found = investigate("s.jsonl", load_config(), "run")
    assert (len(found.calls), found.calls.error.count(), found.run.shortfall) == (found.run.plan.calls, 0, None)
    assert [finding for finding in found.findings if finding.severity != "info"] == []
    assert found.gaps.gap_usd["gateway"] == 0
    assert 0 < found.calls.rate_limited.sum() == limited.turned_away
    assert set(found.calls.attempts) == {1}
    assert all(f"`{route}`" in found.run.slowed for route in routes)
    assert "Slowing down" in capsys.readouterr().err


def test_an_eval_slows_down_too(tmp_path):
    async def fine(request, seen):
        return web.json_response(message(cache_read_input_tokens=0, cache_creation_input_tokens=0))

    limited = Limited(fine, 1, ("gateway",))
    tasks = [{"id": n, "model": "claude-sonnet-4-6", "prompt": f"Well, {n}?", "expected": "Fine."} for n in range(150)]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)), encoding="utf-8")
    with serve(limited) as server:
        write_inputs(tmp_path, server, [], "[rule]\nmargin_points = 5")
        evaluate(tasks="tasks.jsonl", config=load_config(), runs=1, run_dir="run")
    summary = json.loads(Path("run/summary.json").read_bytes())
    assert limited.turned_away
    assert (summary["findings"], summary["routes"]["gateway"]["decision"]) == ([], "migrate")


def test_the_wait_for_a_limit_is_no_part_of_a_timing():
    async def once(request, seen):
        if len(server.seen) == 1:
            return web.Response(status=429, headers={"retry-after": "0.3"})
        return web.json_response(message())

    with serve(once) as server:
        [waited] = [call for call in send(rows(1), config_for(server), repeat=False).calls if call.rate_limited]
    assert waited.total_s < server.seen[-1].ended - server.seen[0].began - 0.3


@pytest.mark.parametrize(
    ("status", "error", "headers"),
    [
        (401, "The token has expired.", {}),
        (403, "The token has expired.", {}),
        (429, "insufficient_quota", QUICKLY),
        (429, "Try tomorrow.", {"retry-after": "86400"}),
        (503, "Down.", QUICKLY),
        (500, "Down.", QUICKLY),
    ],
)
@pytest.mark.parametrize("rows_lost", [12, 40])
def test_calls_lost_to_a_key_a_quota_or_an_outage_accuse_nobody_and_are_sent_again(
    status, error, headers, rows_lost, tmp_path, monkeypatch
):
    async def fails_late(request, seen):
        if seen.route == "gateway" and sum(one.route == "gateway" for one in server.seen) > 20:
            await asyncio.sleep(0.005)
            return web.json_response({"error": {"message": error}}, status=status, headers=headers)
        return web.json_response(message())

    async def fine(request, seen):
        return web.json_response(message())

    with serve(fails_late) as server:
        write_inputs(tmp_path, server, rows(15 + rows_lost))
        if rows_lost == 40:
            with pytest.raises(CapkitError, match="is refusing its calls"):
                investigate("s.jsonl", load_config(), "run")
        else:
            found = investigate("s.jsonl", load_config(), "run")
            assert (found.run.stopped, found.calls.error.count()) == ("unavailable", 0)
            assert "errors_higher" not in {finding.code for finding in found.findings}
            monkeypatch.setattr(replay.page, "answer", lambda headline, *_, **__: shown.append(headline))
            shown = []
            replay.verdict(found)
            assert shown[0].startswith("This covers") and "12 of 64 calls are missing" in shown[0]
        server.answer = fine
        found = investigate("s.jsonl", load_config(), "run")
    assert (found.run.stopped, found.calls.error.count(), len(found.calls)) == (None, 0, found.run.plan.calls)


@pytest.mark.parametrize("concurrency", [1, 8])
def test_rows_that_a_working_route_fails_stay_as_evidence(concurrency):
    async def crashes(request, seen):
        if seen.route == "gateway" and question(seen).startswith("odd"):
            return web.Response(status=500, headers=QUICKLY)
        return web.json_response(message())

    sample = [*rows(2), *(Row(f"odd{n}", "messages", request_body(f"odd {n}")) for n in range(40))]
    with serve(crashes) as server:
        run = send(sample, config_for(server, concurrency=concurrency), repeat=False)
    assert (run.stopped, sum(bool(call.error) for call in run.calls)) == (None, 40)
    assert run.shortfall == "This covers 2 of 42 rows: 40 calls failed."


def test_a_limit_that_never_lifts_ends_the_run():
    async def closes(request, seen):
        return web.Response(status=429, headers=QUICKLY) if len(server.seen) > 4 else web.json_response(message())

    with serve(closes) as server, pytest.raises(CapkitError, match="HTTP 429"):
        send(rows(60), config_for(server, patience_s=0.05))


@pytest.mark.parametrize("failure", ["overloaded", "cut", "forbidden"])
def test_a_brief_outage_accuses_nobody(failure):
    async def blinks(request, seen):
        pieces = events("Fine.")
        if seen.route == "gateway" and 20 < sum(one.route == "gateway" for one in server.seen) <= 32:
            if failure == "forbidden":
                return web.Response(status=403)
            error = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
            pieces = [error] if failure == "overloaded" else pieces[:3]
        return await streamed(request, pieces)

    with serve(blinks) as server:
        runs = [send(rows(60, stream=True), config_for(server, concurrency=1), "run") for _ in range(2)]
    assert [(run.stopped, sum(bool(call.error) for call in run.calls)) for run in runs] == [
        ("unavailable", 0),
        (None, 0),
    ]


def test_where_errors_are_expected_an_expired_key_still_loses_no_call():
    async def expires(request, seen):
        return web.Response(status=401) if len(server.seen) > 6 else web.json_response(message())

    with serve(expires) as server:
        assert send(rows(20), config_for(server), "run", expect_errors=True).stopped == "unavailable"
        server.answer = Billing()
        run = send(rows(20), config_for(server), "run", expect_errors=True)
    assert (run.stopped, sum(bool(call.error) for call in run.calls)) == (None, 0)
