"""The gate on run records: comparison, modes, evidence and blessing."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support_workflow import APPROVAL, CONTRACT, capkit, codes, write

from capkit.contracts.compare import RATIO_CODE
from capkit.contracts.contract import read_contract
from capkit.contracts.record import read_baseline, read_records

FINGERPRINTS = {"system_policy": "aa", "tool_schema": "bb", "knowledge_pack": "cc", "message_count": 3}


def run(cached=8000, output=400, retries=0, fallback=False, **fields):
    """A record with only the fields of the common recipe."""
    step = {"input_tokens": 10_000, "cached_input_tokens": cached, "output_tokens": output, "retry_count": retries}
    return {
        "run_id": "ci_1",
        "contract_id": CONTRACT["contract_id"],
        "checked_at": "2026-09-07T13:10:10Z",
        "requested_model": "deepseek-v4-pro",
        "resolved_model": "deepseek-v4-pro",
        "provider_family": "DeepSeek",
        "pricing_version": CONTRACT["pricing_version"],
        "effective_group": "vip",
        "segment_fingerprints": FINGERPRINTS,
        "steps": [{"step_name": "draft", "fallback_used": fallback, **step}],
        "totals": step,
        "verdict": "pass",
    } | fields


def check(candidate, *more, mode="enforce", baseline=None, contract=CONTRACT):
    write("contract.json", contract)
    write("candidate.json", candidate)
    if baseline or not Path("baseline.json").exists():
        write("baseline.json", baseline or run())
    return capkit("check", "contract.json", "candidate.json", "--baseline", "baseline.json", "--mode", mode, *more)


def bless(candidate, *options):
    write("contract.json", CONTRACT)
    return capkit("bless", "contract.json", write("new.json", candidate), "--baseline", "baseline.json", *options)


def stored(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("candidate", "verdict", "code", "cause"),
    [
        (run(cached=7000, output=1800, retries=1), "pass", None, None),
        (run(segment_fingerprints=FINGERPRINTS | {"user_question": "zz"}), "pass", None, None),
        (run(cached=6999), "fail", "cached_input_ratio_below_contract", "route"),
        (
            run(segment_fingerprints=FINGERPRINTS | {"tool_schema": "x"}),
            "fail",
            "stable_segment_changed",
            "segment_changed",
        ),
        (run(pricing_version="new"), "review", "pricing_version_changed", None),
        (run(resolved_model="deepseek-v4-flash"), "review", "resolved_model_changed", "route"),
        (run(requested_model="deepseek-v4-flash"), "review", "requested_model_changed", "route"),
        (run(provider_family="Qwen"), "review", "model_family_changed", "route"),
        (run(resolved_model=None), "review", "resolved_model_changed", None),
        (run(run_id=9482), "pass", None, None),
        (run(effective_group="default"), "review", "effective_group_changed", None),
        (run(retries=2), "review", "retry_count_above_contract", None),
        (run(output=1801), "review", "output_tokens_above_contract", None),
        (run(fallback=True), "review", "fallback_used", "route"),
        (run(cached=None), "fail", "usage_unreported", None),
        (run(output=None), "review", "usage_unreported", None),
        (run(cached=10_001), "fail", "usage_inconsistent", None),
        (run(steps=run(cached=0)["steps"]), "fail", "usage_inconsistent", None),
        (run(steps=[], totals={"input_tokens": 0, "cached_input_tokens": 0}), "fail", "empty_run", None),
        (run(contract_id="other"), "fail", "contract_mismatch", None),
    ],
)
def test_each_check(candidate, verdict, code, cause):
    result = check(candidate)
    assert (result.json["verdict"], codes(result.json), result.json["cause"]) == (verdict, {code} - {None}, cause)
    assert result.exit_code == (verdict == "fail")


def test_a_segment_missing_from_both_sides_fails():
    neither = run(segment_fingerprints={"system_policy": "aa", "tool_schema": "bb"})
    report = check(neither, baseline=neither).json
    assert (report["verdict"], codes(report)) == ("fail", {"stable_segment_missing"})


def test_a_records_model_outweighs_the_family_that_it_claims():
    other = run(resolved_model="glm-5")
    assert codes(check(other, baseline=other).json) == {"model_family_changed"}


def test_a_baseline_of_another_contract_fails():
    assert codes(check(run(), baseline=run(contract_id="other")).json) == {"contract_mismatch"}


def test_a_baseline_that_was_no_better_does_not_accuse_the_route():
    assert check(run(cached=6000), baseline=run(cached=6000)).json["cause"] == "threshold"


def test_fingerprints_made_in_two_ways_do_not_accuse_the_prompt():
    ours = run(segment_fingerprints=dict.fromkeys(FINGERPRINTS, "dd"), fingerprint_method="capkit-1")
    report = check(ours).json
    assert (report["verdict"], codes(report), report["cause"]) == ("fail", {"fingerprints_not_comparable"}, None)


def test_stated_pricing_evidence_is_checked():
    report = check(run(), "--pricing-version", "b2", "--group", "default").json
    assert codes(report) == {"pricing_version_changed", "effective_group_changed"}
    assert report["pricing_checked_at"] == run()["checked_at"]


@pytest.mark.parametrize(("mode", "exit_code"), [("observe", 0), ("review", 0), ("enforce", 1)])
def test_every_mode_writes_evidence_and_leaves_the_baseline_alone(mode, exit_code):
    result = check(run(cached=4200), "--out", "evidence", mode=mode)
    assert (result.exit_code, stored("evidence/report.json")) == (exit_code, result.json)
    assert (stored("evidence/record.json")["verdict"], stored("baseline.json")) == ("fail", run())
    assert Path("evidence/comment.md").exists() == (mode != "observe")


def test_a_mode_is_read_in_any_case_and_a_misspelt_one_is_refused():
    assert check(run(cached=0), mode="Enforce").exit_code == 1
    misspelt = check(run(), mode="enforec")
    assert (misspelt.exit_code, "Did you mean `enforce`" in misspelt.stderr) == (2, True)


def test_a_comment_keeps_other_peoples_text_inert():
    check(run(resolved_model="x` | @all <img src=x>\n# [a](b)"), "--out", "evidence", mode="review")
    comment = Path("evidence/comment.md").read_text(encoding="utf-8")
    assert "`x @all img src=x # [a](b)` answered" in comment
    assert "Owner: `platform-ai`" in comment


def test_evidence_never_replaces_a_baseline():
    check(run())
    result = capkit("check", "contract.json", "candidate.json", "--baseline", write("record.json", run()), "--out", ".")
    assert (result.exit_code, stored("record.json")) == (2, run())


@pytest.mark.parametrize(("mode", "exit_code"), [("observe", 0), ("enforce", 2)])
def test_without_a_baseline_it_says_how_to_make_one(mode, exit_code):
    files = write("contract.json", CONTRACT), write("candidate.json", run())
    result = capkit("check", *files, "--baseline", "none.json", "--mode", mode)
    assert (result.exit_code, result.json["verdict"]) == (exit_code, "review")
    assert "capkit bless" in result.stderr
    assert not Path("none.json").exists()


def test_a_crash_is_not_a_failed_gate(monkeypatch):
    monkeypatch.setattr("capkit.contracts.find_issues", lambda *_: {}["a prompt"])
    result = check(run())
    assert (result.exit_code, "KeyError" in result.stderr, "a prompt" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("contract", "candidate", "message"),
    [
        (CONTRACT | {"minimum_cached_input_ratio": 70}, run(), "write 0.7"),
        (CONTRACT | {"max_retry_count": 1}, run(), "Did you mean `maximum_retry_count`"),
        (CONTRACT | {"segments": {"knowledge_pack": "system["}}, run(), "segments.knowledge_pack"),
        (CONTRACT | {"format": 2}, run(), "Upgrade capkit"),
        (run(), CONTRACT, "Name the contract first"),
        (CONTRACT, run(cached=-1), "cached_input_tokens"),
        (CONTRACT, run(format=2), "Upgrade capkit"),
    ],
)
def test_bad_input_is_explained(contract, candidate, message):
    result = check(candidate, contract=contract)
    assert (result.exit_code, message in result.stderr) == (2, True)


@given(
    st.sampled_from(
        [("contract", key) for key in CONTRACT] + [(side, key) for side in ("new", "old") for key in run()]
    ),
    st.sampled_from([None, -1, 0, 1e300, True, "", "x", [], [{}], [None], {}, {"a": []}]),
)
def test_junk_in_any_field_gives_a_verdict_or_an_explanation(place, junk):
    files = {"contract": CONTRACT, "new": run(), "old": run()}
    files[place[0]] = files[place[0]] | {place[1]: junk}
    result = check(files["new"], "--out", "evidence", baseline=files["old"], contract=files["contract"])
    assert result.json or (result.exit_code == 2 and "Stopped without" not in result.stderr)


def test_the_monthly_cost_counts_only_calls_that_production_would_find_warm():
    assert check(run(cached=4200)).json["monthly_usd"] is None
    prices = "[prices]\ninput = 3.0\noutput = 15.0\ncache_read = 0.3\ncache_write = 3.0\ncache_write_1h = 3.0\n"

    def monthly_usd(traffic):
        Path("capkit.toml").write_text(f"{prices}[traffic]\narrivals = 'even'\n{traffic}", encoding="utf-8")
        return check(run(cached=4200)).json["monthly_usd"]

    assert monthly_usd("calls_per_day = 4000") == pytest.approx(3800 * 2.7e-6 * 3999 * 30, abs=0.01)
    assert monthly_usd("calls_per_day = 12") == 0
    times = "\n".join(
        f"{1_800_000_000 + 60 * minute},{name}" for minute in range(2880) for name in ("support_summary", "x")
    )
    Path("arrivals.csv").write_text(f"timestamp,workload\n{times}", encoding="utf-8")
    assert monthly_usd("log = 'arrivals.csv'") == pytest.approx(3800 * 2.7e-6 * 1440 * 30, rel=0.001)


def test_blessing_keeps_the_history():
    first = bless(run(), *APPROVAL)
    second = run(run_id="ci_2", cached=4200, segment_fingerprints=FINGERPRINTS | {"system_policy": "new"})
    change = {
        "baseline_change_id": "b2",
        "reason": "R",
        "expected_effect": "E",
        "approved_by": "A",
        "rollback_signal": "S",
    }
    assert "still outside the contract" in bless(second, "--change", write("change.json", change)).stderr
    changes = stored("baseline.json")["baseline_changes"]
    assert [entry["baseline_change_id"] for entry in changes] == [first.json["baseline_change_id"], "b2"]
    assert (changes[1]["replaced"]["run_id"], changes[1]["pricing_version"]) == ("ci_1", CONTRACT["pricing_version"])
    assert check(run(segment_fingerprints=second["segment_fingerprints"])).json["verdict"] == "pass"


@pytest.mark.parametrize("left_out", range(0, 8, 2))
def test_blessing_needs_all_four_statements(left_out):
    for options in (APPROVAL[:left_out] + APPROVAL[left_out + 2 :], [*APPROVAL, APPROVAL[left_out], " "]):
        result = bless(run(), *options)
        assert (result.exit_code, APPROVAL[left_out] in result.stderr) == (2, True)
    assert not Path("baseline.json").exists()


@pytest.mark.parametrize("unfit", [run(cached=None), run(contract_id="x"), run(varying_segments={"tool_schema": 2})])
def test_an_unfit_run_is_not_blessed(unfit):
    write("baseline.json", run())
    assert (bless(unfit, *APPROVAL).exit_code, stored("baseline.json")) == (2, run())


@pytest.mark.parametrize("other", [CONTRACT, run(contract_id="other")])
def test_blessing_replaces_nothing_but_this_contracts_baseline(other):
    write("baseline.json", other)
    assert (bless(run(), *APPROVAL).exit_code, stored("baseline.json")) == (2, other)


def test_a_failed_write_leaves_the_old_baseline(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write("baseline.json", run())
    monkeypatch.setattr("os.fsync", full)
    assert (bless(run(run_id="ci_2"), *APPROVAL).exit_code, stored("baseline.json")) == (2, run())


def test_an_edited_baseline_is_noticed():
    bless(run(), *APPROVAL)
    edit = {"segment_fingerprints": FINGERPRINTS | {"tool_schema": "new"}}
    assert codes(check(run(**edit), baseline=stored("baseline.json") | edit).json) == {"baseline_edited"}


def test_files_of_format_1_open_whole_and_keep_their_verdict():
    """Users have committed such files. Never remake the fixtures: fix the code, or add a folder for a new format."""
    folder = Path(__file__).parent / "fixtures" / "format-1" / "gate"
    contract, baseline, record = (folder / f"{name}.json" for name in ("contract", "baseline", "record"))
    blessed, changes = read_baseline(baseline)
    assert holds(msgspec.to_builtins(read_contract(contract)) | {"format": 1}, stored(contract))
    assert holds(msgspec.to_builtins(blessed) | {"baseline_changes": msgspec.to_builtins(changes)}, stored(baseline))
    assert holds(msgspec.to_builtins(read_records(record)[0]), stored(record))

    failed = capkit("check", contract, record, "--baseline", baseline)
    assert (failed.exit_code, failed.json["changed_segments"]) == (1, ["system_policy"])
    assert codes(failed.json) == {"stable_segment_changed", "stable_segment_varies", RATIO_CODE}
    # The calls that were blessed must still give the same fingerprints, and the baseline the same seal.
    assert capkit("check", contract, folder / "calls.jsonl", "--baseline", baseline).json["verdict"] == "pass"


def test_the_blessed_calls_give_the_record_that_format_1_stored():
    folder = Path(__file__).parent / "fixtures" / "format-1" / "gate"
    capkit("check", folder / "contract.json", folder / "calls.jsonl", "--out", "evidence")
    fields = ("segment_fingerprints", "fingerprint_method", "steps", "totals", "reuse", "traffic_share")
    made, kept = stored("evidence/record.json"), stored(folder / "baseline.json")
    assert holds(made, {name: kept[name] for name in fields})


def holds(opened, kept):
    """Whether all that was stored is there. A later release may add fields."""
    if isinstance(kept, dict):
        return all(key in opened and holds(opened[key], value) for key, value in kept.items())
    if isinstance(kept, list):
        return len(opened) == len(kept) and all(map(holds, opened, kept))
    return opened == kept


def test_a_draft_from_records_allows_for_a_cold_start():
    warm = run(
        cached=9000, steps=run(cached=9000)["steps"] * 5, totals={"input_tokens": 50_000, "cached_input_tokens": 45_000}
    )
    other = warm | {"segment_fingerprints": FINGERPRINTS | {"message_count": 4}}
    drafted = capkit("draft", write("records.jsonl", warm, other)).json
    assert drafted["stable_segments"] == CONTRACT["stable_segments"]
    assert drafted["minimum_cached_input_ratio"] == 0.54  # 0.9 warm, 0.72 with one cold call, 0.54 with two


def test_a_check_of_two_records_imports_nothing_heavy():
    check(run())
    command = [sys.executable, "-X", "importtime", "-m", "capkit", "check", "contract.json", "candidate.json"]
    done = subprocess.run([*command, "--baseline", "baseline.json"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"click", "pandas", "numpy", "aiohttp", "genai_prices", "IPython"} == {"click"}
