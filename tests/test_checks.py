import ast
import json
import re
from pathlib import Path
from random import Random

import pytest
from answers import MODEL, chat, cited, fresh, function, message, text, thinking, tool
from msgspec.structs import replace

import capkit
from capkit import CapkitError, calls_frame, pairs_frame
from capkit.apis.usage import read_usage
from capkit.calls import Row
from capkit.checks import response_cache_findings, response_findings
from capkit.checks.counts import check_counts
from capkit.diff import diff_run, drill_down
from capkit.findings import CODES
from capkit.probes.matrix import CAPABILITIES
from capkit.runs import Call, Plan, RouteInfo, Run
from capkit.show import diffs as show_diffs

REQUEST = {"model": MODEL, "max_tokens": 1000, "messages": [{"role": "user", "content": "Hi"}]}


def run_of(direct, routed, rows=12, runs=1, request=REQUEST, not_carried=None):
    """Each side is a function of the row's number that gives a body, or a body and more fields of the call."""
    made = [Row(id=f"r{n}", api="messages", request=request) for n in range(rows)]
    calls = []
    for number, row in enumerate(made):
        for repeat in range(runs):
            for route, answer in (("direct", direct), ("gateway", routed)):
                body, more = found if isinstance(found := answer(number), tuple) else (found, {})
                fields = {"api": "messages", "model": MODEL, "usage": read_usage(body)} | more
                calls.append(Call(row=row, route=route, repeat=repeat, body=body, **fields))
    routes = dict.fromkeys(("direct", "gateway"), RouteInfo("messages", "test", "test"))
    carried = {"gateway": not_carried or {}}
    return Run(
        None, Plan(kind="replay", rows_sha256="", routes=routes, calls=len(calls), not_carried=carried), made, calls
    )


def found(*sides, **options):
    run = run_of(*sides, **options)
    return {(f.severity, f.code) for f in response_findings(run, diff_run(run)) if f.severity != "info"}


def plain(_):
    return message()


def thinks(_):
    return message(thinking(), text())


def calls_two(_):
    return message(tool(), tool())


def cut(stop, tokens=1000):
    return lambda _: message(stop=stop, usage={"output_tokens": tokens})


def ends(stop):
    return lambda _: message(stop=stop)


def timed(ttft_s, last_s, *blocks, events=40):
    times = {"stream": True, "ttft_s": ttft_s, "last_content_s": last_s, "total_s": last_s, "content_events": events}
    return lambda _: (message(*blocks, usage={"output_tokens": 300}), times)


def failing(error, of_twelve):
    return lambda n: (message(), {"stream": True, "error": error if n % 12 < of_twelve else None})


def named(model, **headers):
    return lambda _: (message(model=model), {"headers": {name.replace("_", "-"): v for name, v in headers.items()}})


FAULTS = {
    "unsigned": (thinks, lambda _: message(thinking(signature=None), text()), "signature_lost"),
    "unsigned once": (thinks, lambda n: message(thinking(signature=fresh() if n else ""), text()), "signature_lost"),
    "reasoning text only": (thinks, lambda _: chat(reasoning_content=fresh()), "signature_lost"),
    "no reasoning": (thinks, lambda _: chat(), "signature_lost"),
    "placeholder": (thinks, lambda _: message(thinking(signature="skip"), text()), "signature_lost"),
    "clipped": (thinks, lambda _: message(thinking(signature=fresh()[:64]), text()), "signature_lost"),
    "redacted dropped": (
        lambda _: message(thinking(), {"type": "redacted_thinking", "data": fresh()}, text()),
        thinks,
        "signature_lost",
    ),
    "citations": (lambda _: message(cited()), plain, "field_lost"),
    "citations in chat": (lambda _: message(cited()), lambda _: chat(), "field_lost"),
    "unknown field": (lambda _: message(novel=1), plain, "field_lost"),
    "tool call dropped": (calls_two, lambda _: message(tool()), "field_lost"),
    "tool calls glued": (
        calls_two,
        lambda _: chat("tool_calls", tool_calls=[function('{"a":1}{"a":2}')]),
        "field_lost",
    ),
    "tool name repeated": (calls_two, lambda _: message(tool("findfind"), tool()), "field_lost"),
    "no stop reason": (plain, lambda _: message(stop_reason=None), "field_lost"),
    "retyped": (thinks, lambda n: message(thinking(thinking=fresh() if n else {"a": 1}), text()), "type_changed"),
    "cut off": (cut("max_tokens"), cut("end_turn"), "stop_reason_collapsed"),
    "refusal": (ends("refusal"), lambda _: chat(), "stop_reason_collapsed"),
    "pause": (ends("pause_turn"), ends("end_turn"), "stop_reason_collapsed"),
    "unannounced call": (calls_two, lambda _: message(tool(), tool(), stop="end_turn"), "stop_reason_collapsed"),
    "buffered": (timed(0.3, 3.0), timed(3.1, 3.11), "stream_buffered"),
    "truncated": (failing(None, 0), failing("stream_truncated", 7), "stream_truncated"),
    "errors": (failing(None, 0), failing("http_500", 7), "errors_higher"),
    "other model": (plain, named("claude-haiku-4-5"), "model_changed"),
    "other version": (plain, named("anthropic/claude-sonnet-4.5"), "model_changed"),
    "hidden model": (plain, named(MODEL, x_litellm_model_name="openai/gpt-5"), "model_changed"),
    "sibling model": (named("acme-large"), named("acme-small"), "model_changed"),
    "arguments emptied": (calls_two, lambda _: chat("tool_calls", tool_calls=[function("{}")] * 2), "field_lost"),
    "cache header": (plain, named(MODEL, x_portkey_cache_status="SEMANTIC HIT"), "response_cached"),
}


