"""Plant each kind of gateway fault and see it caught; switch on its look-alike and see nothing reported lost."""

import random
from itertools import count
from pathlib import Path

import pytest
from json_lines import write_lines

from capkit import investigate
from capkit.config import Config
from capkit.config.sections import LOOK_ALIKES, Probe, Sandbox
from capkit.diff import diff_run
from capkit.notebook import example
from capkit.probes import run_probes
from capkit.replay import send
from capkit.sample import parse_row

APIS = ("messages", "chat", "responses")
# For each kind: the replay's finding on the example sample, and the capability that the wire test and the live
# probes report as lost. None where that check cannot see it.
CAUGHT_BY = {
    "marker-stripped": ("cache_not_delivered", "cache_system", "cache_system"),
    "marker-partial": ("cache_partial", "cache_tool_result", "cache_tool_result"),
    "marker-moved": ("cache_never_read", "cache_breakpoint", "cache_conversation"),
    "ttl-downgraded": ("cache_ttl_downgraded", "cache_ttl_1h", "cache_ttl_1h"),
    "affinity-lost": ("cache_partial", "cache_affinity", "cache_affinity"),
    "prefix-volatile": ("cache_never_read", "stable_prefix", "cache_system"),
    "prefix-reordered": ("cache_never_read", "stable_tools", "cache_tools"),
    "system-hoisted": (None, "later_system", "later_system"),
    "cache-usage-hidden": ("cache_unreported", "cache_usage", None),
    "usage-double-counted": ("usage_inconsistent", "usage_totals", "usage_totals"),
    "usage-undercounted": ("usage_inconsistent", "usage_totals", None),
    "stream-usage-lost": ("usage_inconsistent", "stream_usage", "stream_usage"),
    "cost-mispriced": ("cost_mispriced", "reported_cost", None),
    "signature-dropped": ("signature_lost", "reasoning_signature", "reasoning_signature"),
    "reasoning-not-replayed": (None, "reasoning_signature", "reasoning_signature"),
    "reasoning-setting-lost": (None, "reasoning_budget", None),
    "schema-altered": (None, "tool_schema", "strict_tools"),
    "strict-dropped": (None, "strict_tools", "strict_tools"),
    "param-dropped": (None, "parallel_limit", "parallel_limit"),
    "default-injected": (None, "no_output_cap", "no_output_cap"),
    "beta-dropped": (None, "beta_headers", "beta_headers"),
    "content-dropped": (None, "documents", "documents"),
    "prompt-injected": ("prompt_inflated", "no_added_prompt", "no_added_prompt"),
    "citations-dropped": (None, "citations", "citations"),
    "stop-reason-collapsed": ("stop_reason_collapsed", "pause", "truncation"),
    "tool-calls-merged": ("field_lost", "parallel_tools", "parallel_tools"),
    "stream-failure-masked": (None, "stream_cut", None),
    "stream-buffered": ("stream_buffered", "stream_pacing", "stream_pacing"),
    "model-substituted": ("model_changed", "same_model", None),
    "response-cached": ("response_cached", "fresh_answers", "fresh_answers"),
}
MARKER = {"type": "ephemeral"}
_folders = count()


def kinds_seen_by(column):
    return [(kind, checks[column]) for kind, checks in CAUGHT_BY.items() if checks[column]]


def replayed(sample, faults, api="messages"):
    """The run, and its findings. Delays are simulated only where time is the evidence."""
    config = Config(
        sandbox=Sandbox(tuple(faults), api, pace=float(bool({"stream-buffered", "latency-added"} & {*faults})))
    )
    found = investigate(sample, config, f"run{next(_folders)}")
    return found.run, found.findings


def probed(faults, api="messages", sample=None, **settings):
    config = Config(sandbox=Sandbox(tuple(faults), api), probe=Probe(**settings))
    return run_probes(config, sample, f"run{next(_folders)}")


def losses(findings):
    return [(finding.code, finding.message) for finding in findings if finding.severity == "loss"]


def request(content, **fields):
    return {
        "model": "claude-sonnet-4-6",
        "max_tokens": 3000,
        "messages": [{"role": "user", "content": content}],
    } | fields


@pytest.fixture(autouse=True)
def _same_draws():
    """Two faults draw a host or an order at random, and may draw the same one twice."""
    random.seed(0)


@pytest.fixture(scope="module")
def sample():
    return example("s.jsonl")


@pytest.fixture(scope="module")
def tempting(tmp_path_factory):
    """A sample that gives every look-alike something to act on, and holds those that the client or model causes."""

    def system(words, **marker):
        return [{"type": "text", "text": "Rule. " * words, **marker}]

    def bodies(n):
        schema = {"type": "object", "$comment": "A note.", "properties": {"city": {"type": "string"}}}
        tools = [{"name": "get_weather", "input_schema": schema, "strict": False}]
        source = {"type": "text", "media_type": "text/plain", "data": f"The code word is heron{n}."}
        document = {"type": "document", "source": source, "citations": {"enabled": True}}
        marked = [{"type": "text", "text": f"Case {n}?", "cache_control": MARKER}]
        turns = [{"role": "user", "content": "Hello"}, {"role": "system", "content": f"It is day {n}."}]
        yield request(f"Case {n}?", system=system(100, cache_control=MARKER))  # below the minimum
        yield request(f"Case {n}?", system=system(900))  # no marker
        yield request("An unmarked tail. " * 200 + str(n), system=system(901, cache_control=MARKER))
        yield request(marked, system=system(902))
        yield request(None, system=system(903, cache_control=MARKER), messages=turns)
        yield request(f"Count from {n} to 300.", max_tokens=256)  # the caller's own cap
        yield request("Reply with exactly: yes")  # rightly the same every time
        yield request([document, {"type": "text", "text": "What is the code word?"}])
        thinking = {"type": "enabled", "budget_tokens": 2048}  # never spent
        yield request(f"Weather in Oslo{n} and Lima?", tools=tools, tool_choice={"type": "auto"}, thinking=thinking)

    headers = {"anthropic-beta": "interleaved-thinking-2025-05-14"}
    rows = [{"request": body | {"stream": n % 2 == 1}, "headers": headers} for n in range(6) for body in bodies(n)]
    path = Path(tmp_path_factory.mktemp("sample"), "tempting.jsonl")
    write_lines(path, rows)
    return path


