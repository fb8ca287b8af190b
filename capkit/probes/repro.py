"""`capkit repro`: a finding as a curl script for the gateway's maintainers, made from capkit's own probes alone."""

import re
import shlex
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from msgspec import Struct

from capkit.apis import LIVE_APIS
from capkit.apis.asked import Asked
from capkit.apis.corpus import corpus_of, entries
from capkit.apis.correspondences import ENUMERATIONS, FIELD_NAMES
from capkit.apis.edits import with_model
from capkit.apis.http import MASK, default_headers, key_headers, usual_thinking_field
from capkit.apis.leaves import Leaf
from capkit.apis.requests import model_of
from capkit.apis.values import Body
from capkit.calls import Call
from capkit.config import Config, Route
from capkit.config.routes import first_match
from capkit.diff.rules import CATCH_ALL, Difference
from capkit.diff.shapes import shown_key
from capkit.diff.wording import Wording
from capkit.errors import CapkitError, suggest
from capkit.files import read_record, write_text
from capkit.findings import Finding
from capkit.logs.names import shown_model
from capkit.probes.batches import batches, request_of
from capkit.probes.differences import probed_differences
from capkit.probes.live import LIVE_PROBES
from capkit.probes.matrix import Cell, capability_of
from capkit.probes.sending import SAMPLE, Manifest, ProbeRun
from capkit.probes.trials import Extras, Step, Trial, first_rows
from capkit.probes.upstream import records
from capkit.probes.wire import WIRE_PROBES
from capkit.runs import Run, load_plan, load_run
from capkit.runs.folder import PROBE_MANIFEST, SUMMARY

HIDDEN = "(text)"

_READS = "Each later call reads the prefix from the cache, and its usage says so."
_CALLS = "Two tool calls come back, each with its declared name and arguments that fit its schema."
_SIGNED = "The reasoning comes back with the provider's signature, in the API's own field."
_CUT = "The answer stops at the output limit, and its ending says so."
# For a replay's finding: patterns for its code and its message, the probe, how many of its calls, and what is expected.
_STAND_INS = (
    ("cache_(not_delivered|never_read|unreported)", "", "cache_system", 2, _READS),
    ("cache_partial", "system message", "later_system", 4, _READS),
    ("cache_partial", "", "cache_conversation", 3, "Each call reads the turns before it from the cache."),
    ("cache_ttl_downgraded", "", "cache_ttl_1h", 1, "The marker reaches the provider with its `ttl` of one hour."),
    ("usage_inconsistent", "", "usage_totals", 2, "The token counts are the provider's, and add up."),
    ("prompt_inflated", "", "no_added_prompt", 1, "The input has as many tokens as it has at the provider directly."),
    ("cost_mispriced", "", "reported_cost", 2, "Each reported cost is that call's usage at the model's prices."),
    ("signature_(lost|moved)", "", "reasoning_signature", 1, _SIGNED),
    ("stop_reason_collapsed", "limit|cut", "truncation", 1, _CUT),
    ("field_lost", "[Cc]itation", "citations", 1, "The answer cites the document."),
    ("field_lost", "[Tt]ool.call", "parallel_tools", 1, _CALLS),
    ("request_ignored", "output (format|schema)", "structured_output", 1, "The answer is JSON that fits the schema."),
    ("request_ignored", "output limit", "truncation", 1, _CUT),
    ("request_ignored", "demands one", "tool_choice", 1, "The answer calls the tool that the request names."),
    ("request_ignored", "another case|their schemas|not declare", "parallel_tools", 1, _CALLS),
    ("answer_unreadable", "", "readable_answers", 2, "The official SDK reads each answer."),
    ("stream_buffered", "", "stream_pacing", 1, "The numbers arrive one after another, and not all at the end."),
    ("model_changed", "", "same_model", 1, "The model that was asked for answers."),
    ("response_cached", "", "fresh_answers", 2, "Each call gets an answer of its own."),
)
_VERSION = re.compile(r"x-(?!.*(model|api))[\w-]+-version")
_NO_SECRET = re.compile(r".*-provider: [a-z][a-z-]{0,15}|.*: (true|false)")  # any other word may be a password
_OF_THE_RUN = re.compile(r"\[capkit \d+\] |http://[\w.:\[\]-]+")  # a probe's tag, and the recording upstream's address