@pytest.mark.parametrize(("direct", "routed", "code"), FAULTS.values(), ids=FAULTS)
def test_each_fault_is_a_loss(direct, routed, code):
    assert {code for severity, code in found(direct, routed) if severity == "loss"} == {code}


def annotated(_):
    return chat(annotations=[{"type": "url_citation", "url_citation": {"url": fresh(), "start_index": 0}}])


HARMLESS = {
    "other signatures": (thinks, thinks),
    "signed empty text": (lambda _: message(thinking(thinking=""), text()),) * 2,
    "reasoning details": (
        thinks,
        lambda _: chat(reasoning_details=[{"type": "reasoning.text", "text": fresh(), "signature": fresh()}]),
    ),
    "annotations": (lambda _: message(cited()), annotated),
    "one uncited answer": (lambda _: message(cited()), lambda n: message(cited() if n else text())),
    "one call fewer": (calls_two, lambda n: message(tool(), tool()) if n else message(tool())),
    "new tool ids": (calls_two, lambda _: chat("tool_calls", tool_calls=[function(), function()])),
    "renamed ending": (cut("max_tokens"), lambda _: chat("length", {"completion_tokens": 1000})),
    "one shorter answer": (cut("max_tokens"), lambda n: cut("max_tokens")(n) if n else cut("end_turn", 900)(n)),
    "no word for it": (lambda _: message(stop="stop_sequence", stop_sequence="END"), lambda _: chat()),
    "no place for it": (lambda _: message(usage={"service_tier": "standard"}), lambda _: chat()),
    "added latency": (timed(0.3, 3.0), timed(2.3, 5.0)),
    "faster host": (timed(0.3, 3.0), timed(0.2, 0.4)),
    "short streams": (timed(0.3, 0.31), timed(0.6, 0.6)),
    "both fail": (failing("http_529", 6),) * 2,
    "snapshot": (plain, named("us.anthropic.claude-sonnet-4-6-20260217-v1:0")),
    "alias": (plain, named("claude", x_litellm_model_name=f"anthropic/{MODEL}")),
    "unknown snapshot": (named("acme-2"), named("acme-2-2026-01-05")),
    "cache miss": (plain, named(MODEL, x_portkey_cache_status="MISS", x_prompt_cache="hit")),
}


@pytest.mark.parametrize("sides", HARMLESS.values(), ids=HARMLESS)
def test_each_look_alike_passes(sides):
    assert found(*sides, runs=2) == set()


def test_thinking_that_is_not_streamed_is_lost_text_and_no_buffering():
    sides = (
        timed(0.3, 3.0, thinking(signature=None), text(text="Yes")),
        timed(2.95, 3.0, thinking(thinking="", signature=None), text(text="Yes")),
    )
    assert found(*sides) == {("loss", "field_lost")}


