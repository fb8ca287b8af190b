"""`capkit sample` on 1 GB logs, against a program that only parses their lines with orjson. Both in CPU time."""

import gzip
import random
import resource
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import orjson
from timing import Result, run_measured

LOG_BYTES = 10**9
PAYLOADS = Path(__file__).parents[1] / "fixtures" / "logs" / "litellm_payloads.jsonl.gz"
ONLY_PARSE = "import sys, orjson\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line)"
TEXT = "the order task risk of a customer's refund, key policy: account and to is shipped within 30 days. We"
WORDS = TEXT.split()


def prose(rng, size_bytes):
    return "\n\n".join(" ".join(rng.choices(WORDS, k=90)) for _ in range(size_bytes // 500))


def conversations(system_bytes):
    """Four workloads of six-turn conversations with an address in each. One has the time in its system prompt."""
    rng = random.Random(0)
    systems = [f"{name} {name} desk. " * 30 + prose(rng, system_bytes) for name in ("help", "sales", "legal", "ops")]
    for number in count():
        system, messages = systems[number % 4], []
        for turn in range(6):
            time_s = 1.8e9 + number * 6 + turn
            stamp = f"It is {datetime.fromtimestamp(time_s, UTC)}. " if number % 4 == 3 else ""
            question = f"I am user{number}@shop.example, question {turn}. " + " ".join(rng.choices(WORDS, k=30))
            messages = [*messages, {"role": "user", "content": question}]
            yield time_s, [{"type": "text", "text": stamp + system, "cache_control": {"type": "ephemeral"}}], messages
            messages = [*messages, {"role": "assistant", "content": " ".join(rng.choices(WORDS, k=60))}]


def own_log(system_bytes):
    usage = {"input_tokens": 40, "cache_read_input_tokens": system_bytes // 4, "output_tokens": 80}
    for time_s, system, messages in conversations(system_bytes):
        answer = {"type": "message", "content": [{"type": "text", "text": "It ships today. " * 20}], "usage": usage}
        request = {"model": "claude-sonnet-4-6", "max_tokens": 500, "system": system, "messages": messages}
        yield {"timestamp": time_s, "request": request, "response": answer}


def litellm_log(system_bytes):
    payload = orjson.loads(gzip.decompress(PAYLOADS.read_bytes()).splitlines()[1]) | {"request_tags": []}
    for time_s, system, messages in conversations(system_bytes):
        yield payload | {"startTime": time_s, "messages": [{"role": "system", "content": system}, *messages]}


def documents_log(document_bytes):
    """The most work for redaction: no two rows share a paragraph, and each has a user id to look for in all of them."""
    document = prose(random.Random(1), document_bytes)
    for number, entry in enumerate(own_log(1_000)):
        question = {"role": "user", "content": document.replace("\n\n", f" [{number}]\n\n")}
        entry["request"] |= {"messages": [question], "metadata": {"user_id": f"cust-{number:06}"}}
        yield entry


TARGET = 5  # for lines of 8 KB or more, with the trace
LOGS = {
    "a LiteLLM log, 8 KB system prompts": (lambda: litellm_log(8_000), TARGET),
    "an application's log, 120 KB system prompts": (lambda: own_log(120_000), TARGET),
    "an application's log, 8 KB system prompts": (lambda: own_log(8_000), TARGET),
    "an application's log, 1 KB system prompts": (lambda: own_log(1_000), None),
    "an application's log, a new 30 KB document in each call": (lambda: documents_log(30_000), TARGET),
}


def write_log(path, entries, size_bytes):
    with path.open("wb") as file:
        while file.tell() < size_bytes:
            file.write(orjson.dumps(next(entries), option=orjson.OPT_APPEND_NEWLINE))


def cpu_s_and_peak_mb(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, peak_mb = run_measured(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak_mb


def measure() -> Iterator[Result]:
    for name, (entries, target) in LOGS.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log.jsonl"
            write_log(log, entries(), LOG_BYTES)
            sample = [sys.executable, "-m", "capkit", "sample", log, "-o", Path(folder) / "s.jsonl"]
            parse_s, _ = min(cpu_s_and_peak_mb([sys.executable, "-c", ONLY_PARSE, log]) for _ in range(2))
            sample_s, peak_mb = min(cpu_s_and_peak_mb(sample) for _ in range(2))
        yield Result(f"Sample 1 GB: {name}", sample_s, parse_s, "s", "parsing its lines with orjson", target)
        yield Result(f"Sample 1 GB: {name}, peak memory", peak_mb, 500, "MB", "the limit", 1)
