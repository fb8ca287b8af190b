"""The gate on how caching is asked for: lifetimes, lost markers, their harmless look-alikes, and what they cost."""

import json
from math import exp
from pathlib import Path

import pytest
from support_workflow import APPROVAL, POLICY, capkit, codes, post, write

from capkit.sandbox import serve_gateway, serve_provider

SHORTENED, LOST = "cache_lifetime_shortened", "cache_marker_lost"
CONTRACT = {"contract_id": "c", "stable_segments": ["tool_schema", "system_policy"], "minimum_cached_input_ratio": 0.5}
HOUR, FIVE, USUAL = {"type": "ephemeral", "ttl": "1h"}, {"type": "ephemeral", "ttl": "5m"}, {"type": "ephemeral"}
TOKENS, CALLS = 10_000, 4


def text(words, marker=None, key="cache_control"):
    return {"type": "text", "text": words} | ({key: marker} if marker else {})


def claude(tool=None, first=None, last=None, document=None, question=None, turns=False, **body):
    """Requests by their number, with a marker at each named place. With `turns` they are one conversation."""

    def make(number):
        history = [
            {"role": role, "content": f"Turn {n}"} for n in range(number * turns) for role in ("user", "assistant")
        ]
        asks = {"role": "user", "content": [text("The catalogue.", document), text(f"Ticket {number}", question)]}
        return {
            "model": "claude-sonnet-4-6",
            "max_tokens": 20,
            "tools": [
                {"name": "ledger", "input_schema": {"type": "object"}} | ({"cache_control": tool} if tool else {})
            ],
            "system": [text(POLICY * 3, first), text(POLICY, last)],
            "messages": [*history, asks],
        } | body

    return make


def chat(model, marker=None, key="prompt_cache_breakpoint", **body):
    system = {"role": "system", "content": [text(POLICY, marker, key)]}
    tools = [{"type": "function", "function": {"name": "ledger", "parameters": {"type": "object"}}}]
    return lambda n: {"model": model, "tools": tools, "messages": [system, {"role": "user", "content": f"{n}?"}]} | body


def converse(point):
    return lambda number: {
        "modelId": "us.anthropic.claude-sonnet-4-6",
        "toolConfig": {"tools": [{"toolSpec": {"name": "ledger", "inputSchema": {"json": {"type": "object"}}}}]},
        "system": [{"text": POLICY}, *([{"cachePoint": {"type": "default"} | point}] if point is not None else [])],
        "messages": [{"role": "user", "content": [{"text": f"Ticket {number}"}]}],
    }


def some(make, other, numbers=(3,)):
    return lambda number: (other if number in numbers else make)(number)


def log(make, steps="aaaa"):
    """Every call reads the cache, so that nothing but the requests can show a change."""
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": TOKENS,
        "cache_creation_input_tokens": 0,
        "output_tokens": 9,
    }
    return write("calls.jsonl", *({"step": step, "request": make(n), "usage": usage} for n, step in enumerate(steps)))


def bless(calls, **contract):
    write("contract.json", CONTRACT | contract)
    result = capkit("bless", "contract.json", calls, "--baseline", "baseline.json", *APPROVAL)
    assert result.exit_code == 0, result.stderr


def check(calls):
    return capkit("check", "contract.json", calls, "--baseline", "baseline.json", "--out", "evidence").json


def options(**chosen):
    return {"prompt_cache_options": chosen}


EXPLICIT = {"mode": "explicit"}
LOSSES = {
    "ttl removed": (claude(last=HOUR), claude(last=USUAL), SHORTENED, "`system[1]` gives a lifetime of 5 minutes"),
    "in one call": (claude(last=HOUR), some(claude(last=HOUR), claude(last=FIVE)), SHORTENED, "In 1 of 4 calls"),
    "inside a segment": (claude(first=HOUR, last=FIVE), claude(first=FIVE, last=FIVE), SHORTENED, "`system[0]`"),
    "on the tools": (claude(tool=HOUR, last=FIVE), claude(last=FIVE), SHORTENED, "`tools[0]`"),
    "from a mixed baseline": (some(claude(last=FIVE), claude(last=HOUR)), claude(last=FIVE), SHORTENED, "1 hour"),
    "removed": (claude(last=USUAL, question=USUAL), claude(), LOST, "`system[1]`"),
    "moved earlier": (claude(last=USUAL), claude(first=USUAL), LOST, "`system[1]`"),
    "moved behind the question": (claude(last=USUAL), claude(question=USUAL), LOST, "text that varies"),
    "top level shortened": (claude(cache_control=HOUR), claude(cache_control=USUAL), SHORTENED, "top-level"),
    "top level removed": (claude(cache_control=USUAL), claude(), LOST, "top-level"),
    "cachePoint shortened": (converse({"ttl": "1h"}), converse({}), SHORTENED, "`system[0]`"),
    "cachePoint removed": (converse({}), converse(None), LOST, "`system[0]`"),
    "options": (chat("gpt-5.6", **options(ttl="12h")), chat("gpt-5.6"), SHORTENED, "prompt_cache_options.ttl"),
    "breakpoint shortened": (chat("gpt-5.6", {"ttl": "12h"}), chat("gpt-5.6", EXPLICIT), SHORTENED, "12 hours"),
    "breakpoint removed": (
        chat("gpt-5.6", EXPLICIT, **options(**EXPLICIT)),
        chat("gpt-5.6", **options(**EXPLICIT)),
        LOST,
        "`messages[0].content[0]`",
    ),
    "automatic caching off": (chat("gpt-5.6"), chat("gpt-5.6", **options(**EXPLICIT)), LOST, "automatic caching"),
    "retention": (chat("gpt-5"), chat("gpt-5", prompt_cache_retention="in_memory"), SHORTENED, "cache_retention"),
}