def test_a_faithful_route_with_a_wayward_model_loses_nothing():
    rng = Random(1)

    def wayward(_):
        blocks = [make() for make in (thinking, text, cited, tool, tool) if rng.random() < 0.4]
        return message(*blocks, stop=rng.choice([None] * 8 + ["max_tokens", "refusal"]))

    for rows in (1, 3, 10, 30, 100) * 3:
        assert not any(severity == "loss" for severity, _ in found(wayward, wayward, rows=rows, runs=2))


def test_a_wayward_model_that_always_says_the_same_loses_nothing():
    rng = Random(2)

    def wayward(_):
        blocks = [thinking()] * (rng.random() < 0.5) + [text(text="Here is your answer.")]
        return message(*blocks, stop=rng.choice(["end_turn"] * 3 + ["refusal"]), usage={"output_tokens": 9})

    for _ in range(5):
        assert not any(severity == "loss" for severity, _ in found(wayward, wayward, runs=2))


def test_repeats_confirm_a_loss_in_a_small_sample_and_stay_out_of_its_count():
    sides = (lambda _: message(cited()), plain)
    assert found(*sides, rows=2) == {("review", "field_lost")}
    run = run_of(*sides, rows=2, runs=3)
    assert [(f.severity, f.count, f.of) for f in response_findings(run, diff_run(run))] == [("loss", 2, 2)]
    assert found(lambda n: message(stop=None if n % 4 else "refusal"), plain, runs=2) == {
        ("loss", "stop_reason_collapsed")
    }


def test_a_model_that_repeats_even_its_signature_still_shows_a_collapsed_ending():
    def side(stop):
        blocks = (thinking(signature="s" * 40), text(text="No."))
        return lambda _: message(*blocks, stop=stop, usage={"output_tokens": 9})

    assert found(side("refusal"), side("end_turn"), rows=1, runs=2) == {("loss", "stop_reason_collapsed")}


def test_one_stub_of_a_signature_is_enough():
    assert found(thinks, lambda _: message(thinking(signature="skip"), text()), rows=1) == {("loss", "signature_lost")}


def test_short_streams_behind_a_busy_gateway_are_no_proof_of_buffering():
    assert found(timed(0.01, 0.08), timed(0.7, 0.7)) == {("review", "stream_buffered")}
    assert found(timed(0.01, 0.08), timed(0.09, 0.09)) == {("loss", "stream_buffered")}


@pytest.mark.parametrize(("said", "severity"), [("Invalid model name passed in", "review"), ("Bad field", "loss")])
def test_an_unmapped_model_name_is_not_the_gateways_loss(said, severity, monkeypatch):
    monkeypatch.setattr(Run, "raw", lambda *_: said)
    assert found(plain, lambda _: (None, {"status": 400, "error": "http_400"})) == {(severity, "errors_higher")}


def test_what_capkit_did_not_send_is_not_the_gateways_loss():
    assert found(thinks, lambda _: chat(), not_carried={"root['thinking']": 12}) == set()
    for unrelated in ("root['top_k']", "root['messages'][*]['reasoning_content']"):
        assert ("loss", "signature_lost") in found(thinks, lambda _: chat(), not_carried={unrelated: 12})


def test_streamed_and_unstreamed_calls_are_reported_apart():
    def side(signed_when_streamed):
        return lambda n: (
            message(thinking(signature=fresh() if signed_when_streamed or n % 2 else ""), text()),
            {"stream": not n % 2},
        )

    run = run_of(side(True), side(False))
    [finding] = response_findings(run, diff_run(run))
    assert (finding.stream, finding.count, finding.of, finding.examples) == (True, 6, 6, ("r0", "r2", "r4"))
    assert finding.path == "root['content'][0]['signature']"


def test_a_response_cache_shows_in_an_eval_and_short_answers_do_not():
    def short(_):
        return message(text(text="42"))

    stored = [short(n) for n in range(12)]
    assert response_cache_findings(run_of(short, short, runs=3)) == []
    for sides, route in (((short, stored.__getitem__), "gateway"), ((stored.__getitem__, short), "direct")):
        [finding] = response_cache_findings(run_of(*sides, runs=3))
        assert (finding.route, finding.severity, finding.count, finding.of) == (route, "loss", 24, 24)


def test_a_cache_that_renews_ids_is_still_noticed():
    stored = [message() for _ in range(12)]
    assert found(plain, lambda n: stored[n] | {"id": fresh()}, runs=2) == {("review", "response_cached")}
    stored = [message(tool()) for _ in range(12)]
    assert found(lambda _: message(tool()), lambda n: stored[n] | {"id": fresh()}, runs=2) == {
        ("loss", "response_cached")
    }


