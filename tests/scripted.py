"""A loopback server whose every answer a test scripts, and the rows and configs to aim at it."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

from aiohttp import web
from json_lines import write_lines

from capkit.calls import Row
from capkit.config import Config, Replay, Route

MODEL = "claude-sonnet-4-6"
PREFIX = "Follow the house rules when you answer. " * 200
_ids = count()


def message(text="Fine.", **usage):
    return {
        "id": f"msg_{next(_ids)}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [{"type": "text", "text": text}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 10, **usage},
    }


def events(*texts):
    """A Messages stream, one piece of bytes for each event."""
    start = message() | {"content": [], "stop_reason": None}
    stream = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}} for t in texts),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]
    return [f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode() for event in stream]


async def streamed(request, pieces):
    """Answer with pieces of bytes; a number among them is a pause in seconds."""
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await (response.write(piece) if isinstance(piece, bytes) else asyncio.sleep(piece))
    return response


async def fine(request, seen):
    return web.json_response(message())


@contextmanager
def serve(answer=fine, ssl_context=None):
    """Serve `answer(request, seen)`. A request's route is the first segment of its path."""
    server = SimpleNamespace(seen=[], answer=answer, url=None)

    async def handle(request):
        raw = await request.read()
        seen = SimpleNamespace(
            route=request.path.split("/")[1], raw=raw, target=request.raw_path, headers=request.headers
        )
        seen.body = json.loads(raw) if raw.startswith(b"{") else {}
        seen.url, seen.began, seen.ended = str(request.url), time.monotonic(), None
        server.seen.append(seen)
        try:
            return await server.answer(request, seen)
        finally:
            seen.ended = time.monotonic()

    app = web.Application(client_max_size=2**27)
    app.router.add_route("*", "/{path:.*}", handle)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, shutdown_timeout=0.05, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start())
    server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def request_body(question, system=PREFIX, **fields):
    marked = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    turns = [{"role": "user", "content": question}]
    return {"model": MODEL, "max_tokens": 50, "system": marked, "messages": turns, **fields}


def rows(number, **fields):
    return [Row(f"r{index}", "messages", request_body(f"q{index}", **fields)) for index in range(number)]


def question(seen):
    return seen.body["messages"][-1]["content"]


def config_for(server, gateway=None, **settings):
    direct = Route("messages", f"{server.url}/direct")
    routed = Route(**{"api": "messages", "base_url": f"{server.url}/gateway", **(gateway or {})})
    return Config(routes={"direct": direct, "gateway": routed}, replay=Replay(**settings))


def write_inputs(folder, server, sample, more=""):
    """s.jsonl and capkit.toml, for tests that go through a notebook or another process."""
    write_lines(
        folder / "s.jsonl", ({"id": row.id, "workload": row.workload, "request": row.request} for row in sample)
    )
    routes = (
        f'[routes.{name}]\napi = "messages"\nbase_url = "{server.url}/{name}"\n' for name in ("direct", "gateway")
    )
    (folder / "capkit.toml").write_text("".join(routes) + more, encoding="utf-8")
