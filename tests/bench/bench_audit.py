"""`capkit audit` beside cacheeconomics and cachemiss, as CPU time of the whole command.

The two are installed into an environment of their own, and run with no network and an empty home folder.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import orjson
from bench_sample import cpu_s_and_peak_mb, prose
from timing import Result

RIVALS = ("cacheeconomics==0.2.1", "cachemiss==0.2.0")
MODEL = "claude-sonnet-4-6"
START_S, DAY_S = 1_780_000_000, 86_400
AUDIT = [sys.executable, "-m", "capkit", "audit"]


def iso(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def usage(plain, read, written):
    split = {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0}
    counts = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return counts | {"cache_creation": split, "output_tokens": 80}


def calls_with_prompts(calls, system_bytes):
    """A day of four-turn conversations in four workloads. One has the time in its prompt, and one has no marker."""
    rng = random.Random(0)
    systems = {name: f"The {name} desk. {prose(rng, system_bytes)}" for name in ("help", "sales", "legal", "ops")}
    for number in range(calls // 4):
        name, messages = list(systems)[number % 4], []
        for turn in range(4):
            time_s = START_S + DAY_S * (4 * number + turn) / calls
            system = {"type": "text", "text": f"It is {iso(time_s)}. " * (name == "ops") + systems[name]}
            marker = {} if name == "legal" else {"cache_control": {"type": "ephemeral"}}
            messages = [*messages, {"role": "user", "content": f"Order {number}, question {turn}: when does it ship?"}]
            head, tail = 2000, 12 * len(messages)  # a short text stands for as many tokens, which spares the disk
            read = head * (name in ("help", "sales") and (number > 3 or turn > 0))
            counts = usage(tail, read, head - read) if marker else usage(head + tail, 0, 0)
            request = {"model": MODEL, "max_tokens": 500, "system": [system | marker], "messages": messages}
            answer = {"id": f"msg_{number:012}{turn}", "type": "message", "model": MODEL, "usage": counts}
            yield {"timestamp": iso(time_s), "workload": name, "request": request, "response": answer}
            messages = [*messages, {"role": "assistant", "content": "It ships today, and arrives within the week."}]


def session(number, turns=100):
    """An agent's transcript. One pause in twenty outlasts the cache, and one turn in fifty rebuilds it."""
    rng, stored, shared = random.Random(number), 0, 12_000
    time_s = START_S + rng.uniform(0, 30 * DAY_S)
    for turn in range(turns):
        pause_s = rng.uniform(400, 3000) if rng.random() < 0.05 else rng.uniform(2, 60)
        read = 0 if not turn or pause_s > 300 else shared if rng.random() < 0.02 else stored
        time_s, stored = time_s + pause_s, (stored or shared) + rng.randrange(200, 2000)
        name = f"{number:012}{turn:04}"
        message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": MODEL}
        message |= {"content": [{"type": "text", "text": "Done."}], "usage": usage(3, read, stored - read)}
        fields = {"isSidechain": False, "userType": "external", "cwd": "/home/project", "gitBranch": "main"}
        fields |= {"sessionId": f"session-{number}", "version": "2.0.46", "timestamp": iso(time_s)}
        result = {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": "All tests passed. " * 20}
        yield fields | {"type": "user", "uuid": f"{name}-0", "message": {"role": "user", "content": [result]}}
        yield fields | {"type": "assistant", "uuid": f"{name}-1", "requestId": f"req_{name}", "message": message}


def write_log(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries)
    return path


def write_transcripts(folder, calls):
    for number in range(calls // 100):
        write_log(folder / "-home-project" / f"session-{number}.jsonl", session(number))
    return folder


def install_rivals(folder):
    """Return the start of a command that runs one of them."""
    subprocess.run([sys.executable, "-m", "venv", folder / "rivals"], check=True)
    programs = folder / "rivals" / "bin"
    subprocess.run([programs / "python", "-m", "pip", "install", "--quiet", *RIVALS], check=True, capture_output=True)
    (folder / "home").mkdir()
    offline = ["unshare", "-rn"] if shutil.which("unshare") else []  # neither opens a socket in any case
    return [*offline, "env", "-i", f"HOME={folder / 'home'}", f"PATH={programs}{os.pathsep}{os.defpath}"]


def cpu_s(command):
    return min(cpu_s_and_peak_mb(command)[0] for _ in range(2))


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rival = install_rivals(folder)
        log = write_log(folder / "log.jsonl", calls_with_prompts(20_000, 8_000))
        (key := folder / "key").write_text("0123456789abcdef" * 4, encoding="ascii")
        key.chmod(0o600)
        options = ["--from", "bodies", "--key-file", key, "--target-id", "anthropic/direct", "--allow-unreconciled"]
        theirs_s = cpu_s([*rival, "cacheeconomics", "analyze", log, *options])
        yield Result("Audit 20,000 calls with 8 KB prompts", cpu_s([*AUDIT, log]), theirs_s, "s", "cacheeconomics", 0.5)

        transcripts = write_transcripts(folder / "projects", 200_000)
        theirs_s = cpu_s([*rival, "cachemiss", "--root", transcripts, "--since", "all"])
        yield Result("Audit 200,000 transcript calls", cpu_s([*AUDIT, transcripts]), theirs_s, "s", "cachemiss", 0.5)

        for kind, large in (
            ("transcript calls", write_transcripts(transcripts, 1_000_000)),
            ("calls with prompts", write_log(log, calls_with_prompts(1_000_000, 500))),
        ):
            _, peak_mb = cpu_s_and_peak_mb([*AUDIT, large])
            yield Result(f"Peak memory to audit a million {kind}", peak_mb, 1000, "MB", "the limit", 1)
