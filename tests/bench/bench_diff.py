"""The path report against the common recipe: one DeepDiff for each pair, ignoring order, ids and timestamps."""

import json
import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from deepdiff import DeepDiff
from timing import Result, best_s

from capkit import assemble_stream, diff_paths

RECORDED = Path(__file__).parents[3] / "shared" / "data" / "recorded"
PAIRS = 10_000
AGAINST = "a DeepDiff for each pair"


def common_recipe(pairs):
    for direct, routed in pairs:
        DeepDiff(direct, routed, ignore_order=True, exclude_regex_paths=[r"\['id'\]", r"\['created'\]"]).to_dict()


def real_pairs():
    with open(RECORDED / "exchanges.jsonl", encoding="utf-8") as lines:
        exchanges = {row["id"]: row for row in map(json.loads, lines)}
    with open(RECORDED / "pairs.jsonl", encoding="utf-8") as lines:
        rows = [[exchanges[pair[side]] for side in ("direct", "routed")] for pair in map(json.loads, lines)]
    return [tuple(side.get("response") or assemble_stream(side["response_sse"]) for side in pair) for pair in rows]


def live_pairs():
    """Messages answers with their own text and ids, from a route that drops signatures and cache counters."""
    rng = random.Random(0)

    def answer(tool, routed):
        def text():
            return rng.randbytes(rng.randrange(20, 200)).hex()

        content = [{"type": "thinking", "thinking": text()} | ({} if routed else {"signature": text()})]
        content.append({"type": "text", "text": text()})
        content += [{"type": "tool_use", "id": f"toolu_{text()}", "name": "find", "input": {"query": text()}}] * tool
        usage = {"input_tokens": rng.randrange(3000, 4000) + 26_500 * routed, "output_tokens": rng.randrange(50, 900)}
        usage |= {} if routed else {"cache_read_input_tokens": 26_500, "cache_creation_input_tokens": 0}
        envelope = {"id": f"msg_{text()}", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6"}
        return envelope | {"content": content, "stop_reason": "tool_use" if tool else "end_turn", "usage": usage}

    return [(answer(index % 4 == 0, False), answer(index % 4 == 0, True)) for index in range(PAIRS)]


def compare(work, pairs, at_most, repeats):
    ours, theirs = best_s(lambda: diff_paths(pairs)), best_s(lambda: common_recipe(pairs), repeats)
    return Result(work, ours, theirs, "s", AGAINST, at_most)


def measure() -> Iterator[Result]:
    yield compare(f"diff_paths, {PAIRS:,} Messages pairs", live_pairs(), 0.1, 1)
    if RECORDED.is_dir():
        pairs = real_pairs()
        # Copies, so that no two pairs share an object.
        many = json.loads(json.dumps(list(islice(cycle(pairs), PAIRS))))
        yield compare(f"diff_paths, {PAIRS:,} pairs drawn from real ones in mixed APIs", many, 0.1, 1)
        yield compare(f"diff_paths, {len(pairs)} real pairs that all differ", pairs, 1.0, 3)