class _Summary(Struct, frozen=True):
    findings: list[Finding]
    matrix: list[Cell] = []


class Case(NamedTuple):
    """The calls that show a finding, and what is known of them."""

    call: Call  # the one that gives the API, the model and the gateway's version
    headers: dict[str, str]  # MASK where the run kept no value
    bodies: list[Body]
    notes: dict[str, str]  # by heading
    evidence: tuple[str, ...] = ()
    answer: str = ""  # the provider's, where the loss needs it
    waits_s: tuple[tuple[int, float], ...] = ()  # the index of a body, and the pause before it


def write_reproductions(folder: Path, code: str, out: Path, config: Config) -> Iterator[str]:
    """Write a script for each finding with this code, and yield a line on each. Sends nothing."""
    is_probed = (folder / PROBE_MANIFEST).exists()
    routes = read_record(folder / PROBE_MANIFEST, Manifest).routes if is_probed else load_plan(folder).routes
    if not (folder / SUMMARY).exists():
        raise CapkitError(f"{folder} has no {SUMMARY}. Run its notebook to the end first.")
    summary = read_record(folder / SUMMARY, _Summary)
    against = [one for one in summary.findings if one.route in list(routes)[1:]]
    if not (findings := [one for one in against if one.code == code]):
        hint = suggest(code, {one.code for one in against}) if against else "It has none at all."
        raise CapkitError(f"{folder} has no finding `{code}` on a compared route. {hint}")
    case_of = partial(_probed, _probe_run(folder), summary.matrix) if is_probed else partial(_unrun, load_run(folder))
    written = 0
    for finding in findings:
        if (case := case_of(finding)) is None:
            yield f"No synthetic request shows this on {finding.route}: {finding.message}"
            continue
        written += 1
        name = re.sub(r"[^\w-]", "_", f"{code}-{written}-{finding.route:.40}", flags=re.ASCII)
        model, info = model_of(case.call.row.request), routes[finding.route]
        info = info.tables.get(first_match(info.tables, model) or "", info)
        route = config.routes[finding.route].serving(model) if finding.route in config.routes else None
        if case.answer:
            file = f"{name}.{'json' if case.answer.startswith('{') else 'sse'}"
            write_text(out / file, case.answer)
            case.notes["Provider"] = (
                f"Put a mock behind the gateway that answers with {file}, and the status given below."
            )
        script = _script(finding, case, info.url, route if route and route.host == info.host else None)
        write_text(out / f"{name}.sh", script, 0o777)
        yield f"{out / name}.sh: {finding.message}"
    if not written:
        raise CapkitError(f"Nothing was written: no synthetic request shows `{code}`, and your own rows stay private.")


def _probe_run(folder: Path) -> ProbeRun:
    """Without the stage that holds the user's rows."""
    manifest = read_record(folder / PROBE_MANIFEST, Manifest)
    stages = {stage: load_run(manifest.evidence(folder) / stage) for stage in manifest.stages if stage != SAMPLE}
    return ProbeRun(folder, manifest, stages, Config())