def test_a_mock_with_one_fixed_answer_is_no_cache():
    fixed = message()
    assert found(lambda _: fixed, lambda _: fixed, runs=2) == set()


def test_echoed_words_stay_out_of_the_report_and_the_findings():
    request = REQUEST | {"tools": [{"name": "zebra", "input_schema": {"properties": {"okapi": {}}}}]}
    run = run_of(lambda _: message(seen={"zebra": 1, "okapi": 2}), named("zebra okapi"), request=request)
    diffs = diff_run(run)
    findings = response_findings(run, diffs)
    assert {finding.code for finding in findings} == {"field_lost", "model_changed"}
    assert not any(word in diffs.to_csv() + repr(findings) for word in ("zebra", "okapi"))


def test_a_line_leads_to_its_payloads_only_for_a_person(monkeypatch):
    run = run_of(thinks, lambda _: message(text(text="<b>private</b>")))
    run = replace(run, calls=run.calls[:-1])
    diffs, shown = diff_run(run), []
    for module in (show_diffs, show_diffs.page):
        monkeypatch.setattr(module, "display", lambda data, **options: shown.append((json.dumps(data), options)))
    assert drill_down(run, diffs.loc[0], 1).baseline is run.calls[2].body
    show_diffs.path_report(diffs)
    monkeypatch.setattr(show_diffs.notebook, "is_watched", lambda: False)
    show_diffs.payloads(run, diffs, 0)
    assert "11/11" in str(shown) and "private&lt;" not in str(shown)
    monkeypatch.setattr(show_diffs.notebook, "is_watched", lambda: True)
    show_diffs.payloads(run, diffs, 0)
    assert "&lt;b&gt;private" in shown[-1][0] and shown[-1][1]["metadata"] == {"capkit": "private"}
    with pytest.raises(CapkitError, match="no line 99"):
        show_diffs.payloads(run, diffs, 99)


def severity(code, *sides, **options):
    """The severity of one code among the findings on answers and on counts, or None."""
    run = run_of(*sides, **options)
    findings = response_findings(run, diff_run(run))
    findings += check_counts(run, pairs_frame(calls_frame(run), "direct")).findings
    return next((finding.severity for finding in findings if finding.code == code), None)


@pytest.mark.parametrize(
    ("direct", "routed", "expected"),
    [
        (timed(0.01, 0.037), timed(0.04, 0.04), None),  # a 27 ms stream
        (timed(0, 0.049), timed(0.05, 0.05), None),  # SHORTEST_STREAM_S
        (timed(0, 0.05), timed(0.05, 0.05), "loss"),
        (timed(0, 1, events=3), timed(1, 1), None),  # FEWEST_EVENTS
        (timed(0, 1, events=4), timed(1, 1), "loss"),
        (timed(0, 1), timed(1, 1.151), None),  # BURST_SHARE
        (timed(0, 1), timed(1, 1.149), "loss"),
        (timed(0, 1), timed(0.29, 0.29), None),  # LATE_SHARE
        (timed(0, 1), timed(0.3, 0.3), "loss"),
        (timed(0, 0.24), timed(5, 5), "review"),  # LONG_STREAM_S
        (timed(0, 0.25), timed(5, 5), "loss"),
        (timed(0, 0.1), timed(0.41, 0.41), "review"),  # BUSY_FACTOR
        (timed(0, 0.1), timed(0.4, 0.4), "loss"),
    ],
)
def test_buffering_at_each_boundary(direct, routed, expected):
    assert severity("stream_buffered", direct, routed) == expected


def first(count, some, others):
    return lambda n: some(n) if n < count else others(n)


@pytest.mark.parametrize(("held", "expected"), [(10, "review"), (11, "loss")])  # BUFFERED_SHARE
def test_buffering_is_a_loss_only_in_most_streams(held, expected):
    assert severity("stream_buffered", timed(0, 1), first(held, timed(1, 1), timed(0, 1)), rows=20) == expected


@pytest.mark.parametrize(("uncounted", "expected"), [(6, "review"), (7, None)])  # UNCOUNTED_SHARE
def test_short_streams_without_usage_are_suspect_only_where_others_have_it(uncounted, expected):
    def short(_):
        return message(text(text="Ye")) | {"usage": {}}, {"stream": True}

    assert severity("stream_truncated", timed(0, 1), first(uncounted, short, timed(0, 1))) == expected


