"""The cache model against a naive provider that shares no code with it, and the trace that the model plays."""

import random
import stat
import sys
from itertools import combinations
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from json_lines import write_lines
from msgspec.structs import replace
from simulated import days, gateways
from simulated.days import call, every, log_of
from simulated.provider import CLAUDE, NEWER_GPT, OLDER_GPT, Provider
from simulated.requests import chat_request, marked, request, text
from summaries import draw_sample

from capkit import CapkitError
from capkit import trace as tracing
from capkit.apis.models import model_facts
from capkit.cache import model as cache_model
from capkit.cache.model import Behaviour, Cache, Play
from capkit.logs.tracing import trace_logs
from capkit.trace import read_trace, trace_beside, write_trace

BEHAVIOURS = {
    "faithful": (gateways.faithful, Behaviour()),
    "stripped": (gateways.strips_markers, Behaviour(markers=("dropped",) * 5)),
    "no hour": (gateways.drops_the_hour, Behaviour(markers=("short",) * 5)),
    "head only": (gateways.strips_message_markers, Behaviour(markers=("kept", "kept", "dropped", "kept", "kept"))),
}


class Refreshing(Provider):
    """A read restarts every live entry in its look-back, as capkit assumes, and not only the longest."""

    def _read_and_write(self, tried, stored, min_tokens):
        for prefix in tried:
            used_s, ttl_s = self.entries.get(prefix.key, (0, 0))
            if self.clock() - used_s < ttl_s:
                self.entries[prefix.key] = (self.clock(), ttl_s)
        return super()._read_and_write(tried, stored, min_tokens)


def random_calls(rng, model):
    """Conversations that grow, branch and are sent again, with pauses on both sides of each lifetime."""
    ttl = rng.choice([None, "1h"])
    histories = [[text(rng.choice([256, 1024, 1536]), f"System {number}. ")] for number in range(2)]
    calls, time_s = [], 0
    for number in range(30):
        history = rng.choice(histories[-6:] if rng.random() < 0.8 else histories)
        if len(history) == 1 or rng.random() < 0.8:
            added = rng.choice([2, 2, 2, 18, 20, 22]) - (len(history) == 1)  # about the look-back
            history = history + [text(128, f"Turn {number}.{place}. ") for place in range(added)]
            histories.append(history)
        time_s += rng.choice([1, 60, 60, 60, 299, 300, 1799, 1800, 3600])
        calls.append(call(time_s, body_of(history, model, ttl, marks_head=rng.random() < 0.7)))
    return calls


def body_of(history, model, ttl, marks_head):
    system, *said = history
    messages = [{"role": ("user", "assistant")[place % 2], "content": words} for place, words in enumerate(said)]
    if model != CLAUDE:
        return {"model": model, "messages": [{"role": "system", "content": system}, *messages]}
    messages[-1]["content"] = [marked(said[-1], ttl)]
    return {"model": model, "system": [marked(system, ttl)] if marks_head else system, "messages": messages}


def traced(log, folder):
    return trace_logs(write_lines(folder / "log.jsonl", log)).trace


def assert_plays_as_the_provider_does(folder, seed, model, gateway, behaviour, caches):
    rng, clock = random.Random(seed), SimpleNamespace(now_s=0)
    provider, log, dealt = Refreshing(clock=lambda: clock.now_s), [], []
    for line in random_calls(rng, model):
        clock.now_s = line["timestamp"]
        dealt.append(rng.randrange(caches))
        log.append(line | {"response": gateway(line["request"], lambda body: provider(body, dealt[-1]))})
    trace = traced(log, folder)
    rule = replace(model_facts(model), ttl_s=300) if model == OLDER_GPT else model_facts(model)
    trace = replace(trace, rules=[rule] * len(trace.groups), tokens=trace.size_bytes / 4)
    play = Play(trace, [behaviour] * len(trace.groups))
    read = play.tokens(Cache(play, np.array(dealt), np.zeros(len(log))).hits())
    assert read.tolist() == trace.calls["cache_read_tokens"].tolist(), seed
    if model != OLDER_GPT:
        assert (play.tokens(play.longest()) - read).tolist() == trace.calls["cache_write_tokens"].tolist(), seed
    if model == CLAUDE:
        long = np.maximum(play.tokens(play.longest(play.long)) - read, 0)
        assert long.tolist() == trace.calls["long_write_tokens"].tolist(), seed


@pytest.mark.parametrize("caches", [1, 3])
@pytest.mark.parametrize(
    ("model", "name"), [*((CLAUDE, name) for name in BEHAVIOURS), (OLDER_GPT, "faithful"), (NEWER_GPT, "faithful")]
)
def test_every_call_reads_and_writes_what_the_provider_says(tmp_path, monkeypatch, model, name, caches):
    monkeypatch.setattr(cache_model, "_BATCH", 25)
    for seed in range(5):
        assert_plays_as_the_provider_does(tmp_path, seed, model, *BEHAVIOURS[name], caches)


