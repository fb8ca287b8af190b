"""The differ and the checks on what real providers and gateways sent."""

import json
from functools import cache, reduce
from operator import getitem

import pytest
from answers import recorded

from capkit.checks import response_findings
from capkit.diff import diff_run, drill_down
from capkit.runs import recorded_run
from capkit.sample import parse_row


def analyse(rows):
    run = recorded_run([parse_row(row, "test", row["id"]) for row in rows])
    diffs = diff_run(run)
    return run, diffs, response_findings(run, diffs)


@cache
def through(shared_data, route):
    def read(name):
        lines = (shared_data / "gateways" / f"{name}.anthropic.jsonl").read_text(encoding="utf-8").splitlines()
        rows = (row for row in map(json.loads, lines) if row["gateway_response"]["status"] == 200)
        return {f"{row['case']} {row['stream']}": row for row in rows if "turn2" not in row["case"]}

    direct, routed = read("direct.messages"), read(route)
    return analyse(
        {
            "id": case,
            "request": direct[case]["client_request"]["body"],
            "responses": {"direct": direct[case]["gateway_response"]["raw"], "gateway": row["gateway_response"]["raw"]},
        }
        for case, row in routed.items()
        if case in direct
    )


ROUTES = ("litellm.chat", "litellm.responses", "portkey.chat", "portkey-lax.chat")
LOST = {  # by the end of a path or by an ending: whether each route loses it
    "['signature']": (False, False, True, False),
    "['data']": (False, False, True, False),
    "['cited_text']": (False, False, True, False),
    "['encrypted_content']": (False, False, True, False),
    "['cache_read_input_tokens']": (False, False, False, False),
    "['cache_creation_input_tokens']": (False, False, False, False),
    "['ephemeral_1h_input_tokens']": (False, True, True, True),
    "['stop_sequence']": (True, True, True, True),
    "['future_top_field']": (True, True, True, True),
    "'refusal'": (False, False, True, False),
    "'pause_turn'": (True, True, True, False),
    "'model_context_window_exceeded'": (True, True, True, False),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_what_each_translating_gateway_loses(shared_data, route, stream):
    run, diffs, _ = through(shared_data, route)
    diffs = diffs[diffs["stream"] == stream]
    lost = diffs[diffs["verdict"] == "lost"]
    for what, verdicts in LOST.items():
        seen = lost["path"].str.endswith(what).any() or lost["values"].str.startswith(what).any()
        assert seen == verdicts[ROUTES.index(route)], what
    assert ("root['usage']['service_tier']" in set(lost["path"])) == (stream or route != "litellm.chat")
    is_litellm = route.startswith("litellm")
    assert ("17 -> ~24k" in set(diffs["values"])) == is_litellm
    assert ("root['model']" in set(diffs["path"])) == is_litellm
    assert ("reasoning_tokens" in set(diffs[diffs["verdict"] == "added"]["role"])) == is_litellm
    assert {call.error for call in run.calls if call.row.id.startswith("miderr")} == {"stream_error"}


def test_every_line_leads_to_a_field_of_its_last_row(shared_data):
    run, diffs, _ = through(shared_data, "litellm.responses")
    for _, line in diffs[~diffs["stream"] & (diffs["verdict"] != "noise")].iterrows():
        evidence = drill_down(run, line, line["count"] - 1)
        assert evidence.row_id == line["rows"][-1]
        if line["verdict"] != "added":
            assert reduce(getitem, evidence.baseline_keys, evidence.baseline) is not None
        if line["verdict"] != "lost" and line["note"] != "reordered":  # the other API has no such list
            assert reduce(getitem, evidence.routed_keys, evidence.routed) is not None


@pytest.mark.parametrize("route", ["litellm.messages", "litellm-passthrough.messages", "portkey.messages"])
def test_gateways_in_the_providers_own_api_lose_nothing(shared_data, route):
    _, diffs, findings = through(shared_data, route)
    assert set(diffs["path"]) <= {"root['model']"}
    assert {finding.severity for finding in findings} <= {"info"}


def test_real_pairs_give_only_true_losses(shared_data):
    exchanges = {row["id"]: row for row in recorded(shared_data, "exchanges")}
    rows = []
    for pair in recorded(shared_data, "pairs"):
        sides = {side: exchanges[pair[side]] for side in ("direct", "routed")}
        responses = {side: row.get("response") or row["response_sse"] for side, row in sides.items()}
        requests = {"routed": sides["routed"]["request"]}
        rows.append(
            {"id": pair["id"], "request": sides["direct"]["request"], "requests": requests, "responses": responses}
        )
    run, diffs, findings = analyse(rows)
    assert len(run.pairs("routed")) == 155
    # One gateway drops Gemini's signatures, and the other reports a cut-off tool call as a whole one.
    losses = {(finding.code, finding.count) for finding in findings if finding.severity == "loss"}
    assert losses == {("signature_lost", 4), ("stop_reason_collapsed", 2)}
    claude = diffs[diffs["path"] == "root['content'][0]['signature']"]
    assert set(claude["verdict"]) == {"moved"}
    assert claude["to_path"].str.contains("reasoning_details").all()


@pytest.mark.parametrize("api", ["messages", "chat", "responses", "gemini", "converse"])
@pytest.mark.slow
def test_recorded_answers_against_themselves_give_nothing(shared_data, api):
    rows = [row for row in recorded(shared_data, "exchanges") if row["api"] == api and row["status"] == 200]
    run, diffs, findings = analyse(
        {"id": row["id"], "api": api, "request": row["request"], "responses": dict.fromkeys("ab", row["response"])}
        for row in rows
        if "response" in row and row["request"].keys() & {"messages", "input", "contents"}
    )
    assert len(run.pairs("b")) > 100
    assert diffs.empty and not findings
