import json
from random import Random

import pytest
from answers import MODEL, chat, cited, fresh, function, message, text, thinking, tool
from msgspec.structs import replace

from capkit import CapkitError
from capkit.apis.usage import read_usage
from capkit.calls import Row
from capkit.checks import response_cache_findings, response_findings
from capkit.diff import diff_run, drill_down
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


def timed(ttft_s, last_s, *blocks):
    times = {"stream": True, "ttft_s": ttft_s, "last_content_s": last_s, "total_s": last_s, "content_events": 40}
    return lambda _: (message(*blocks, usage={"output_tokens": 300}), times)


def failing(error, every):
    return lambda n: (message(), {"stream": True, "error": None if n % every else error})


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
    "no stop reason": (plain, lambda _: message(stop_reason=None), "field_lost"),
    "retyped": (thinks, lambda n: message(thinking(thinking=fresh() if n else {"a": 1}), text()), "type_changed"),
    "cut off": (cut("max_tokens"), cut("end_turn"), "stop_reason_collapsed"),
    "refusal": (ends("refusal"), lambda _: chat(), "stop_reason_collapsed"),
    "pause": (ends("pause_turn"), ends("end_turn"), "stop_reason_collapsed"),
    "unannounced call": (calls_two, lambda _: message(tool(), tool(), stop="end_turn"), "stop_reason_collapsed"),
    "buffered": (timed(0.3, 3.0), timed(3.1, 3.11), "stream_buffered"),
    "truncated": (failing(None, 1), failing("stream_truncated", 2), "stream_truncated"),
    "errors": (failing(None, 1), failing("http_500", 2), "errors_higher"),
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
    "both fail": (failing("http_529", 2),) * 2,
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
    assert found(*sides, rows=3) == {("review", "field_lost")}
    run = run_of(*sides, rows=3, runs=2)
    assert [(f.severity, f.count, f.of) for f in response_findings(run, diff_run(run))] == [("loss", 3, 3)]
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
    show_diffs.path_report(run, diffs)
    monkeypatch.setattr(show_diffs.notebook, "is_watched", lambda: False)
    show_diffs.payloads(run, diffs, 0)
    assert "11/11" in str(shown) and "private&lt;" not in str(shown)
    monkeypatch.setattr(show_diffs.notebook, "is_watched", lambda: True)
    show_diffs.payloads(run, diffs, 0)
    assert "&lt;b&gt;private" in shown[-1][0] and shown[-1][1]["metadata"] == {"capkit": "private"}
    with pytest.raises(CapkitError, match="no line 99"):
        show_diffs.payloads(run, diffs, 99)