def test_every_kind_has_a_check():
    assert list(CAUGHT_BY) == list(LOOK_ALIKES) and all(map(any, CAUGHT_BY.values()))


@pytest.mark.parametrize(("kind", "code"), kinds_seen_by(0))
def test_the_replay_catches(sample, kind, code):
    _, findings = replayed(sample, [kind])
    severity = "review" if code == "cache_unreported" else "loss"  # hidden counters prove no loss
    assert ("gateway", code, severity) in {(finding.route, finding.code, finding.severity) for finding in findings}
    assert not losses(finding for finding in findings if finding.route == "direct" or severity == "review")


@pytest.mark.parametrize(
    ("kind", "capability", "live"),
    [(*each, False) for each in kinds_seen_by(1)] + [(*each, True) for each in kinds_seen_by(2)],
)
def test_a_probe_catches(kind, capability, live):
    cells = probed([kind], live=live, capabilities=(capability,)).cells
    assert {(cell.route, cell.capability) for cell in cells if cell.severity == "loss"} == {("gateway", capability)}


@pytest.mark.parametrize("api", APIS)
def test_a_faultless_gateway_loses_nothing(sample, api):
    run, findings = replayed(sample, [], api)
    assert not any(call.error for call in run.calls) and len(run.pairs("gateway")) >= len(run.rows)
    assert not losses(findings)


@pytest.mark.parametrize(
    ("api", "left_out"),
    [("messages", None), ("chat", "usage-exclusive"), ("responses", None)],
)
@pytest.mark.slow
def test_look_alikes_are_not_losses(tempting, api, left_out):
    switches = {*LOOK_ALIKES.values()} - {None, left_out}
    run, findings = replayed(tempting, switches, api)
    assert not any(call.error for call in run.calls)
    on_the_wire = probed(switches, api, tempting).findings
    assert not losses(findings + on_the_wire + probed(switches, api, live=True).findings)
    assert not [one for one in on_the_wire if one.severity == "review"]


def test_a_count_without_its_cached_tokens_is_only_for_review(tempting):
    """This respelling of Chat's usage excludes the other. It misleads a client that trusts the API's definition."""
    switch, names = ["usage-exclusive"], ("cache_system", "cache_usage", "usage_totals", "stream_usage")
    findings = [one for live in (False, True) for one in probed(switch, "chat", live=live, capabilities=names).findings]
    assert {(one.code, one.severity) for one in findings if one.severity != "info"} == {
        ("usage_inconsistent", "review")
    }
    assert not losses(replayed(tempting, switch, "chat")[1])


def test_the_demo_gateway_spares_one_workload(sample):
    _, findings = replayed(sample, Sandbox().faults)
    lost = [finding for finding in findings if finding.severity == "loss"]
    assert {finding.code for finding in lost} == {"cache_not_delivered", "signature_lost", "stop_reason_collapsed"}
    assert {workload for finding in lost for workload in finding.workloads} == {"support", "agent", "drafting"}


def test_the_seven_lines_of_the_common_recipe():
    """An agent with a 30k-token prompt: of 500 answers 118 call a tool, 31 are cut short and 12 think in JSON."""
    shared = {
        "system": [{"type": "text", "text": "Rule" * 26_500, "cache_control": MARKER}],
        "tools": [{"name": "get_weather", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 1100,
    }
    asks = ["The weather? SANDBOX:strict-flag"] * 118 + ["Count from 1 to 2000."] * 31 + ["SANDBOX:json-thinking"] * 12
    asks += ["Why?"] * (500 - len(asks))
    bodies = [request(f"{'Note ' * 2790}{n}. {ask}", **shared) for n, ask in enumerate(asks)]
    faults = ["cache-usage-hidden", "signature-dropped", "unknown-fields-dropped", "stop-reason-renamed"]
    rows = [parse_row(body, "row", str(n)) for n, body in enumerate(bodies)]
    run = send(rows, Config(sandbox=Sandbox((*faults, "thinking-retyped"), "messages", pace=0)))
    lines = {(line.change, line.path): line for line in diff_run(run).itertuples()}
    expected = {
        ("dictionary_item_removed", "root['usage']['cache_read_input_tokens']"): 500,
        ("dictionary_item_removed", "root['usage']['cache_creation_input_tokens']"): 500,
        ("dictionary_item_removed", "root['content'][0]['signature']"): 500,
        ("dictionary_item_removed", "root['content'][2]['input_schema_strict']"): 118,
        ("values_changed", "root['stop_reason']"): 31,
        ("values_changed", "root['usage']['input_tokens']"): 500,
        ("type_changes", "root['content'][0]['thinking']"): 12,
    }
    assert {key: lines[key].count for key in expected if key in lines} == expected
    assert [lines[key].values for key in list(expected)[4:]] == [
        "'max_tokens' -> 'length'",
        "~3.5k -> ~30k",
        "str -> dict",
    ]