def _probed(sent: ProbeRun, matrix: list[Cell], finding: Finding) -> Case | None:
    """The smallest call with the finding's first difference, or else every call of the probe whose judge found it."""
    own = {step.call.row.id: step for (_, on), steps in sent.steps.items() if on == finding.route for step in steps}
    if not (named := [row for row in finding.probes or finding.examples if row in own]):
        return None
    trial = Trial.of(own[named[0]].call.row)
    every = probed_differences(sent, finding.route)
    seen = [(step, differences) for step, differences in every if Trial.of(step.call.row).model == trial.model]
    cited = [one for row in named for step, differences in seen if step is own[row] for one in differences]
    if lead := _lead(finding, cited):
        return _differing(sent, lead, seen)
    steps = sent.steps[trial, finding.route]
    cells = {cell.route: cell for cell in matrix if Trial(cell.capability, cell.model, bool(cell.stream)) == trial}
    notes = {
        "Expected": f"What happens without the gateway. {cells[sent.baseline].evidence}",
        "Arrived": cells[finding.route].evidence,
        "Source": f"Every call of capkit's probe `{trial.capability}`, as it was run.",
    }
    probe = next(probe for probe in sent.manifest.probes if probe.capability == trial.capability)
    waits_s = ((len(probe.steps(1)), probe.wait_s),) if probe.wait_s else ()
    return _case(sent, steps, notes, probe.judges_errors)._replace(waits_s=waits_s)


def _lead(finding: Finding, differences: list[Difference]) -> Difference | None:
    """The difference that a finding names first."""
    capabilities = [named] if (named := capability_of(finding)) else CATCH_ALL.values()
    own = [one for one in differences if one.capability in capabilities and one.severity]

    def distance(one: Difference) -> tuple[bool, bool, bool, bool]:
        is_other_code = one.code not in (None, finding.code)
        return (
            one.severity != finding.severity,
            is_other_code,
            one.path != finding.path,
            one.field not in finding.message,
        )

    return min(own, key=distance, default=None)


def _differing(sent: ProbeRun, lead: Difference, seen: list[tuple[Step, list[Difference]]]) -> Case:
    """The call with the least to read, on the side that differs, among those with this difference."""

    def size(step: Step) -> int:
        answer = step.upstream.body if step.upstream and lead.side == "response" else None
        return len(orjson.dumps([step.sent.body, answer]))

    showing = [(step, one) for step, differences in seen for one in differences if one.cause == lead.cause]
    step, one = min(showing, key=lambda pair: size(pair[0]))
    expected = {
        "added": f"Nothing is added to the {one.side}.",
        "refused": "The call succeeds.",
        "unreadable": "The official SDK reads the answer.",
    }
    goal = "reaches the provider" if one.side == "request" else "comes back from the provider"
    notes = {
        "Expected": expected.get(one.verdict, f"`{one.field}` {goal} intact."),
        "Arrived": one.message,
        "Source": f"capkit's probe {step.call.row.id}, as it was run.",
    }
    case = _case(sent, [step], notes, one.side == "response")
    unaffected = [other for other, differences in seen if all(each.cause != lead.cause for each in differences)]
    if one.side == "request" and (body := _reduced(step, one, unaffected)):
        notes["Source"] = (
            f"One entry of capkit's probe {step.call.row.id}. It was not run alone, but every call that held it "
            "had this difference. The record at the end is of the whole probe."
        )
        return case._replace(bodies=[body])
    return case


def _reduced(step: Step, difference: Difference, unaffected: list[Step]) -> Body | None:
    """A call of the corpus with only the entry that differs, unless the same value arrived intact elsewhere."""
    if step.call.row.workload != CATCH_ALL["request"] or not step.upstream or difference.verdict == "added":
        return None
    api, wording = step.call.api, Wording((step.call.api, step.upstream.arrived.api), None)

    def kind(leaf: Leaf) -> tuple[str, ...]:  # the corpus numbers its strings by their place in the call
        value = re.sub(r"\d+", "", leaf.value) if isinstance(leaf.value, str) else str(leaf.value)
        return leaf.place, leaf.unit.role, value

    def outline(body: Body) -> str:
        return _OF_THE_RUN.sub("", orjson.dumps(with_model(body, None)).decode())

    wanted = next((kind(leaf) for leaf in step.sent.leaves if wording.where(leaf)[1] == difference.path), None)
    if not wanted or any(wanted == kind(leaf) for other in unaffected for leaf in other.sent.leaves):
        return None
    address = re.search(r"http://[\w.:\[\]-]+", orjson.dumps(step.call.request).decode())
    make = partial(request_of, api=api, model=step.call.model or "", tag="", url=address[0] if address else "")
    for batch in batches("request", *wording.apis):
        if len(batch.indexes) > 1 and outline(make(batch)) == outline(step.call.request):
            alone = (make(batch._replace(indexes=[index])) for index in batch.indexes)
            holding = (body for body in alone if wanted in map(kind, Asked(api, body).leaves))
            return min(holding, key=lambda body: len(outline(body)), default=None)
    return None