@pytest.mark.parametrize(("dropped", "expected"), [(5, "loss"), (6, "review"), (12, "info")])  # TRANSLATION_SHARE
def test_the_translation_explains_a_finding_from_half_of_its_rows(dropped, expected):
    assert severity("signature_lost", thinks, lambda _: chat(), not_carried={"root['thinking']": dropped}) == expected


@pytest.mark.parametrize(("rows", "expected"), [(1, None), (2, "review"), (3, "loss")])
def test_the_one_test_says_how_many_held_streams_are_enough(rows, expected):
    assert severity("stream_buffered", timed(0, 1), timed(1, 1), rows=rows) == expected


@pytest.mark.parametrize(("error", "code"), [("http_500", "errors_higher"), ("stream_truncated", "stream_truncated")])
@pytest.mark.parametrize(("failures", "expected"), [(4, None), (5, "review"), (6, "review"), (7, "loss")])
def test_the_one_test_says_how_many_failures_are_enough(error, code, failures, expected):
    assert severity(code, failing(None, 0), failing(error, failures)) == expected


def refusing(row, status=400, **more):
    return lambda n: (None, {"status": status, "error": f"http_{status}", **more}) if n == row else message()


@pytest.mark.parametrize(
    ("direct", "routed", "expected"),
    [
        (plain, refusing(0), "loss"),
        (plain, refusing(0, api="chat"), "review"),
        (plain, refusing(0, 429), None),
        (refusing(1), refusing(0), None),
    ],
)
def test_one_refusal_is_proof_if_the_baseline_took_the_same_request_and_refuses_no_other(direct, routed, expected):
    assert severity("errors_higher", direct, routed) == expected


def signed(lengths):
    return lambda n: message(thinking(signature=(fresh() * 9)[: lengths[n % len(lengths)]]), text())


@pytest.mark.parametrize(
    ("direct", "routed", "rows", "expected"),
    [
        (signed([100]), signed([19]), 1, "loss"),  # SHORTEST_SIGNATURE_CHARS
        (signed([100]), signed([20]), 1, None),
        (signed([40]), signed([19]), 1, "loss"),  # CUT_SIGNATURE_SHARE, of one signature
        (signed([39]), signed([19]), 1, None),
        (signed([100]), signed([49, 50]), 5, "loss"),  # and of them all
        (signed([100]), signed([49, 51]), 5, None),
        (signed(range(100, 105)), signed([64]), 5, "loss"),  # DISTINCT_SIGNATURES
        (signed(range(100, 105)), signed([64]), 4, None),
        (signed([100]), lambda _: message(thinking(signature="s" * 100), text()), 5, "loss"),
    ],
)
def test_damaged_signatures_at_each_boundary(direct, routed, rows, expected):
    assert severity("signature_lost", direct, routed, rows=rows) == expected


def repeating(block, again_s=1.0, first_s=1.0):
    """A route that gives each row the same block again, under a new id. Its repeats take `again_s`."""
    blocks = {}

    def answer(n):
        total_s = again_s if n in blocks else first_s
        return message(blocks.setdefault(n, block())), {"total_s": total_s}

    return answer


@pytest.mark.parametrize(
    ("block", "again_s", "expected"),
    [
        (lambda: text(text=fresh()[:80]), 0.19, "loss"),
        (lambda: text(text=fresh()[:79]), 0.19, "review"),  # LONG_ANSWER_CHARS
        (lambda: text(text=fresh()[:80]), 0.2, "review"),  # INSTANT_SHARE
        (lambda: tool(id=fresh()[:16]), 1, "loss"),  # LONG_ID_CHARS
        (lambda: tool(id=fresh()[:15]), 1, None),
    ],
)
def test_stored_answers_at_each_boundary(block, again_s, expected):
    assert severity("response_cached", lambda _: message(block()), repeating(block, again_s), runs=2) == expected


@pytest.mark.parametrize(("first_s", "expected"), [(0.2, "review"), (0.19, None)])  # SHORTEST_MODEL_CALL_S
def test_a_repeat_that_is_quicker_by_a_hiccup_is_no_stored_answer(first_s, expected):
    def block():
        return text(text="Yes")

    assert severity("response_cached", lambda _: message(block()), repeating(block, 0.001, first_s), runs=2) == expected


