"""The commands and functions around a replay, on a small and a large one, each against the least that it could take."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import aiohttp
import orjson
from bench_replay import bodies
from json_lines import write_lines
from ports import reserved_port
from timed_server import timed_server
from timing import Result, best_s, run_measured

import capkit

CAPKIT = [sys.executable, "-m", "capkit"]
SIZES = (50, 2000)  # rows of 120 KB
RECORDED_CALLS = 1000
READ_JSON = "import json, sys\nfor name in sys.argv[1:]: [json.loads(line) for line in open(name, 'rb')]"
CONFIG = """
[sandbox]
faults = ["marker-stripped"]
pace = 0
[traffic]
calls_per_day = 4000
[rule]
margin_points = 10
"""


def command_s(*command):
    return min(run_measured(command)[0] for _ in range(2))


def around_a_replay(rows):
    """Every yardstick but the what-if's is a program that only reads the same sample with `json`."""
    write_lines("s.jsonl", bodies(rows))
    Path("capkit.toml").write_text(CONFIG, encoding="utf-8")
    config = capkit.load_config()
    found = capkit.investigate("s.jsonl", config, "replay")
    reading_s = command_s(sys.executable, "-c", READ_JSON, "s.jsonl")
    for command in (
        ("plan", "s.jsonl"),
        ("compare", "replay", "replay"),
        ("repro", "replay", "cache_not_delivered", "-o", "repro"),
    ):
        work = f"`capkit {command[0]}`, {rows:,} rows"
        yield Result(work, command_s(*CAPKIT, *command), reading_s, "s", "reading the sample with `json`")
    stored_s = best_s(lambda: capkit.investigate("s.jsonl", config, "replay"), repeats=2)
    what_if_s = best_s(lambda: found.what_if(calls_per_day=40_000))
    yield Result(f"`what_if`, {rows:,} rows", what_if_s, stored_s, "s", "analysing the stored run again")


async def posting_s(url, data):
    async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
        start = time.perf_counter()
        for _ in range(RECORDED_CALLS):
            async with session.post(f"{url}/v1/messages", data=data) as response:
                response.raise_for_status()
                await response.read()
        return time.perf_counter() - start


def wait_for(port):
    for _ in range(200):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)


def recording():
    with timed_server() as url:
        upstream, port = f"{url}/instant/direct", reserved_port()
        command = [*CAPKIT, "record", "--upstream", upstream, "-o", "log.jsonl", "--port", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as recorder:
            try:
                wait_for(port)
                (large,) = bodies(1)
                for size, body in (("200-byte", large | {"system": "Be brief."}), ("120 KB", large)):
                    times_ms = [
                        1000 * asyncio.run(posting_s(address, orjson.dumps(body))) / RECORDED_CALLS
                        for address in (f"http://127.0.0.1:{port}", upstream)
                    ]
                    yield Result(f"One {size} call through `capkit record`", *times_ms, "ms", "the call without it")
            finally:
                recorder.terminate()


def measure() -> Iterator[Result]:
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            yield from around_a_replay(rows)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield from recording()