def _case(sent: ProbeRun, steps: list[Step], notes: dict[str, str], needs_answer: bool) -> Case:
    """These calls, with both sides of the first as the wire test saw them."""
    call, upstream = steps[0].call, steps[0].upstream
    extras = sent.manifest.extras.get(call.route, Extras())
    if extras.fields:
        notes["Left out"] = f"The fields that the route's config adds to each body: {', '.join(extras.fields)}."
    bodies = [with_model(step.call.request, step.call.model) for step in steps]
    case = Case(call, call.row.headers | extras.headers, bodies, notes)
    if upstream is None:
        return case
    apis = [api for api in (call.api, upstream.arrived.api) if corpus_of(api)]
    corpus = [entry.body for api in apis for entry in (*entries(api, "request"), *entries(api, "answer"))]
    known = _words([bodies[0], corpus, [*ENUMERATIONS, *FIELD_NAMES]])
    hidden: list[str] = []
    arrived = _shown(upstream.arrived.body, known, hidden.append)
    said = orjson.dumps(upstream.body).decode()
    added = (one.strip() for text in hidden for one in re.split(r'[.!?"\n]', text) if not _words(one) <= known)
    if needs_answer and not any(sentence in said for sentence in added):  # a provider may echo what a gateway added
        recorded = records(sent.manifest.evidence(sent.path))
        case = case._replace(answer=next(one.response for one in recorded if one.read() == upstream))
    known |= _words(upstream.body) - _words(hidden)
    sides = {
        f"The provider received, in its {upstream.arrived.api} API": arrived,
        "Its beta flags": upstream.arrived.headers.get("anthropic-beta"),
        f"The provider answered, with HTTP {upstream.status}": _shown(upstream.body, known),
        f"The client got, with HTTP {call.status}": _shown(call.body, known),
    }
    evidence = tuple(f"{side}: {orjson.dumps(value).decode()}" for side, value in sides.items() if value)
    return case._replace(evidence=evidence)


def _words(value: Any) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"\\[nt]", " ", orjson.dumps(value).decode())))