def counting(input_tokens, read=0, output=100, chars=80):
    usage = {"input_tokens": input_tokens - read, "cache_read_input_tokens": read, "output_tokens": output}
    return lambda _: message(text(text=fresh()[:chars]), usage=usage)


def miscounting_streams(by, streams=6):
    """Every other row is streamed, and the first few of those count this much more."""
    return lambda n: (counting(1000 + by * (n % 2) * (n < 2 * streams))(n), {"stream": bool(n % 2)})


@pytest.mark.parametrize(
    ("direct", "routed", "code", "expected"),
    [
        (counting(100), counting(123), "prompt_inflated", None),  # ADDED_TOKENS
        (counting(100), counting(124), "prompt_inflated", "loss"),
        (miscounting_streams(0), miscounting_streams(3), "usage_inconsistent", None),  # SAME_TOKENS
        (miscounting_streams(0), miscounting_streams(4), "usage_inconsistent", "loss"),
        (miscounting_streams(0), miscounting_streams(9, 3), "usage_inconsistent", None),  # ESTIMATED_SHARE
        (miscounting_streams(0), miscounting_streams(9, 4), "usage_inconsistent", "loss"),
        (counting(1000), first(5, counting(2000), counting(1100)), "usage_inconsistent", None),  # COINCIDENCE_SHARE
        (counting(1000), first(6, counting(2000), counting(1100)), "usage_inconsistent", "loss"),
        (counting(1000), counting(2005), "usage_inconsistent", "loss"),  # MATCH_SHARE
        (counting(1000), counting(2006), "usage_inconsistent", None),
        (counting(1000), counting(700), "usage_inconsistent", None),  # DROPPED_SHARE
        (counting(1000), counting(699), "usage_inconsistent", "review"),
        (counting(1000), counting(1000, output=179), "usage_inconsistent", None),  # OUTPUT_FACTOR
        (counting(1000), counting(1000, output=180), "usage_inconsistent", "loss"),
        (counting(1000, chars=39), counting(1000, output=300, chars=39), "usage_inconsistent", None),
        (counting(1000, chars=40), counting(1000, output=300, chars=40), "usage_inconsistent", "loss"),
    ],
)
def test_counts_at_each_boundary(direct, routed, code, expected):
    assert severity(code, direct, routed) == expected


@pytest.mark.parametrize(("rows", "expected"), [(2, None), (4, "loss")])  # FEWEST_ESTIMATED
def test_one_stream_does_not_show_that_usage_is_estimated(rows, expected):
    assert severity("usage_inconsistent", miscounting_streams(0), miscounting_streams(9), rows=rows) == expected


@pytest.mark.parametrize(("cached", "in_front"), [(49, False), (50, True)])  # IN_PREFIX_SHARE
def test_added_text_is_in_the_prefix_if_half_of_it_is_cached(cached, in_front):
    run = run_of(counting(1000, read=500), counting(1100, read=500 + cached))
    [added] = check_counts(run, pairs_frame(calls_frame(run), "direct")).added.values()
    assert (added.tokens, added.in_front) == (100, in_front)


@pytest.mark.parametrize("fault", ["no reasoning", "cut off", "buffered", "other model", "cache header"])
def test_a_finding_names_every_row_behind_it(fault):
    direct, routed, code = FAULTS[fault]
    run = run_of(direct, routed)
    [finding] = [finding for finding in response_findings(run, diff_run(run)) if finding.code == code]
    assert finding.rows == tuple(row.id for row in run.rows)
    assert CODES[code].remedy in finding.remedy


def test_every_code_that_is_reported_is_in_the_table_and_no_other():
    makers = re.compile(r"Finding|Issue|Verdict|verdict|_?finding(_in|_of)?|from_pairs|from_line|_about")
    reported, spelt = {one.code for one in CAPABILITIES.values()}, set()
    for path in Path(capkit.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and path != Path(capkit.findings.__file__):
                spelt.add(node.value)
            if isinstance(node, ast.Call) and makers.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
                words = (one.value for one in node.args[:2] if isinstance(one, ast.Constant))
                reported |= {word for word in words if re.fullmatch(r"[a-z]+(_[a-z]+)+", str(word))}
    assert reported - {"not_verified", "round_tripped"} <= CODES.keys() <= spelt  # those two are a probe's levels
    assert {"cache_unreported", "stream_buffered", "eval_worse", "empty_run"} <= reported
    assert all(CODES[one.code].remedy for one in CAPABILITIES.values())
