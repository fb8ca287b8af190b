"""Tracing tools', coding agents' and spreadsheets' logs. The fixtures are from the real tools, run against a mock."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from json_lines import write_lines

from capkit.errors import CapkitError
from capkit.logs import entry, formats, read_logs, spans
from capkit.logs.sampling import sample_logs
from capkit.logs.tracing import trace_logs

FIXTURES = Path(__file__).parent / "fixtures" / "logs"
COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
ISO, EPOCH_S, MODEL = "2027-01-15T08:00:00Z", 1_800_000_000, "claude-sonnet-4-6"
REQUEST = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": 'Say "a, b";\nthen stop.'}]}
REMEDIES = {
    "claude-code-stream-json.jsonl": "~/.claude/projects",
    "codex-exec.jsonl": "running total.*~/.codex/sessions",
    "mitmproxy.flow": "hardump",
    "llm-logs.json": "llm logs.*capkit record",
    "vcr-cassette.yaml": "VCR.*capkit record",
    "anthropic-console-usage.csv": "usage summary",
    "openai-usage-api.json": "usage summary",
    "cloudflare-gateway-logs.json": "Cloudflare",
}


def fixture(name):
    return [json.loads(line) for line in gzip.decompress((FIXTURES / f"{name}.jsonl.gz").read_bytes()).splitlines()]


def read(*logs):
    return list(read_logs([write_lines(f"{number}.jsonl", lines) for number, lines in enumerate(logs)]))


def counts(call):
    return tuple(getattr(call.usage, name) for name in COUNTS)


def totals(calls):
    """Calls, each kind of token, and the calls that can be replayed."""
    sums = [sum(count or 0 for count in column) for column in zip(*map(counts, calls), strict=True)]
    return [len(calls), *sums, sum(call.problem is None for call in calls)]


def test_every_real_log_gives_its_totals_or_says_what_to_give_instead(shared_data):
    folder = shared_data / "logs"
    for name, right in json.loads((folder / "expected.json").read_bytes()).items():
        if name in REMEDIES:
            with pytest.raises(CapkitError, match=REMEDIES[name]):
                trace_logs(folder / name)
            continue
        wanted = [right[key] or 0 for key in ("calls", *COUNTS, "replayable_rows")]
        traced = trace_logs(folder / name).trace.calls
        assert totals(list(read_logs(folder / name))) == wanted, name
        assert [len(traced), *(np.nansum(traced[key]) for key in COUNTS)] == wanted[:-1], name


@pytest.mark.parametrize(
    ("names", "right"),
    [
        (["otel_openinference"], [4, 4808, 2344, 1267, 570, 4]),
        (["otel_logfire"], [4, 4808, 2344, 1267, 572, 0]),
        (["otel_logfire", "otel_logfire"], [4, 4808, 2344, 1267, 572, 0]),
        (["langsmith_runs"], [4, 4808, 2344, 1267, 823, 4]),
        (["claude_code_otel_flat"], [6, 15586, 12729, 2839, 938, 0]),
        (["claude_code_fork", "claude_code_session"], [6, 15586, 12729, 2839, 938, 6]),
        (["claude_code_fork"], [6, 15586, 12729, 2839, 938, 2]),
        (["claude_code_session", "claude_code_fork", "claude_code_otel_flat"], [6, 15586, 12729, 2839, 938, 6]),
        (["codex_session"], [3, 20651, 13568, 0, 470, 0]),
    ],
)
def test_each_call_counts_once_in_separate_files_and_in_one(names, right):
    logs = list(map(fixture, names))
    assert totals(read(*logs)) == right
    assert totals(read([line for log in logs for line in log]))[:-1] == right[:-1]


def test_langsmith_gives_back_the_system_prompt_with_its_marker_but_not_langchains_messages():
    runs = fixture("langsmith_runs")
    first = read(runs)[0]
    assert "cache_control" in first.request["system"][0] and first.request["messages"][0]["role"] == "user"
    framework = runs[1] | {"inputs": {"model": MODEL, "messages": [[{"lc": 1, "kwargs": {"content": "Hi"}}]]}}
    assert totals(read([framework])) == [1, 1206, 0, 1192, 253, 0]


def span(name, parent=None, input_tokens=2000, **attributes):
    given = {"gen_ai.request.model": MODEL, "gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": 5}
    given |= {f"gen_ai.{key.replace('__', '.')}": value for key, value in attributes.items()}
    return {"context": {"trace_id": "t", "span_id": name}, "parent_id": parent, "start_time": ISO, "attributes": given}


@pytest.mark.parametrize(
    ("log", "inputs"),
    [
        ([span("a", "app"), span("b", "app")], [2000, 2000]),
        ([span("a", "app", response__id="r"), span("b", "app", response__id="r")], [2000]),
        ([span("a", "b"), span("b", "c"), span("c")], [2000]),
        ([span("a", "sum"), span("b", "sum"), span("sum", input_tokens=4000)], [2000, 2000]),
        (
            [span("a", "x"), span("agent", operation__name="invoke_agent"), span("e", operation__name="embeddings")],
            [2000],
        ),
        ([span("a", "b"), span("b", input_tokens=700, usage__output_tokens=90)], [2000, 700]),
        ([span("a", input_tokens=10, usage__cache_read_input_tokens=1990)], [2000]),
        ([span("a", usage__cached_tokens=1500), span("b", None, 9, usage__cached_tokens=1500)], [3500, 1509]),
        ([span("a", usage__cached_tokens=1500), span("b", None, 9, usage__cache_hit_tokens=1500)], [2000, 1509]),
        ([span(str(n), None, n, usage__cached_tokens=1500) for n in (9, 2000, 3000)], [1509, 2000, 3000]),
        ([span("a", input_tokens=10, anthropic__usage__cache_read_input_tokens=1990)], [2000]),
        ([span(str(n + 100), "app", response__id=n // 2 + 1) for n in range(1, 20)], [2000] * 10),
    ],
)
def test_spans_of_one_call_are_merged_and_sums_left_out(log, inputs, monkeypatch):
    monkeypatch.setattr(spans, "_HELD", 3)
    assert [call.usage.input_tokens for call in read(log)] == inputs


def test_a_span_is_read_as_each_backend_exports_it():
    given = span("a", usage__cache_read__input_tokens=1500, conversation__id="c")["attributes"]
    tags = [{"key": key, "type": "string", "value": value} for key, value in given.items()]
    for export in (
        {"data": [{"traceID": "t", "spans": [{"spanID": "a", "startTime": EPOCH_S * 10**6, "tags": tags}]}]},
        {"span_id": "a", "start_timestamp": ISO, "attributes": json.dumps(given)},
        {"context.span_id": "a", "start_time": ISO} | {f"attributes.{key}": value for key, value in given.items()},
        {"timestamp": ISO} | given,
        {"spanId": "a", "startTime": [EPOCH_S, 0], "attributes": given},
    ):
        (call,) = read([export])
        assert (counts(call), call.started_s, bool(call.row.conversation)) == ((2000, 1500, None, 5), EPOCH_S, True)


def test_a_zero_that_a_span_leaves_out_is_restored_only_where_the_counter_is_in_use():
    assert [call.usage.cache_read_tokens for call in read([span("a"), span("b")])] == [None, None]
    log = [span("a"), span("b", usage__cache_read__input_tokens=9)]
    assert [call.usage.cache_read_tokens for call in read(log)] == [0, 9]


def test_a_transcripts_request_is_the_one_that_was_sent_or_is_not_replayed():
    sent = json.loads(gzip.decompress((FIXTURES / "claude_code_third_request.json.gz").read_bytes()))
    lines = fixture("claude_code_session")
    third = read(lines)[2]
    sent["messages"][1]["content"][0]["thinking"] = "I should read the notes."
    assert third.row.headers == {"anthropic-beta": ",".join(sent.pop("betas"))}
    assert third.request | {"metadata": None} == sent | {"metadata": None, "system": sent["system"][1:]}
    lines.remove([line for line in lines if line["type"] == "api-request-blob"][2])
    assert [call.problem for call in read(lines)] == [None, None, entry.NOT_REBUILT, entry.NOT_REBUILT]


def test_raw_bodies_are_joined_by_their_index_and_blanked_thinking_is_not_replayed():
    Path("raw").mkdir()
    request, response = "7c5a18d7-ab78-4bf6-8f5f-badb79779221.request.json", "req_01a.response.json"
    Path("raw", request).write_bytes(gzip.decompress((FIXTURES / "claude_code_third_request.json.gz").read_bytes()))
    write_lines(f"raw/{response}", [{"type": "message", "usage": {"input_tokens": 7}}])
    assert totals(list(read_logs("raw"))) == [1, 7, 0, 0, 0, 0]
    write_lines("raw/index.jsonl", [{"timestamp": ISO, "request_file": request, "response_file": response}])
    for paths in ("raw", [f"raw/{request}", f"raw/{response}"]):
        (call,) = read_logs(paths)
        assert (call.usage.input_tokens, call.started_s, call.problem) == (7, EPOCH_S, entry.THINKING_CUT)


def turn(number, output_tokens=50, usage=None, model=MODEL, **fields):
    counted = {"input_tokens": 3, "cache_read_input_tokens": number, "cache_creation_input_tokens": 100}
    counted |= {"cache_creation": {"ephemeral_5m_input_tokens": 100 - number, "ephemeral_1h_input_tokens": number}}
    message = {"id": f"msg_{number:010}", "model": model, "usage": counted | {"output_tokens": output_tokens}}
    message["usage"] |= usage or {}
    return {
        "type": "assistant",
        "sessionId": "s",
        "timestamp": f"2027-01-15T08:00:{number:02}Z",
        "message": message,
    } | fields


COMPACTED = {"iterations": [{"type": "compaction", "input_tokens": 1000, "output_tokens": 9}]}


@pytest.mark.parametrize("odd", [{"speed": "fast"}, {"server_tool_use": {"web_search_requests": 2}}, COMPACTED])
def test_the_quick_way_through_transcripts_traces_what_the_plain_way_does(odd, monkeypatch):
    monkeypatch.setattr(formats, "_HELD_ANSWERS", 1)
    subagent = {"isSidechain": True, "agentId": "a"}
    main = [
        turn(1, 2),
        turn(1),
        turn(2, session_id="s"),
        turn(3, **subagent),
        turn(4, **subagent),
        turn(5),
        turn(6, usage=odd),
    ]
    main += [turn(7, model="<synthetic>"), {"type": "summary"}, {"request": REQUEST, "timestamp": EPOCH_S + 30}]
    paths = [write_lines("a", main), write_lines("b", [turn(n, sessionId="fork") for n in (1, 2, 8, 9)])]
    traced, calls = trace_logs(paths), sorted(read_logs(paths), key=lambda call: call.started_s)
    found = traced.trace.calls
    assert [call.started_s - EPOCH_S for call in calls] == [1, 2, 3, 4, 5, 6, 8, 9, 30]
    assert found["time_s"].tolist() == [call.started_s for call in calls]
    assert traced.ids[:-1].tolist() == [call.row.id for call in calls[:-1]]
    for name in (*COUNTS, "long_write_tokens"):
        np.testing.assert_array_equal(found[name], np.array([getattr(call.usage, name) for call in calls], float))
    assert [traced.trace.groups[at].premiums for at in found["group"]] == [call.usage.premiums for call in calls]
    assert found["searches"].tolist() == [call.usage.server_tool_uses for call in calls]
    talks = found["conversation"].tolist()
    assert ([talks.index(talk) for talk in talks], calls[0].usage.output_tokens) == ([0, 0, 2, 2, 0, 0, 6, 6, 8], 50)


def test_codex_counts_a_repeated_or_inherited_total_once_and_an_equal_one_elsewhere_again():
    meta, *lines = [line for line in fixture("codex_session") if line["type"] != "token_usage_record"]
    later = [line | {"timestamp": ISO} for line in lines]
    fork, other = (meta | {"payload": {"id": name}} for name in ("fork", "other"))
    named_fork = meta | {"payload": {"id": "fork", "forked_from_id": meta["payload"]["id"]}}
    calls = read([meta, *lines[:-1], later[-3]])
    assert [(call.model, call.usage.input_tokens) for call in calls] == [("gpt-5.4", 6856), ("gpt-5.4", 6883)]
    for start, count in (([fork, meta], 3), ([named_fork], 3), ([other], 5)):
        assert len(read([meta, *lines[:-1]], [*start, *later])) == count


@pytest.mark.parametrize(
    "counters",
    [
        {"input_tokens": 10, "cache_read_tokens": 1990, "output_tokens": 5},
        {"input_tokens": 2000, "cached_tokens": 1990, "output_tokens": 5, "max_tokens": 9, "tokens_per_second": 3},
        {"promptTokens": "2000", "cacheReadTokens": "1990", "completionTokens": "5", "cache_hit": 0},
        {"usage": {"input": 2000, "cacheRead": 1990, "output": 5, "total": 2005, "system_tokens": 7}},
        {"usage": {"input_tokens": 2000, "input_token_details": {"cache_read": 1990}, "output_tokens": 5}},
        {
            "usage": {
                "input": 0,
                "input_modality_1": 10,
                "input_cache_read": 1990,
                "output": 1,
                "output_reasoning": 4,
                "total": 2005,
            }
        },
        {"name": "api_request", "session_id": "s", "prompt_tokens": 2000, "cached_tokens": 1990, "output_tokens": 5},
        {"uncached_input_tokens": 10, "cache_read_tokens": 1990, "output_tokens": 5, "bonus_tokens": 0},
        {"usage": {"input_tokens": 10, "output_tokens": 5}, "cache_read_input_tokens": 1990},
        {"prompt_tokens": 2000, "completion_tokens": 5, "cached": 1990, "cache_hit": 1, "cache_size": 500},
        {"type": "message", "message": {"usage": {"input": 10, "output": 5, "cacheRead": 1990, "cost": {"input": 1}}}},
        {
            "response": {
                "choices": [],
                "usage": {"prompt_tokens": 2000, "cache_hit_tokens": 1990, "completion_tokens": 5},
            }
        },
    ],
)
def test_counters_are_read_in_any_spelling_that_leaves_no_doubt(counters):
    assert counts(read([{"model": MODEL, **counters}])[0]) == (2000, 1990, None, 5)


@pytest.mark.parametrize(
    ("counters", "message"),
    [
        ({"input_tokens": 10, "reused_tokens": 1990}, "does not know the token counter `reused_tokens`"),
        ({"response": {"type": "message", "usage": {"input_tokens": 10, "cache_warm": 9}}}, "`cache_warm`"),
        ({"total_input_tokens": 9000, "total_output_tokens": 50}, "`total_input_tokens`"),
        ({"input_tokens": 2000, "cache_read_tokens": 1990}, "whether `input_tokens` includes"),
        ({"input_tokens": 10, "extra": {"from_cache": 1990}}, "`extra.from_cache`"),
        ({"input_tokens": 2000, "num_requests": 40}, "add up several calls"),
    ],
)
def test_doubtful_counters_are_never_priced(counters, message):
    log = write_lines("log.jsonl", [{"request": REQUEST, **counters}])
    with pytest.raises(CapkitError, match=f"line 1: .*{message}"):
        trace_logs(log)
    with pytest.raises(CapkitError, match=message):
        read([{"model": MODEL, **counters}])
    assert message in next(iter(sample_logs(log, "s.jsonl").uncounted))


def test_a_model_whose_input_only_sometimes_has_room_for_the_cache_is_refused():
    small, large = ({"model": MODEL, "input_tokens": count, "cached_tokens": 1500} for count in (9, 2000))
    with pytest.raises(CapkitError, match=r"line 2: .*on some lines"):
        read([small, large])
    assert [call.usage.input_tokens for call in read([small, large | {"model": "gpt-5.4"}])] == [1509, 2000]


def test_counts_with_a_date_alone_may_be_a_days_unless_they_come_with_a_request():
    day = {"date": "2027-01-15", "model": MODEL, "input_tokens": 2000}
    with pytest.raises(CapkitError, match="a date alone"):
        read([day])
    assert read([day | {"request": REQUEST}])[0].usage.input_tokens == 2000


def test_vercels_spans_take_the_cache_writes_from_the_providers_own_usage():
    usage = {"input_tokens": 2000, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 900, "output_tokens": 1}
    logged = span("a")
    logged["attributes"]["ai.response.providerMetadata"] = json.dumps({"anthropic": {"usage": usage}})
    assert counts(read([logged])[0]) == (2900, 0, 900, 5)


def test_a_format_that_is_not_read_is_named_among_others(capsys):
    assert len(read([{"type": "turn.completed", "usage": {"input_tokens": 9}}], [{"request": REQUEST}])) == 1
    assert "0.jsonl: the output of `codex exec --json`" in capsys.readouterr().err


def test_each_wrapping_of_cloudwatch_is_undone():
    text = json.dumps({"request": REQUEST, "usage": {"input_tokens": 7}})
    cells = [{"field": "@timestamp", "value": ISO}, {"field": "@message", "value": text}]
    as_csv = "timestamp,message\n" + ISO + ',"' + text.replace('"', '""') + '"\n'
    for log in (as_csv, f"{ISO} {text}\n", f"{ISO} aws/bedrock {text}\n", json.dumps({"results": [cells]})):
        Path("log").write_text(log, encoding="utf-8")
        assert [(call.request, call.started_s) for call in read_logs("log")] == [(REQUEST, EPOCH_S)]


def table(rows, encoding="utf-8", **dialect):
    with Path("log.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return list(read_logs("log.csv"))


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8-sig"), (";", "utf-8"), ("\t", "utf-16")])
def test_a_spreadsheets_table_is_read(separator, encoding):
    header = ["Generation ID", "Created At", "Model Permaslug", "Tokens Prompt", "Tokens Cached", "Cost Total"]
    rows = [["gen-1", ISO, MODEL, "12,345", "", "0,25"], [], ["gen-2", ISO, MODEL, "2.000", "1990.0", "$0.50"]]
    calls = table(
        [["Activity"], header, *rows, header, ["Total", "", "", 14345, 1990, ""]], encoding, delimiter=separator
    )
    assert [(*counts(call)[:2], call.charged_usd) for call in calls] == [(12345, None, 0.25), (2000, 1990, 0.5)]


def test_a_cell_may_hold_a_long_body_and_a_doubtful_row_is_refused():
    long = REQUEST | {"system": "a" * 200_000}
    rows = [["timestamp", "request", "error"], [ISO, json.dumps(long), "FALSE"], [ISO, str(REQUEST), "timeout"]]
    assert [(call.request, bool(call.error)) for call in table(rows)] == [(long, False), (REQUEST, True)]
    with pytest.raises(CapkitError, match="line 2: not as many cells"):
        table([rows[0], rows[1][:2]])
    with pytest.raises(CapkitError, match="spreadsheet's count of days"):
        table([rows[0], [46402.33, *rows[1][1:]]])
