"""The sender and the replay notebook, against the official SDK and against a notebook that does nothing."""

import asyncio
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import nbformat
import numpy as np
import orjson
from metered import Billing, Limited
from scripted import config_for, request_body, rows, serve
from timed_server import LATENCY_S, WORDS, timed_server
from timing import Result, best_s, run_measured

from capkit import load_config, read_sample, send
from capkit.calls import Row
from capkit.notebook import STARTER

CONCURRENCY = 32
PREFIX_BYTES = 120_000
STACK = """
import deepdiff, numpy, pandas, scipy.special
import matplotlib.pyplot as plt
plt.plot([1, 2, 3])
"""


def prose(size_bytes, seed):
    chance = random.Random(seed)
    lines = (" ".join(chance.choices(WORDS, k=14)) + '. "Why?"\n' for _ in range(size_bytes // 70))
    return "".join(lines)[:size_bytes]


def marked(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def bodies(count, shape="shared prefix", **fields):
    """Requests of about 120 KB each."""
    system = prose(PREFIX_BYTES, 0)
    turns = [{"role": ("user", "assistant")[n % 2], "content": prose(600, n)} for n in range(200)]
    for number in range(count):
        question = [{"role": "user", "content": f"Where is order {number}?"}]
        prompt = {
            "shared prefix": {"system": marked(system), "messages": question},
            "all-different prefixes": {"system": marked(f"{number} {system}"[:PREFIX_BYTES]), "messages": question},
            "200-turn conversations": {"system": marked(system[:6000]), "messages": turns + question},
        }[shape]
        yield {"model": "claude-sonnet-4-6", "max_tokens": 200, **prompt, **fields}


def write_inputs(folder, url, requests):
    with open(folder / "s.jsonl", "wb") as file:
        file.writelines(orjson.dumps(body) + b"\n" for body in requests)
    routes = "".join(
        f'[routes.{name}]\napi = "messages"\nbase_url = "{url}/{name}"\n' for name in ("direct", "gateway")
    )
    settings = f"[replay]\nconcurrency = {CONCURRENCY}\nmax_usd = 1e6\n[traffic]\ncalls_per_day = 4000\n"
    (folder / "capkit.toml").write_text(routes + settings, encoding="utf-8")


def papermill(notebook, folder, *parameters):
    return run_measured([sys.executable, "-m", "papermill", notebook, "out.ipynb", *parameters], cwd=folder)


def notebook_run(folder, url, requests, repeats=1):
    """Seconds, peak MB, calls, and the bytes of the run folder and of the sample."""
    write_inputs(folder, f"{url}/instant", requests)
    timings = []
    for _ in range(repeats):
        shutil.rmtree(folder / "run", ignore_errors=True)
        notebook = STARTER / "notebooks" / "replay.ipynb"
        timings.append(papermill(notebook, folder, "-p", "sample", "s.jsonl", "-p", "run_dir", "run"))
    routes = orjson.loads((folder / "run" / "summary.json").read_bytes())["routes"].values()
    assert not any(route["errors"] for route in routes)
    stored_bytes = sum(path.stat().st_size for path in (folder / "run").iterdir())
    return *min(timings), sum(route["calls"] for route in routes), stored_bytes


def sdk_s(url, requests):
    async def gather():
        slots = asyncio.Semaphore(CONCURRENCY)
        async with anthropic.AsyncAnthropic(base_url=f"{url}/instant", api_key="none") as client:

            async def call(body):
                async with slots:
                    return await client.messages.create(**body)

            await asyncio.gather(*map(call, requests))

    return best_s(lambda: asyncio.run(gather()), repeats=2)


def one_more_call(folder, url, shape, small, large, at_most):
    (few_s, _, few, _), (many_s, _, many, _) = (notebook_run(folder, url, bodies(n, shape), 2) for n in (small, large))
    sdk = [sdk_s(url, list(bodies(count, shape))) for count in (small, large)]
    ours_ms, theirs_ms = 1e3 * (many_s - few_s) / (many - few), 1e3 * (sdk[1] - sdk[0]) / (large - small)
    return Result(f"One more call through replay.ipynb: {shape}", ours_ms, theirs_ms, "ms", "the SDK's call", at_most)


def sent(folder, url, requests):
    write_inputs(folder, url, requests)
    shutil.rmtree(folder / "run", ignore_errors=True)
    config, sample = load_config(folder / "capkit.toml"), read_sample(folder / "s.jsonl")
    start = time.perf_counter()
    return send(sample, config, folder / "run"), time.perf_counter() - start


def under_a_rate_limit(folder):
    """50 requests and 40,000 input tokens a minute, with a minute lasting half a second."""
    tasks = [Row(f"t{n}", "messages", request_body(f"q{n}", system="Be brief.")) for n in range(500)]
    for work, sample, options in (
        ("A replay of 500 rows", rows(500), {}),
        ("An eval of 500 tasks", tasks, {"runs": 3}),
    ):
        limited = Limited(Billing(), minute_s=0.5)
        with serve(limited) as server:
            send(sample, config_for(server, max_usd=1e6), folder / work, **options)
        took_s = server.seen[-1].ended - server.seen[0].began
        yield Result(f"{work} under a rate limit", took_s, limited.least_s, "s", "the least that it allows", 1.2)


def measure():
    with tempfile.TemporaryDirectory() as name, timed_server() as url:
        folder = Path(name)
        yield one_more_call(folder, url, "shared prefix", 200, 4000, 0.5)
        yield one_more_call(folder, url, "all-different prefixes", 200, 2000, None)
        yield one_more_call(folder, url, "200-turn conversations", 100, 1000, 0.5)
        yield from under_a_rate_limit(folder)

        sent(folder, f"{url}/instant", bodies(1))  # loads the price list, which is no part of sending
        run, took_s = sent(folder, f"{url}/slow", bodies(500))
        rounds = 1 + -(-(len(run.calls) - 2) // CONCURRENCY)  # each route's first call goes alone
        yield Result(
            "Send 500 requests on two routes, 200 ms latency",
            took_s,
            rounds * LATENCY_S,
            "s",
            "the least possible",
            1.15,
        )

        run, _ = sent(folder, f"{url}/stream", bodies(500, stream=True))
        errors_s = [abs(call.ttft_s - float(call.body["content"][0]["text"].split()[0])) for call in run.calls]
        yield Result(
            "Error in time to first token, 95th percentile", 1e3 * np.percentile(errors_s, 95), 5, "ms", "the limit", 1
        )

        empty = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(STACK)])
        empty.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(empty, folder / "stack.ipynb")
        stack_s = min(papermill("stack.ipynb", folder)[0] for _ in range(3))
        ours_s = notebook_run(folder, url, bodies(500), 3)[0]
        yield Result("replay.ipynb, 500 requests", ours_s, stack_s, "s", "a notebook that imports and plots", 2)

        small_s = notebook_run(folder, url, bodies(5000))[0]
        large_s, peak_mb, calls, stored_bytes = notebook_run(folder, url, bodies(50_000))
        yield Result("replay.ipynb, 50,000 requests", large_s, small_s, "s", "5,000 requests", 10)
        yield Result("Its peak memory", peak_mb, 1000, "MB", "the limit", 1)
        yield Result("Its run folder", stored_bytes / 1e6, calls * PREFIX_BYTES / 1e6, "MB", "sent", 0.1)