def _shown(value: Any, known: set[str], on_hidden: Callable[[str], None] = lambda _: None, key: str = "") -> Any:
    """A body without the texts that a gateway put in, which may be its owner's prompts, names or keys."""
    if isinstance(value, dict):
        return {shown_key(name): _shown(item, known, on_hidden, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_shown(item, known, on_hidden) for item in value]
    if not isinstance(value, str) or _words(value) <= known:
        return value
    if key == "model":
        return shown_model(value)
    on_hidden(value)
    return HIDDEN


def _unrun(run: Run, finding: Finding) -> Case | None:
    """A replay holds only the user's rows, so the probe for that kind of finding stands in."""
    fitting = (row for row in _STAND_INS if re.fullmatch(row[0], finding.code) and re.search(row[1], finding.message))
    calls = [call for call in run.calls if call.route == finding.route and call.model]
    call = min(calls, key=lambda call: call.row.id not in finding.examples, default=None)
    if (stand_in := next(fitting, None)) is None or call is None or not corpus_of(call.api):
        return None
    *_, capability, count, expected = stand_in
    probe = next(probe for probe in (*LIVE_PROBES, *WIRE_PROBES) if probe.capability == capability)
    thinking: Any = usual_thinking_field(run.routes[call.route].host)
    route = Route(api=call.api, base_url="http://gateway", model=call.model, thinking_field=thinking)
    model = model_of(call.row.request) or call.model or ""
    rows = first_rows([probe], [model], Config(routes={call.route: route}), run.plan.nonce)
    stream = bool(finding.stream) if len(probe.streams) > 1 else probe.streams[0]
    bodies = [with_model(row.request, call.model) for row in rows if Trial.of(row).stream == stream][:count]
    notes = {
        "Expected": expected,
        "Arrived": "Unknown for this request. The finding is from a replay of other requests, which are private.",
        "Source": f"capkit's probe `{capability}`. It was NOT RUN on this gateway: run it before you send it on.",
    }
    return Case(call, probe.headers, bodies, notes) if bodies else None


def _script(finding: Finding, case: Case, public_url: str, route: Route | None) -> str:
    """Every value is quoted, and every word of a gateway's is in a comment of one line."""
    versions = [f"{value:.60} ({name})" for name, value in case.call.headers.items() if _VERSION.fullmatch(name)]
    notes = {"Finding": f"{finding.code} ({finding.severity}). {finding.message}"} | case.notes
    notes["Gateway version"] = ", ".join(versions) or "not reported"
    lines = ["#!/usr/bin/env bash"]
    for heading, note in notes.items():
        text = _one_line(f"{heading}: {note}")
        lines += textwrap.wrap(text, 118, initial_indent="# ", subsequent_indent="#   ", break_long_words=False)
    is_known = public_url.startswith(("http://", "https://")) and MASK not in public_url and "{" not in public_url
    if is_known:
        lines += ["", f"url={shlex.quote(public_url)}", 'url="${GATEWAY_URL:-$url}"']
    else:
        lines += ["", 'url="${GATEWAY_URL:?Set it to the whole endpoint.}"']
    variables, options = _header_options(case, route)
    lines += [f': "${{{name}:?Set it to {meaning}.}}"' for name, meaning in variables.items()]
    curl = ['curl --silent --show-error --include --no-buffer --globoff --url "$url"', *options, "--data-binary @-"]
    lines += ["", "send() {", "  " + " \\\n    ".join(curl), "  echo", "}"]
    for index, body in enumerate(case.bodies):
        lines += ["", *(f"sleep {wait_s:g}" for at, wait_s in case.waits_s if at == index)]
        lines += ["send <<'JSON'", orjson.dumps(body, option=orjson.OPT_INDENT_2).decode(), "JSON"]
    if case.evidence:
        lines += ["", f"# The first call as capkit recorded it. {HIDDEN} stands for text that the gateway put in."]
    return "\n".join([*lines, *(f"# {_one_line(line)}" for line in case.evidence), ""])


def _header_options(case: Case, route: Route | None) -> tuple[dict[str, str], list[str]]:
    """The variables to set, and curl's options. Only the config can show that a header's value is no secret."""
    headers = default_headers(case.call.api) | case.headers
    for name, value in route.headers.items() if route else ():
        text = str(value).lower() if isinstance(value, bool) else value
        is_plain = isinstance(text, str) and _NO_SECRET.fullmatch(f"{name.lower()}: {text}")
        headers[name.lower()] = str(text) if is_plain else headers.get(name.lower(), MASK)
    carriers = [route.key_header] if route and route.key_header else LIVE_APIS[case.call.api].key_headers
    keyed = key_headers(carriers, "")
    variables, options = {"GATEWAY_KEY": "your key, or to any word if the gateway takes none"}, []
    for name, value in (headers | keyed).items():
        if name in keyed:
            options.append(f'--header {shlex.quote(f"{name}: {value}")}"$GATEWAY_KEY"')
        elif value == MASK:
            variable = re.sub(r"\W", "_", f"HEADER_{name}", flags=re.ASCII).upper()
            variables[variable] = "the value of that header"
            options.append(f'--header {shlex.quote(f"{name}: ")}"${variable}"')
        else:
            options.append(f"--header {shlex.quote(f'{name}: {value}')}")
    return variables, options


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