@pytest.mark.parametrize(("before", "after", "code", "words"), LOSSES.values(), ids=LOSSES)
def test_asking_for_less_fails_and_is_never_a_saving(before, after, code, words):
    bless(log(before), calls_per_day=4000)
    report = check(log(after))
    assert (report["verdict"], report["cause"], report["changed_segments"]) == ("fail", "requests", [])
    assert [(issue["code"], words in issue["message"]) for issue in report["issues"]] == [(code, True)]
    assert report["monthly_usd"] is None or report["monthly_usd"] > 0


HARMLESS = {
    "longer": (claude(last=USUAL), claude(last=HOUR), "from 5 minutes to 1 hour"),
    "added": (claude(last=USUAL), claude(tool=USUAL, last=USUAL), "Added: the marker on `tools[0]`"),
    "spelt out": (claude(last=USUAL), claude(last=FIVE), None),
    "moved later": (claude(first=HOUR), claude(last=HOUR), "Removed: the marker on `system[0]`"),
    "moved onto a shared document": (claude(last=HOUR), claude(document=HOUR), "Added"),
    "moving marker": (claude(question=USUAL), claude(question=USUAL, turns=True), None),
    "moving marker at the top level": (claude(question=USUAL, turns=True), claude(cache_control=USUAL), "top-level"),
    "automatic model": (chat("deepseek-v4-pro", HOUR, "cache_control"), chat("deepseek-v4-pro"), None),
    "implicit breakpoint": (chat("gpt-5.6", EXPLICIT), chat("gpt-5.6"), "Removed"),
    "default retention": (chat("gpt-5", prompt_cache_retention="24h"), chat("gpt-5"), "Removed"),
}


@pytest.mark.parametrize(("before", "after", "note"), HARMLESS.values(), ids=HARMLESS)
def test_asking_for_as_much_passes(before, after, note):
    bless(log(before))
    report = check(log(after))
    assert (report["verdict"], [note in one for one in report["notes"]]) == ("pass", [True] if note else [])


def test_each_step_is_held_to_its_own_markers_and_a_new_one_to_those_of_all():
    mixed = some(claude(last=FIVE), claude(last=HOUR), (2, 3))
    bless(log(mixed, "aabb"))
    assert check(log(mixed, "acbb"))["verdict"] == "pass"
    assert [issue["step"] for issue in check(log(claude(last=FIVE), "aabb"))["issues"]] == ["b"]
    assert codes(check(log(some(mixed, claude(), (1,)), "acbb"))) == {LOST}


def test_another_mix_of_calls_or_another_models_lifetime_is_only_a_review():
    bless(log(some(claude(last=HOUR), claude(last=FIVE))))
    report = check(log(some(claude(last=HOUR), claude(last=FIVE), (2, 3))))
    assert (report["verdict"], codes(report)) == ("review", {SHORTENED})
    bless(log(chat("gpt-5")))
    assert check(log(chat("gpt-5-mini")))["verdict"] == "review"


def test_a_shorter_lifetime_costs_the_writes_after_each_pause():
    bless(log(claude(last=HOUR)), calls_per_day=400)
    # A call is cold if none came in the five minutes before it. An hour's entry is written once a day.
    writes = 400 * exp(-400 * 300 / 86_400)
    expected = 30 * TOKENS * (writes * (3.75 - 0.3) - (6 - 0.3)) / 1e6
    assert check(log(claude(last=USUAL)))["monthly_usd"] == pytest.approx(expected, rel=0.01)
    assert "`system[1]`" in Path("evidence/comment.md").read_text(encoding="utf-8")
    assert check(log(some(claude(last=HOUR), claude(last=USUAL))))["monthly_usd"] is None
    assert check(log(claude(last=HOUR)))["monthly_usd"] == 0


def test_a_route_that_shortens_the_lifetime_is_told_from_one_that_keeps_it():
    def sent(faults):
        with serve_provider(pace=0) as provider, serve_gateway(provider.url, faults) as gateway:
            bodies = map(claude(last=HOUR), range(CALLS))
            return write(
                "calls.jsonl", *({"request": b, "response": post(f"{gateway.url}/v1/messages", b)} for b in bodies)
            )

    bless(sent([]), calls_per_day=400)
    assert check("calls.jsonl")["issues"] == []
    report = check(sent(["ttl-downgraded"]))
    assert (codes(report), report["cause"], report["monthly_usd"] > 0) == ({SHORTENED}, "route", True)


def test_a_file_without_markers_keeps_its_verdict_and_says_what_was_not_checked():
    folder = Path(__file__).parent / "fixtures" / "format-1" / "gate"
    report = capkit(
        "check", folder / "contract.json", folder / "calls.jsonl", "--baseline", folder / "baseline.json"
    ).json
    assert (report["verdict"], "baseline does not record" in report["notes"][0]) == ("pass", True)
    assert report["next_action"] == report["notes"][0] and "`capkit bless`" in report["next_action"]

    bless(log(claude(last=HOUR)))
    stored = json.loads(Path("baseline.json").read_text(encoding="utf-8"))
    report = check(write("record.json", stored | {"markings": None}))
    assert (report["verdict"], "candidate does not record" in report["next_action"]) == ("pass", True)
    write("baseline.json", stored | {"markings": None})
    report = check(log(claude(last=USUAL)))
    assert codes(report) == {"baseline_edited"}
    assert report["next_action"].startswith("Restore the baseline") and "not checked" in report["next_action"]