def assert_same(one, other):
    assert (one.groups, one.changes, one.calls.tobytes()) == (other.groups, other.changes, other.calls.tobytes())
    for name in ("parent", "size_bytes", "position", "repaired"):
        assert getattr(one, name).tolist() == getattr(other, name).tolist()


@pytest.mark.parametrize("model", [CLAUDE, OLDER_GPT])
@pytest.mark.parametrize("seed", range(3))
def test_a_stored_trace_comes_back_the_same_and_its_tree_holds_each_prompts_size(tmp_path, model, seed):
    trace = traced(log_of(random_calls(random.Random(seed), model)), tmp_path)
    write_trace(trace, tmp_path / "t.npz")
    assert_same(read_trace(tmp_path / "t.npz"), trace)
    assert (trace.size_bytes[trace.calls["end"]] == 4 * trace.calls["input_tokens"]).all()
    assert (trace.parent[1:] < np.arange(1, len(trace.parent))).all()


def test_a_trace_stored_without_repairs_and_with_another_field_opens(tmp_path):
    trace = traced(log_of(days.agent(2)), tmp_path)
    header = msgspec.json.encode({"format": 1, "groups": trace.groups, "changes": trace.changes})
    arrays = {name: getattr(trace, name) for name in ("calls", "parent", "size_bytes", "position")}
    fields, names = trace.calls.dtype.descr, list(trace.calls.dtype.names)
    arrays["calls"] = np.zeros(len(trace.calls), [*fields[:17], ("change", "i4"), *fields[17:]])
    arrays["calls"][names] = trace.calls
    np.savez(tmp_path / "t.npz", header=np.frombuffer(header, np.uint8), **arrays)
    assert_same(read_trace(tmp_path / "t.npz"), trace)


def shared_bytes_by_pair(trace):
    """The size of the longest prefix that each two calls have in common."""

    def prefixes(end):
        return {end} | prefixes(trace.parent[end]) if end else {0}

    chains = [prefixes(end) for end in trace.calls["end"]]
    return [trace.size_bytes[max(one & other)] for one, other in combinations(chains, 2)]


@pytest.mark.parametrize("model", [CLAUDE, OLDER_GPT])
def test_forgetting_prefixes_to_bound_memory_changes_no_prefix(tmp_path, monkeypatch, model):
    log = log_of(random_calls(random.Random(0), model))
    whole = traced(log, tmp_path)
    monkeypatch.setattr(tracing, "_REMEMBERED_PREFIXES", 10)
    forgetful = traced(log, tmp_path)
    assert shared_bytes_by_pair(forgetful) == shared_bytes_by_pair(whole)


@pytest.mark.parametrize(("setting", "shared_bytes"), [("user", 4096), ("prompt_cache_key", 0)])
def test_a_setting_that_keys_the_cache_parts_prompts_inside_a_block_too(tmp_path, setting, shared_bytes):
    bodies = (chat_request(number, 1024) | {setting: f"k{number}"} for number in range(2))
    trace = traced(log_of(every(10, bodies)), tmp_path)
    assert shared_bytes_by_pair(trace) == [shared_bytes]


def test_the_trace_holds_no_text_and_no_digest_of_text(tmp_path):
    def stored(word):
        bodies = (request(number, 2000, start=f"Dear {word}, it is 10:{number:02}. ") for number in range(9))
        log = [
            line | {"conversation": f"{word}-{number // 3}"} for number, line in enumerate(log_of(every(60, bodies)))
        ]
        with np.load(trace_beside(draw_sample(log, tmp_path, 5))) as arrays:
            return {name: array.tobytes() for name, array in arrays.items()}

    # Other words of the same length leave every byte as it was, so none can be guessed from it.
    assert stored("Canary") == stored("Magpie")
    assert b"a timestamp" in stored("Canary")["header"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_only_its_owner_can_read_the_trace(tmp_path):
    path = trace_beside(draw_sample(log_of(days.agent(2)), tmp_path, 5))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("kept", [0, 0.5, 0.99, None], ids=["empty", "half", "nearly whole", "missing"])
def test_a_torn_or_missing_trace_is_refused(tmp_path, kept):
    write_trace(traced(log_of(days.agent(2)), tmp_path), tmp_path / "whole.npz")
    data = (tmp_path / "whole.npz").read_bytes()
    if kept is not None:
        (tmp_path / "t.npz").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(CapkitError, match="no such file" if kept is None else "not a whole trace"):
        read_trace(tmp_path / "t.npz")
