"""Broken routes, processes and disks: each ends in a correct result or a clear error, with no paid call lost."""

import asyncio
import errno
import gzip
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import pytest
from aiohttp import web
from msgspec.structs import replace
from scripted import config_for, events, message, question, rows, serve, streamed, write_inputs

from capkit import CapkitError, investigate, load_config, load_run, send
from capkit.replay import wire
from capkit.replay.refusals import retry_after_s
from capkit.runs import Call, folder

SCRIPT = "from capkit import load_config, read_sample, send; send(read_sample('s.jsonl'), load_config(), 'run')"


def reply(**fields):
    async def answer(request):
        return web.Response(**fields)

    return answer


def stream_of(pieces):
    return lambda request: streamed(request, pieces)


async def cut(request):
    response = await streamed(request, [*events("a", "b")[:3], 0.02])
    request.transport.abort()
    return response


async def endless(request):
    return await streamed(request, [*events("a")[:2], *[b": ping\n\n", 0.01] * 1000])


OVERLOADED = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
FAULTS = {
    "an HTML error page": (reply(status=502, text="<html>Bad gateway</html>"), "http_502"),
    "an HTML page under a 200": (reply(text="<html>Sign in</html>"), "invalid_json"),
    "JSON cut short": (reply(text=json.dumps(message())[:-9]), "invalid_json"),
    "an empty body": (reply(text=""), "invalid_json"),
    "invalid UTF-8": (reply(body=json.dumps(message("X")).encode().replace(b"X", b"\xff")), "invalid_utf8"),
    "an error under a 200": (reply(text='{"error": {"message": "no"}}'), "error_in_body"),
    "other JSON": (reply(text='{"status": "ok"}'), "not_an_answer"),
    "only a receipt": (reply(text='{"object": "response", "status": "queued", "output": []}'), "not_an_answer"),
    "endless nesting": (reply(text='{"content":' + "[" * 500 + "]" * 500 + "}"), "too_deep"),
    "an error in a stream": (stream_of([*events("a")[:3], OVERLOADED]), "stream_error"),
    "a stream with no ending": (stream_of(events("a")[:3]), "stream_truncated"),
    "a reset midway": (cut, "stream_truncated"),
    "a stalled stream": (stream_of([*events("a")[:3], 10]), "timeout"),
    "an endless stream": (endless, "timeout"),
    "an oversized body": (reply(body=b" " * 2**21), "too_large"),
    "a gzip bomb": (reply(body=gzip.compress(b" " * 2**24), headers={"content-encoding": "gzip"}), "too_large"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_answer_is_an_error_and_never_one_of_a_pair(fault, monkeypatch):
    monkeypatch.setattr(wire, "MAX_RESPONSE_BYTES", 2**20)
    bad, error = FAULTS[fault]

    async def answer(request, seen):
        return await (
            bad(request) if (seen.route, question(seen)) == ("gateway", "q1") else streamed(request, events("a"))
        )

    with serve(answer) as server:
        run = send(rows(3, stream=True), config_for(server, retries=0, timeout_s=1.5, stall_s=1), repeat=False)
    assert [(call.row.id, call.error) for call in run.calls if call.error] == [("r1", error)]
    assert [routed.row.id for _, routed in run.pairs("gateway")] == ["r0", "r2"]
    assert load_run(run.path).calls == run.calls


def test_a_character_split_between_chunks_survives():
    whole = b"".join(events("naïve 🙂"))
    middle = whole.index("🙂".encode()) + 2

    with serve(lambda request, seen: streamed(request, [whole[:middle], 0.02, whole[middle:]])) as server:
        run = send(rows(1, stream=True), config_for(server))
    assert {(call.error, call.body["content"][0]["text"]) for call in run.calls} == {(None, "naïve 🙂")}
    assert all(call.ttft_s >= 0.02 for call in run.calls)


def test_a_storm_is_ridden_out():
    chance = random.Random(1)

    async def storm(request, seen):
        status = chance.choice([200, 200, 429, 529, 503])
        return web.json_response(message(), status=status, headers={"retry-after-ms": "1"})

    with serve(storm) as server:
        run = send(rows(40), config_for(server, retries=20))
    assert not any(call.error for call in run.calls)
    assert sum(call.attempts + call.rate_limited for call in run.calls) == len(server.seen) > 1.5 * len(run.calls)


def test_a_reset_before_any_answer_is_retried():
    async def answer(request, seen):
        if len(server.seen) == 1:
            request.transport.abort()
        return web.json_response(message())

    with serve(answer) as server:
        run = send(rows(1), config_for(server), repeat=False)
    assert sorted((call.attempts, call.error) for call in run.calls) == [(1, None), (2, None)]


@pytest.mark.parametrize(
    ("status", "headers", "wait_s"),
    [
        (429, {"retry-after": "7"}, 7),
        (429, {"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        (429, {"retry-after": "3600"}, None),
        (529, {"x-should-retry": "false"}, None),
        (400, {}, None),
        (400, {"x-should-retry": "true", "retry-after": "1"}, 1),
        (503, {"retry-after": "soon"}, pytest.approx(0.44, abs=0.07)),
        (503, {"retry-after": formatdate(0, usegmt=True)}, pytest.approx(0.44, abs=0.07)),
        (429, {"retry-after": "0"}, pytest.approx(0.44, abs=0.07)),
    ],
)
def test_retries_follow_the_headers(status, headers, wait_s):
    call = Call(row=rows(1)[0], route="r", api="messages", status=status, error=f"http_{status}", headers=headers)
    assert retry_after_s(call, 1) == wait_s


def test_a_route_that_is_down_stops_the_run_before_the_other_spends_much():
    with socket.socket() as closed, serve() as server:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(CapkitError, match=rf"{url}/v1/messages.*connection was refused"):
            send(rows(200), config_for(server, {"base_url": url}))
    assert len(server.seen) <= 10


def test_an_outage_midway_stops_the_run_and_its_calls_are_sent_again():
    async def answer(request, seen):
        down = seen.route == "gateway" and 20 < len(server.seen) < 100
        return web.json_response(message(), status=402 if down else 200)

    with serve(answer) as server:
        with pytest.raises(CapkitError, match="HTTP 402"):
            send(rows(100), config_for(server), "run")
        server.seen += server.seen * 2
        assert not any(call.error for call in send(rows(100), config_for(server), "run").calls)


def test_a_finished_run_sends_nothing_and_a_changed_one_is_refused():
    with serve() as server:
        run = send(rows(6), config_for(server))
        assert send(rows(6), config_for(server)).path == run.path
        assert send(rows(6), config_for(server, concurrency=2), run.path).calls == run.calls
        with pytest.raises(CapkitError, match="the sample changed"):
            send(rows(7), config_for(server), run.path)
        with pytest.raises(CapkitError, match="route `gateway` changed"):
            send(rows(6), config_for(server, {"headers": {"x-lax": "true"}}), run.path)
        assert send(rows(6), replace(config_for(server), routes={}), run.path).calls == run.calls
    assert len(server.seen) == len(run.calls)


def test_a_torn_last_line_costs_one_call_with_the_same_tag():
    with serve() as server:
        run = send(rows(6), config_for(server), "run")
        for name in ("calls.jsonl", "journal.jsonl"):
            os.truncate(run.path / name, (run.path / name).stat().st_size - 5)
        assert load_run("run").stopped == "interrupted"
        send(rows(6), config_for(server), "run")
    assert len(server.seen) == len(load_run("run").calls) + 1 == run.plan.calls + 1
    assert server.seen[-1].raw in {seen.raw for seen in server.seen[:-1]}


def test_a_full_disk_stops_the_sending_and_the_run_resumes(monkeypatch):
    append = folder.Appender.append

    def fill_up(self, data):
        if len(server.seen) < 20:
            return append(self, data)
        append(self, data[:7])
        raise OSError(errno.ENOSPC, "No space left on device")

    with serve() as server:
        with monkeypatch.context() as patch, pytest.raises(CapkitError, match=r'No space left.*run_dir="run"'):
            patch.setattr(folder.Appender, "append", fill_up)
            send(rows(40), config_for(server, concurrency=4), "run")
        run = send(rows(40), config_for(server, concurrency=4), "run")
    assert run.plan.calls == len(load_run("run").calls) >= len(server.seen) - 4
    assert all(run.sent(call)["messages"] == call.row.request["messages"] for call in run.calls)


async def slow(request, seen):
    await asyncio.sleep(0.03)
    return web.json_response(message())


def started(server, calls):
    """Start a replay in another process, and wait until the server has seen `calls` calls."""
    # A background job inherits an ignored SIGINT.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{SCRIPT}"
    process = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
    while len(server.seen) < calls:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    return process


def test_after_kill_9_only_the_calls_in_flight_are_repeated(tmp_path):
    with serve(slow) as server:
        write_inputs(tmp_path, server, rows(60), "[replay]\nconcurrency = 4")
        moments = sorted(random.Random(9).sample(range(1, 110), 3))
        for calls in moments:
            process = started(server, calls)
            process.kill()
            process.communicate()
        run = send(rows(60), config_for(server), "run")
    assert run.stopped is None
    assert 0 < len(server.seen) - run.plan.calls <= 4 * len(moments)
    # Calls that were cut off may have been billed, so they count.
    assert run.spent_usd >= len(server.seen) * (100 * 3 + 10 * 15) / 1e6


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_an_interrupt_keeps_the_calls_in_flight_and_a_second_process_is_refused(tmp_path):
    with serve(slow) as server:
        write_inputs(tmp_path, server, rows(300), "[replay]\nconcurrency = 4")
        process = started(server, 10)
        with pytest.raises(CapkitError, match="in use by another process"):
            send(rows(300), config_for(server), "run")
        process.send_signal(signal.SIGINT)
        assert "make the same call with `run_dir=" in process.communicate()[1]
        assert len(load_run("run").calls) == len(server.seen) < 600
        run = send(rows(300), config_for(server, concurrency=64), "run")
    assert Counter(call.resume for call in run.calls).keys() == {0, 1}
    assert len(server.seen) == run.plan.calls


@pytest.mark.parametrize(("found", "remedy"), [(2, "Upgrade capkit"), ("1", "without quotes")])
def test_another_format_is_refused(found, remedy):
    Path("run").mkdir()
    Path("run/plan.json").write_text(json.dumps({"format": found}), encoding="utf-8")
    with pytest.raises(CapkitError, match=remedy):
        load_run("run")


def test_a_stored_run_of_format_1_opens_and_is_still_the_same_run():
    shutil.copytree(Path(__file__).parent / "fixtures/format-1/replay", ".", dirs_exist_ok=True)
    found = investigate("s.jsonl", load_config("routes.toml"), "run")
    assert (found.run.stopped, found.run.starts, len(found.run.calls)) == (None, 1, 8)
    assert {call.body["content"][0]["text"] for call in found.run.calls} == {"Fine."}
    assert found.run.spent_usd == pytest.approx(8 * (100 * 3 + 10 * 15) / 1e6)
    assert load_run("run").rows == found.run.rows
