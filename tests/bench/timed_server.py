"""A Messages server for benchmarks, in a process of its own. It does next to no work, and its delays are known.

Under /instant it answers at once, under /slow after LATENCY_S, and under /stream it streams, reporting as its first
word how long it really waited before that word.
"""

import asyncio
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count

import orjson
from aiohttp import web

LATENCY_S = 0.2
TEXT = "the order left our depot on monday and should reach you within three working days"
WORDS = TEXT.split()
numbers = count()


def answer():
    number = next(numbers)
    return {
        "id": f"msg_{number:024d}",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-6",
        "content": [{"type": "text", "text": " ".join(random.choices(WORDS, k=80))}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 12,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 30_000,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
            "output_tokens": 90 + number % 17,
            "service_tier": "standard",
        },
    }


async def handle(request):
    while await request.content.readany():
        pass
    mode, received = request.match_info["mode"], time.perf_counter()
    if mode == "slow":
        await asyncio.sleep(LATENCY_S)
    if mode != "stream":
        return web.Response(body=orjson.dumps(answer()), content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)

    async def emit(kind, **fields):
        await response.write(b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields})))

    await emit("message_start", message=answer() | {"content": [], "stop_reason": None})
    await emit("content_block_start", index=0, content_block={"type": "text", "text": ""})
    await asyncio.sleep(LATENCY_S)
    await emit(
        "content_block_delta", index=0, delta={"type": "text_delta", "text": f"{time.perf_counter() - received}"}
    )
    for word in WORDS:
        await asyncio.sleep(0.01)
        await emit("content_block_delta", index=0, delta={"type": "text_delta", "text": f" {word}"})
    await emit("content_block_stop", index=0)
    await emit("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 20})
    await emit("message_stop")
    return response


async def main():
    app = web.Application()
    app.router.add_post("/{mode}/{rest:.*}", handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # ends with its parent


@contextmanager
def timed_server():
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


if __name__ == "__main__":
    asyncio.run(main())
