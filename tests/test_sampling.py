import csv
import json
import os
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from click.testing import CliRunner
from json_lines import write_lines

from capkit.cli import main
from capkit.logs import read_logs
from capkit.logs.coverage import redaction_note
from capkit.logs.sampling import sample_logs
from capkit.notebook import example
from capkit.sample import read_sample
from capkit.trace import read_trace

START_S = 1_800_000_000
MARKER = {"cache_control": {"type": "ephemeral"}}


def call(number, workload="support", **fields):
    request = {"model": "claude-sonnet-4-6", "max_tokens": 9, "system": "Help."}
    request["messages"] = [{"role": "user", "content": f"Question {number}"}]
    return {"timestamp": START_S + number, "workload": workload, "request": request | fields}


def write(entries, name="log.jsonl"):
    return write_lines(name, entries)


def run(*arguments):
    return CliRunner().invoke(main, ["sample", *arguments])


def arrivals():
    return list(csv.DictReader(Path("s.arrivals.csv").read_text(encoding="utf-8").splitlines()))


def test_rare_shapes_are_kept_and_weights_give_back_the_true_counts():
    entries = [call(n) for n in range(1500)] + [call(n, "triage") for n in range(480)]
    entries[700:700] = [call(n, stream=True) for n in range(19)] + [call(0, thinking={"type": "adaptive"})]
    coverage = sample_logs(write(entries), "s.jsonl", size=100)
    rows = read_sample("s.jsonl").rows
    calls = defaultdict(float)
    for row in rows:
        calls[row.workload, "stream" in row.request, "thinking" in row.request] += row.weight
    assert len(rows) == 100
    assert sorted(calls.values()) == pytest.approx([1, 19, 480, 1500])
    assert [shape.share for shape in coverage.strata] == [0.75, 0.24, 0.0095, 0.0005]
    assert 60 <= coverage.strata[0].rows <= 85 and coverage.strata[2].rows >= 4
    assert [row.timestamp_s for row in rows] == sorted(row.timestamp_s for row in rows)
    assert len(arrivals()) == 2000


