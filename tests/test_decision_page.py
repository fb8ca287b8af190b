"""From evidence to one decision: what blocks a workload, fixed costs, the first screen, and `capkit compare`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from json_lines import write_lines
from msgspec.structs import replace
from scripted import request_body

import capkit
from capkit.cli import main
from capkit.config import Config, Replay, Route
from capkit.config.sections import Probe, Rule, Sandbox, Traffic
from capkit.errors import CapkitError
from capkit.evals.compare import compare_trials
from capkit.probes import run_probes
from capkit.report import write_report
from capkit.sandbox import serve_gateway, serve_provider
from capkit.show import decision, replay


def write_inputs(**fields):
    cached = [{"workload": "support", "request": request_body(f"Case {n}", **fields)} for n in range(12)]
    short = {"model": "claude-sonnet-4-6", "max_tokens": 20}
    asks = [[{"role": "user", "content": f"Reply with exactly: OK {n}"}] for n in range(30)]
    plain = [{"workload": "triage", "request": short | {"messages": ask}} for ask in asks]
    write_lines("s.jsonl", cached + plain[:8])
    tasks = [
        row | {"workload": name, "grader": "contains", "expected": "OK"}
        for name in ("support", "triage")
        for row in plain
    ]
    write_lines("tasks.jsonl", tasks)


def on_sandbox(*faults, **rule):
    return Config(sandbox=Sandbox(faults, pace=0), traffic=Traffic(calls_per_day=4000), rule=Rule(30, **rule))


def decided(config, **more):
    found = capkit.evaluate(config, tasks="tasks.jsonl", runs=1, replay_run="replay", **more)
    return found, json.loads((found.scores.folder / "summary.json").read_bytes())["routes"]["gateway"]


@pytest.mark.parametrize(
    ("rule", "moving"),
    [
        ({}, []),
        ({"accept": ("prompt_inflated",)}, ["support", "triage"]),
        ({"decline_on": ("cache",)}, ["support", "triage"]),
    ],
)
def test_any_loss_holds_a_workload_back_unless_the_rule_accepts_it(rule, moving):
    write_inputs()
    config = on_sandbox("prompt-injected", **rule)
    capkit.investigate("s.jsonl", config, "replay")
    gateway = decided(config)[1]
    assert gateway["migrate_workloads"] == moving
    assert [one["codes"] for one in gateway["exceptions"]] == [["prompt_inflated"]] * (2 - len(moving))


def test_the_rule_refuses_a_code_that_does_not_exist():
    with pytest.raises(ValueError, match="Did you mean `signature_lost`"):
        Rule(accept=("signature_lots",))


@pytest.mark.parametrize(("limit_usd", "moving"), [(500, ["triage"]), (300, [])])
def test_a_fixed_cost_is_due_once_anything_moves_and_a_discount_is_not_a_loss(limit_usd, moving, capsys):
    write_inputs()
    with serve_provider(pace=0) as provider, serve_gateway(provider.url, ["marker-stripped"]) as gateway:
        licensed = Route("messages", gateway.url, prices={"fee_percent": -10, "fixed_monthly_usd": 400})
        routes = {"direct": Route("messages", provider.url), "gateway": licensed}
        config = Config(routes, traffic=Traffic(calls_per_day=4000), rule=Rule(30, limit_usd))
        replayed = capkit.investigate("s.jsonl", config, "replay")
        found, summary = decided(config)
    lines = {(one["route"], one["workload"]): one for one in replayed.study.workloads}
    triage_usd = lines["gateway", "triage"]["monthly_gap_usd"]
    assert triage_usd == pytest.approx(-0.1 * lines["direct", "triage"]["monthly_usd"], abs=0.001)
    parts_usd = triage_usd + lines["gateway", "support"]["monthly_gap_usd"]
    assert replayed.gaps["gap_usd"]["gateway"] == pytest.approx(400 + parts_usd, abs=0.001)
    assert summary["migrate_workloads"] == moving
    assert summary["migrate_monthly_gap_usd"] == (pytest.approx(400 + triage_usd) if moving else None)

    capsys.readouterr()
    replay.verdict(replayed)
    decision.verdict(found)
    decision.data_sent(found)
    shown = capsys.readouterr().out
    assert shown.count('<span class="tag loss">stay</span>') == (2 if moving else 3)
    assert "with USD 400 fixed" in shown and "costs the same" not in shown
    assert f"{gateway.url.removeprefix('http://')}  support (12), triage (8)  20" in shown


def test_compare_tells_fixed_new_and_unverified_losses():
    write_inputs()
    for name, faults in {
        "lossy": ["marker-stripped"],
        "fine": [],
        "hiding": ["marker-stripped", "cache-usage-hidden"],
    }.items():
        capkit.investigate("s.jsonl", on_sandbox(*faults), name)

    def compared(*runs):
        done = CliRunner().invoke(main, ["compare", *runs])
        return done.exit_code, [line.split()[:4] for line in done.output.splitlines()[1:2]], done.output

    assert compared("lossy", "fine")[:2] == (0, [["fixed", "cache_not_delivered", "in", "support"]])
    assert "and is USD 0 a month" in compared("lossy", "fine")[2]
    assert compared("fine/summary.json", "lossy")[:2] == (1, [["new", "cache_not_delivered", "in", "support"]])
    assert compared("lossy", "lossy")[:2] == (0, [["remains", "cache_not_delivered", "in", "support"]])
    assert compared("lossy", "hiding")[:2] == (0, [["unverified", "cache_not_delivered", "in", "support"]])
    assert compared("lossy", "absent")[0] == 2


def saved(*cells):
    """A notebook as JupyterLab saves it. Each cell is its id, its execution count and its output."""
    shown = {"output_type": "display_data", "data": {"text/html": "<p>Result</p>"}, "metadata": {}}
    outputs = {
        "result": [shown],
        "waiting": [shown | {"metadata": {"capkit": "waiting"}}],
        "error": [{"output_type": "error", "ename": "NameError", "evalue": "secret"}],
        None: [],
    }
    code = {"cell_type": "code", "metadata": {}, "source": ["x"]}
    listed = [code | {"id": name, "execution_count": count, "outputs": outputs[kind]} for name, count, kind in cells]
    Path("out.ipynb").write_text(json.dumps({"cells": listed}), encoding="utf-8")
    return "out.ipynb"


@pytest.mark.parametrize(
    "cells",
    [
        [("cell-0", 1, "result"), ("cell-1", None, None)],
        [("cell-0", 1, "waiting"), ("cell-1", 2, "result")],
        [("cell-0", 3, "result"), ("cell-1", 2, "result")],
    ],
)
def test_a_notebook_saved_while_running_or_rerun_in_part_gives_no_report(cells):
    with pytest.raises(CapkitError, match="Run all its cells"):
        write_report(saved(*cells))
    assert "<p>Result" not in Path("out.html").read_text(encoding="utf-8")


def test_a_scratch_cell_voids_no_report():
    cells = [("cell-0", 1, "result"), ("f3a1", 9, "error"), ("77c2", None, None), ("cell-1", 5, "result")]
    page = write_report(saved(*cells)).read_text(encoding="utf-8")
    assert page.count("<p>Result") == 2 and "secret" not in page and "NameError" not in page


@pytest.mark.parametrize(
    ("faults", "sample", "verdicts"),
    [
        (["strict-dropped"], "s.jsonl", {"support": "stay", "triage": "move"}),
        (["strict-dropped"], None, {"support": "unknown", "triage": "unknown"}),
        (["defaults-omitted"], "s.jsonl", {"support": "move", "triage": "move"}),
    ],
)
def test_a_wire_test_holds_back_only_the_workloads_that_would_meet_its_loss(faults, sample, verdicts):
    write_inputs(tools=[{"name": "find", "strict": True, "input_schema": {"type": "object"}}])
    config = replace(on_sandbox(*faults), probe=Probe(capabilities=("strict_tools",)))
    capkit.investigate("s.jsonl", config, "replay")
    run_probes(config, sample, "probes")
    gateway = decided(config, probe_run="probes")[1]
    held = {one["workload"]: "stay" if one["objections"][0]["proven"] else "unknown" for one in gateway["exceptions"]}
    assert dict.fromkeys(gateway["migrate_workloads"], "move") | held == verdicts


STRICT = [{"name": "find", "strict": True, "input_schema": {"type": "object"}}]


def first_screen(found, capsys):
    capsys.readouterr()
    decision.verdict(found)
    return capsys.readouterr().out


def test_a_wire_test_of_other_rows_clears_no_workload(capsys):
    write_inputs()
    Path("s.jsonl").rename("old.jsonl")
    write_inputs(tools=STRICT)
    config = replace(on_sandbox("strict-dropped"), probe=Probe(capabilities=("strict_tools",)))
    capkit.investigate("s.jsonl", config, "replay")
    run_probes(config, "old.jsonl", "old")
    found, gateway = decided(config, probe_run="old")
    assert gateway["decision"] == "inconclusive"
    assert "probes that were given the replay" in first_screen(found, capsys)
    run_probes(config, "s.jsonl", "same")
    assert "loses fields (strict tools)" in first_screen(decided(config, probe_run="same")[0], capsys)


def test_live_probes_hold_back_only_the_workloads_that_use_what_they_lost():
    write_inputs(stop_sequences=["END"])
    config = replace(on_sandbox("param-dropped"), probe=Probe(capabilities=("stop_sequences",), live=True))
    capkit.investigate("s.jsonl", config, "replay")
    run_probes(config, "s.jsonl", "probes")
    gateway = decided(config, probe_run="probes")[1]
    assert (gateway["migrate_workloads"], [one["workload"] for one in gateway["exceptions"]]) == (
        ["triage"],
        ["support"],
    )


def test_a_route_that_the_probes_left_out_is_not_approved(capsys):
    write_inputs()
    with serve_provider(pace=0) as provider, serve_gateway(provider.url, []) as gateway:
        routes = {"direct": Route("messages", provider.url), "gateway": Route("messages", gateway.url)}
        probed = Config(routes, probe=Probe(capabilities=("stop_sequences",)), rule=Rule(30))
        config = replace(probed, routes=routes | {"other": routes["gateway"]})
        capkit.investigate("s.jsonl", config, "replay")
        run_probes(probed, "s.jsonl", "probes")
        found = decided(config, probe_run="probes")[0]
    assert [one.decision.verdict for one in found.comparisons.values()] == ["migrate", "inconclusive"]
    assert "Run the probes on other too" in first_screen(found, capsys)


@pytest.mark.parametrize(
    ("changes", "is_outdated"),
    [
        ({"traffic": Traffic(calls_per_day=400_000)}, True),
        ({"prices": {"*": {"fee_percent": 20}}}, True),
        ({"traffic": None}, False),
        ({"rule": Rule(20, 500)}, False),
    ],
)
def test_costs_that_the_config_has_outdated_are_unknown_until_the_replay_is_read_again(changes, is_outdated, capsys):
    write_inputs()
    config = on_sandbox(max_monthly_usd=500)
    capkit.investigate("s.jsonl", config, "replay")
    config = replace(config, **changes)
    found, gateway = decided(config, run_dir="eval")
    assert gateway["decision"] == ("inconclusive" if is_outdated else "migrate")
    assert ("replay.ipynb again with this config" in first_screen(found, capsys)) == is_outdated
    if is_outdated:
        assert capkit.investigate("s.jsonl", config, "replay").run.calls_before is None
        assert decided(config, run_dir="eval")[1]["decision"] == "migrate"


def test_a_replay_that_stopped_approves_nothing_that_it_has_yet_to_send_and_fixes_nothing(capsys):
    write_inputs()
    capkit.investigate("s.jsonl", on_sandbox("prompt-injected"), "lossy")
    capped = replace(on_sandbox(), replay=Replay(max_usd=0.05, concurrency=1))
    stopped = capkit.investigate("s.jsonl", capped, "replay")
    partial = [line["workload"] for line in stopped.study.workloads if 0 < line["compared_share"] < 1]
    found, gateway = decided(on_sandbox())
    assert partial and not set(partial) & set(gateway["migrate_workloads"])
    assert "% of its rows were compared" in first_screen(found, capsys)
    assert (
        f"unverified prompt_inflated in {partial[0]}" in CliRunner().invoke(main, ["compare", "lossy", "replay"]).output
    )


@pytest.mark.parametrize(
    ("later", "kind"),
    [
        (on_sandbox(), "fixed"),
        (replace(on_sandbox(), replay=Replay(stream=True)), "unverified"),
        (on_sandbox("cache-usage-hidden"), "unverified"),
    ],
)
def test_a_loss_is_fixed_only_if_the_later_replay_could_have_shown_it(later, kind):
    write_inputs()
    capkit.investigate("s.jsonl", on_sandbox("prompt-injected"), "before")
    capkit.investigate("s.jsonl", later, "after")
    assert f"{kind:<11}prompt_inflated in support" in CliRunner().invoke(main, ["compare", "before", "after"]).output


def test_frames_of_different_trials_give_no_verdict_and_a_filter_is_stated(capsys):
    write_inputs()
    whole = capkit.evaluate(on_sandbox(), tasks="tasks.jsonl", runs=1)
    trials = whole.trials[whole.trials["workload"] == "support"]
    rates, pairs, gaps = compare_trials(trials, whole.baseline)
    with pytest.raises(CapkitError, match="not all of the same `trials`"):
        capkit.conclude_eval(whole.scores, trials, whole.rates, pairs, gaps)
    assert "covers 60 of 120 trials" in first_screen(
        capkit.conclude_eval(whole.scores, trials, rates, pairs, gaps), capsys
    )


def test_an_edited_frame_is_a_what_if_that_leaves_the_files_alone(capsys):
    write_inputs()
    config = on_sandbox("marker-stripped")
    found = capkit.investigate("s.jsonl", config, "replay")
    replayed, model = capkit.replay_sample("s.jsonl", config, "replay"), found.study.model
    Path("replay/summary.json").unlink()

    def concluded(calls, windows):
        return capkit.conclude(replayed, calls, found.diffs, model, windows, capkit.monthly_costs(model, windows))

    edited = concluded(found.calls.query("workload == 'triage'"), found.windows.assign(write_chance=1.0))
    assert edited.edited == ("calls", "windows") and not Path("replay/summary.json").exists()
    for other in (edited, found.what_if(calls_per_day=9)):
        replay.verdict(other)
        assert "This is a what-if" in capsys.readouterr().out
    harmless = concluded(found.calls.assign(mine=1), found.windows.sort_values("tokens"))
    assert not harmless.edited and Path("replay/summary.json").exists()


def test_a_call_without_cache_counters_has_no_cost_where_its_row_is_cached():
    write_inputs()
    calls = capkit.investigate("s.jsonl", on_sandbox("cache-usage-hidden"), "replay").calls
    unknown = calls[calls["cost_usd"].isna()]
    assert set(zip(unknown["route"], unknown["workload"], strict=True)) == {("gateway", "support")}