def test_the_draw_is_seeded_and_even_over_the_log():
    log = write(call(n) for n in range(1000))
    samples = []
    for seed in (0, 0, 1):
        sample_logs(log, "s.jsonl", size=200, seed=seed)
        samples.append([row.timestamp_s - START_S for row in read_sample("s.jsonl").rows])
    assert samples[0] == samples[1] != samples[2]
    assert all(32 <= count <= 68 for count in Counter(time_s // 250 for time_s in samples[0]).values())


def test_only_the_workloads_and_models_asked_for_are_sampled_and_traced():
    models = ["claude-sonnet-4-6", "us.anthropic.claude-haiku-4-5", "gpt-5.4"]
    log = write(call(n, "abc"[n // 3], model=models[n % 3]) for n in range(9))
    run(log, "-o", "s.jsonl", "--workload", "a", "--workload", "c", "--model", "Claude-*")
    assert [row.timestamp_s - START_S for row in read_sample("s.jsonl").rows] == [0, 1, 6, 7]
    assert (read_trace("s.trace.npz").calls["time_s"] - START_S).tolist() == [0, 1, 6, 7]
    misspelt = run(log, "-o", "other.jsonl", "--workload", "a", "--workload", "d")
    assert (misspelt.exit_code, Path("other.jsonl").exists()) == (2, False)
    assert "--workload d fits no call. The log has: a, b, c." in misspelt.output


def test_size_holds_with_more_shapes_than_rows():
    entries = [call(n, model=f"m{n % 10}") for n in range(100)] + [call(0, "rare")]
    result = run(write(entries), "-o", "s.jsonl", "-n", "3")
    assert Counter(row.workload for row in read_sample("s.jsonl").rows) == {"support": 2, "rare": 1}
    assert "21 of the log's 101 calls" in result.output and "--size 11" in result.output


@pytest.mark.parametrize("order", [list, reversed])
def test_interleaved_conversations_are_found_and_kept_in_runs(order):
    histories, entries = defaultdict(list), []
    for turn in range(8):
        for talk in range(40):
            text = "yes" if turn % 2 else f"Talk {talk}, turn {turn}"
            marked = {"role": "user", "content": [{"type": "text", "text": text, **MARKER}]}
            entries.append(call(turn * 40 + talk, messages=[*histories[talk], marked]))
            histories[talk] += [{"role": "user", "content": text}, {"role": "assistant", "content": f"Answer {talk}"}]
    sample_logs(write(order(entries)), "s.jsonl", size=40)
    talks = defaultdict(list)
    for row in read_sample("s.jsonl").rows:
        talks[row.conversation].append(divmod(int(row.timestamp_s - START_S), 40))
    assert set(Counter(arrival["conversation"] for arrival in arrivals()).values()) == {8}
    for turns in talks.values():
        assert len({talk for _, talk in turns}) == 1
        assert [turn for turn, _ in turns] in ([0, 1, 2, 3], [4, 5, 6, 7], list(range(8)))


def test_few_shot_prompts_are_no_conversation():
    shots = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
    sample_logs(write(call(n, messages=[*shots, {"role": "user", "content": str(n)}]) for n in range(9)), "s.jsonl")
    assert {row.conversation for row in read_sample("s.jsonl").rows} == {None}


@pytest.mark.parametrize("place", ["system", "messages"])
def test_the_prefix_of_an_arrival_ends_at_the_marker(place):
    def prompt(marked, after):
        blocks = [{"type": "text", "text": marked, **MARKER}, {"type": "text", "text": after}]
        return {place: blocks if place == "system" else [{"role": "user", "content": blocks}]}

    texts = [("Help.", "09:00"), ("Help.", "09:01"), ("Help. 09:02", "")]
    sample_logs(write(call(0, **prompt(*pair)) for pair in texts), "s.jsonl")
    first, second, third = (arrival["prefix"] for arrival in arrivals())
    assert first == second != third


def test_what_is_left_out_is_counted_with_its_reason():
    deep = "x"
    for _ in range(140):
        deep = [deep]
    entries = [
        call(0) | {"id": "r1", "response": {"type": "message", "content": []}},
        call(1) | {"id": "r1"},
        call(2) | {"status": 429},
        call(3) | {"response_cached": True},
        call(4, system="Help ... (litellm_truncated skipped 900 chars) ... now."),
        call(5, tools=deep),
        {"timestamp": START_S, "workload": "support", "usage": {"input_tokens": 5}},
    ]
    Path(log := write(entries)).write_bytes(Path(log).read_bytes() + b'{"torn')
    output = run(log, "-o", "s.jsonl").output
    rows = read_sample("s.jsonl").rows
    assert [(row.id, row.weight, row.responses) for row in rows] == [("r1.1", 1, {}), ("r1.2", 1, {})]
    reasons = ["failed", "response cache", "LiteLLM cut", "levels deep", "no request body", "not valid JSON"]
    for line, reason in enumerate(reasons, 3):
        assert any(reason in text and text.endswith(f"line {line}") for text in output.splitlines())
    assert "duplicate id, first at log.jsonl, line 2" in output
    assert "2 of the log's 5 calls" in output and len(arrivals()) == 5


def test_redaction_is_on_by_default_and_names_signed_rows():
    signed = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}
    headers = {"Authorization": "Bearer SECRET", "anthropic-beta": "b"}
    entries = [
        call(0, "Acme", system="Mail ann@shop.example of Acme.", messages=[signed]) | {"headers": headers},
        call(1, messages=[signed]),
    ]
    output = run(write(entries), "-o", "s.jsonl", "--redact", "Acme").output
    written = output + "".join(path.read_text(encoding="latin-1") for path in Path().glob("s.*"))
    assert not any(secret in written for secret in ("ann@", "Acme", "SECRET"))
    assert "e-mail address 1" in output and "Names" in output and "entry-1" in output and "entry-2" not in output
    assert read_sample("s.jsonl").rows[0].headers == {"anthropic-beta": "b"}
    assert "Not redacted" in run("log.jsonl", "-o", "s.jsonl", "--no-redact").output
    assert read_sample("s.jsonl").rows[0].request == entries[0]["request"]
    assert "SECRET" not in Path("s.jsonl").read_text(encoding="utf-8")


def test_outputs_are_private_and_never_replace_a_log():
    log = write([call(0)])
    assert run(log, "-o", "s.jsonl").exit_code == 0
    if os.name == "posix":
        assert [path.stat().st_mode & 0o777 for path in Path().glob("s.*")] == [0o600] * 4
    before = {path: path.read_bytes() for path in Path().iterdir()}
    refused = run(log, "-o", f"./{log}")
    assert refused.exit_code == 2 and "one of the logs" in refused.output
    nothing = run(write([call(0) | {"status": 500}], "failed.jsonl"), "-o", "s.jsonl")
    assert nothing.exit_code == 2 and "no call can be replayed" in nothing.output
    assert run(log, "-o", "s.jsonl", "--redact", "(").exit_code == 2
    Path("failed.jsonl").unlink()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_arrivals_are_removed_when_they_would_understate_the_traffic():
    sample_logs(write(call(n) for n in range(40)), "s.jsonl", size=10)
    sample_logs("s.jsonl", "smaller.jsonl", size=5)
    assert sum(row.weight for row in read_sample("smaller.jsonl").rows) == pytest.approx(40)
    assert not Path("smaller.arrivals.csv").exists()
    sample_logs(write([call(0), call(1)["request"]]), "s.jsonl")
    assert not Path("s.arrivals.csv").exists()


def test_resampling_keeps_and_redacts_the_body_for_each_route():
    own = call(0, system="Mail ann@shop.example.")["request"]
    sample_logs(write([call(0) | {"request": own, "requests": {"gateway": own | {"model": "alias"}}}]), "s.jsonl")
    (row,) = read_sample("s.jsonl").rows
    assert row.requests == {"gateway": row.request | {"model": "alias"}} and "ann@" not in row.request["system"]


def test_a_duplicate_id_is_named_without_being_shown():
    output = run(write([call(n) | {"id": "ann lee"} for n in range(2)]), "-o", "s.jsonl").output
    assert "duplicate id, first at log.jsonl, line 2" in output and "ann" not in output


def test_a_litellm_log_tells_what_the_gateway_calls_its_models():
    log = Path(__file__).parent / "fixtures" / "logs" / "litellm_payloads.jsonl.gz"
    (line,) = [line for line in run(str(log), "-o", "s.jsonl").output.splitlines() if "models = " in line]
    assert tomllib.loads(line) == {"models": {"claude-sonnet-4-6": "claude", "gpt-5.4": "gpt"}}


def test_the_example_log_is_whole_timed_and_marked_as_simulated():
    calls = list(read_logs(example("log.jsonl")))
    assert all(
        call.simulated and call.row.timestamp_s and call.usage.input_tokens and not call.problem for call in calls
    )
    sample_logs(example("log.jsonl"), "s.jsonl")
    prefixes = defaultdict(set)
    for arrival in arrivals():
        prefixes[arrival["workload"]].add(arrival["prefix"])
    assert len(prefixes["support"]) == 1 < len(prefixes["drafting"])


def test_numbers_at_the_edge_of_64_bits_can_be_written():
    sample_logs(write(call(n, user=2**64 - 1 - n) | {"weight": 1e308} for n in range(3)), "s.jsonl")
    assert all(row.request["user"] < 2**63 for row in read_sample("s.jsonl").rows)


def note(path="s.jsonl"):
    return redaction_note(Path(path), read_sample(path).sha256)


def test_the_note_says_what_was_replaced_in_this_very_sample():
    log = write([call(0, system="Mail ann@shop.example, SSN 536-22-8174."), call(1)])
    sample_logs(log, "s.jsonl")
    assert note() == "The sample was redacted in 1 of 2 rows (distinct values: e-mail address 1, national id number 1)."
    write([call(2)], "s.jsonl")
    assert "cannot tell" in note() and "another sample" in note()
    sample_logs(log, "s.jsonl", redact=False)
    assert "was not redacted" in note()
    sample_logs(write([call(0)]), "s.jsonl")
    assert "found nothing" in note()
    assert "no record" in note(log)


def test_the_note_survives_an_old_or_damaged_coverage_file_and_quotes_none():
    stored = sample_logs(write([call(0, system="Mail ann@shop.example.")]), "s.jsonl").stored()
    old = {key: value for key, value in stored.items() if key != "sample_sha256"}
    for content in (json.dumps(old), json.dumps(stored | {"format": 99}), "[]", '{"torn', ""):
        Path("s.coverage.json").write_text(content, encoding="utf-8")
        assert "cannot tell" in note()
    Path("s.coverage.json").write_text(json.dumps(stored | {"replaced": {"Ann Lee": 1}}), encoding="utf-8")
    assert "Ann" not in note()
