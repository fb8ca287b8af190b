"""A probe, the rows that it is sent as, and the evidence that it is judged on."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from capkit.apis import APIS
from capkit.apis.answers import Answer, read_answer
from capkit.apis.asked import Asked
from capkit.apis.compose import as_accepted, spelt_for
from capkit.apis.corpus.keyed import KEYED
from capkit.apis.edits import route_tag, with_model, with_tag
from capkit.apis.http import MASK, default_headers, replayable_headers
from capkit.apis.models import USUAL_TTL_S, listed_family, model_facts
from capkit.apis.requests import model_of
from capkit.apis.translate import Untranslatable
from capkit.apis.usage import read_usage
from capkit.apis.values import Body
from capkit.calls import Call, CallKey, Row
from capkit.checks.delivery import is_refused
from capkit.config import Config
from capkit.config.routes import FromEnv, Route, first_match
from capkit.diff.rules import Difference, explain
from capkit.findings import Severity
from capkit.groups import grouped
from capkit.probes.matrix import Level
from capkit.replay.prepare import routes_of
from capkit.runs import Run

PLAIN: tuple[bool, ...] = (False,)
STREAMED: tuple[bool, ...] = (True,)
LARGEST_MINIMUM_TOKENS = 4096  # the longest prefix that any documented cache demands


class Extras(Struct, frozen=True):
    """What a route's config adds to every call. Of header values, only versions and beta flags are kept."""

    headers: dict[str, str] = {}
    fields: tuple[str, ...] = ()
    tables: dict[str, "Extras"] = {}  # in their place, where the route has `for` tables

    @staticmethod
    def of(route: Route) -> "Extras":
        """Read them from a route."""
        if route.overrides:
            return Extras(tables={pattern: Extras.of(own) for pattern, own in route.tables.items()})
        given = {name: os.environ.get(v.env) if isinstance(v, FromEnv) else v for name, v in route.headers.items()}
        return Extras({name.lower(): MASK for name in given} | replayable_headers(given), tuple(route.body))

    def read(self, api: str, body: Body, headers: dict[str, str]) -> Asked:
        """A request with a row's headers, as it leaves for this route."""
        own = {} if api in KEYED else headers  # the sender gives these APIs none of another's
        return Asked(api, body, default_headers(api) | own | self.headers)

    def asked(self, run: Run, call: Call, upstream: "Upstream | None") -> Asked:
        """What a call sent, less the fields of the route's config that the gateway took for itself."""
        if (table := first_match(self.tables, model_of(call.row.request))) is not None:
            return self.tables[table].asked(run, call, upstream)
        body = run.sent(call)
        if call.model and not model_of(body):  # the URL said these
            body = body | {APIS[call.api].model_key: call.model} | ({"stream": True} if call.stream else {})
        consumed = set(self.fields) - upstream.arrived.body.keys() - call.request.keys() if upstream else set()
        return self.read(call.api, {name: body[name] for name in body if name not in consumed}, call.row.headers)


class Upstream(Struct, frozen=True):
    """The provider's side of a call, which only the wire test sees."""

    arrived: Asked
    status: int
    body: Any


class Step(Struct, frozen=True, dict=True):
    """One call of a probe on one route."""

    run: Run  # the stage that it was sent in
    call: Call
    sent: Asked
    upstream: Upstream | None = None
    private: bool = False  # it is a row of the sample

    @cached_property
    def answer(self) -> Answer:
        """What the client got."""
        return read_answer(self.call.body)

    @cached_property
    def explained(self) -> tuple[list[Difference], set[str]]:
        """What differs between the call's two sides, and its circumstances as rules.toml words them."""
        if self.upstream is None:
            return [], set()
        return explain(self.call, self.sent, self.upstream.arrived, self.upstream.body, self.private)


class Verdict(NamedTuple):
    """A judge's answer. `severity` is set only where the evidence is against the route."""

    level: Level
    evidence: str  # shareable: capkit's own words and numbers
    severity: Severity | None = None
    code: str | None = None  # in place of the capability's usual finding code


Judge = Callable[[list[Step], list[Step]], Verdict]
"""Takes the steps on one route, then the same steps on the baseline."""


class Probe(Struct, frozen=True):
    """Requests to send in order, and their judge."""

    capability: str
    steps: Callable[[int], list[Body]]  # given the size in tokens that the model starts to cache at
    judge: Judge | None  # None: the fit of the route's caching judges it
    streams: tuple[bool, ...] = (False, True)
    asks: str = "model"  # a leaf's name; nothing is sent where the route's API cannot say it
    later: Callable[[int], list[Body]] | None = None  # more steps like `steps`, after a wait
    then: Callable[[list[Step]], list[Body]] | None = None  # later steps made from the answers, in the route's API
    wait_s: float = 0.0  # before the later steps
    headers: dict[str, str] = {}
    judges_errors: bool = False  # a failed step goes to the judge, rather than making the cell `rejected`
    steps_are_alternatives: bool = False  # each asks for the same in another way
    stage: Literal["first", "timed", "corpus", "last"] = "first"


class Trial(NamedTuple):
    """One probe for one model, streamed or not."""

    capability: str
    model: str  # by the baseline's name
    stream: bool

    def row_id(self, step: int) -> str:
        """The id of one step's row."""
        return f"{self.capability}/{'streamed' if self.stream else 'plain'}/{step}/{self.model}"

    @staticmethod
    def of(row: Row) -> "Trial":
        """The trial that a row belongs to."""
        return Trial.of_id(row.id)

    @staticmethod
    def of_id(row_id: str) -> "Trial":
        """The same, given the row's id."""
        capability, stream, _, model = row_id.split("/", 3)
        return Trial(capability, model, stream == "streamed")

    def tag(self, nonce: str, route: str) -> str:
        """Starts each prompt, so that no trial finds another's entry in a prompt cache or a response cache."""
        return route_tag(nonce, f"{route}/{self.row_id(0)}")


StepsBy = dict[tuple[Trial, str], list[Step]]  # the steps of each trial on each route


def lost(evidence: str, code: str | None = None, level: Level = "accepted") -> Verdict:
    """The call succeeded, and something is demonstrably gone."""
    return Verdict(level, evidence, "loss", code)


def unverified(evidence: str) -> Verdict:
    """Nothing could show it either way."""
    return Verdict("not_verified", evidence)


CANNOT_ASK = unverified("capkit has no way to ask this of that model in that API.")


def failed(step: Step) -> Verdict:
    """A refusal of the request itself is `rejected`. A failure that may pass says nothing about the capability."""
    call = step.call
    # Some gateways refuse with a 500, which only a retry tells from a hiccup.
    if is_refused(call) or (call.status == 500 and call.attempts > 1):
        who = " by the provider, as the gateway sent it on," if step.upstream and step.upstream.status >= 400 else ""
        return Verdict("rejected", f"Refused{who} with HTTP {call.status}.")
    if call.error:
        return unverified(f"A call failed ({call.error}).")
    return unverified("A stored answer came back, so the request never reached the provider.")


def trials(probes: Iterable[Probe], models: Iterable[str]) -> Iterator[tuple[Probe, Trial]]:
    """Every way in which the probes are sent."""
    for model, probe in product(models, probes):
        yield from ((probe, Trial(probe.capability, model, stream)) for stream in probe.streams)


def first_rows(probes: Iterable[Probe], models: Iterable[str], config: Config, nonce: str) -> list[Row]:
    """The opening steps."""
    rows = []
    for probe, trial in trials(probes, models):
        rows += _rows(probe, trial, _spelt(probe.steps, probe, trial, config, nonce), config, 0)
    return rows


def later_rows(probes: Iterable[Probe], models: Iterable[str], config: Config, nonce: str, made: StepsBy) -> list[Row]:
    """The steps that follow a wait, or are made from each route's own answers."""
    rows = []
    for probe, trial in trials(probes, models):
        earlier = {name: made[trial, name] for name in config.routes if (trial, name) in made}
        bodies = _spelt(probe.later, probe, trial, config, nonce) if probe.later else {}
        bodies |= {name: probe.then(steps) for name, steps in earlier.items() if probe.then}
        rows += _rows(probe, trial, bodies, config, max(map(len, earlier.values()), default=0))
    return rows


def _spelt(
    make: Callable[[int], list[Body]], probe: Probe, trial: Trial, config: Config, nonce: str
) -> dict[str, list[Body]]:
    """Steps, tagged and written in the API of each route that can ask for the capability."""
    real_model = provider_model(config, trial.model)
    steps = make(_cached_from_tokens(real_model, config))
    bodies = {}
    for name, route in addresses(config, trial.model).items():
        tagged = [with_tag("messages", step, trial.tag(nonce, name)) for step in steps]
        if not route.simulated:  # the sandbox takes everything, and a real model does not
            accepted = [as_accepted(real_model, route.api, step) for step in tagged]
            # A probe's steps are judged by their places, so a refused one ends it unless another can stand in.
            spare = next(filter(None, accepted), None) if probe.steps_are_alternatives else None
            tagged = [step or spare or {} for step in accepted] if spare or all(accepted) else []
        try:
            spelt = [spelt_for(route.api, real_model, step, trial.stream, route.takes_thinking_in) for step in tagged]
        except Untranslatable:
            continue
        if any(Extras.of(route).read(route.api, body, probe.headers).values(probe.asks) for body in spelt):
            bodies[name] = spelt
    return bodies


def addresses(config: Config, model: str) -> dict[str, Route]:
    """Where each route reaches a model, if it does. As in a replay, that is never at another vendor."""
    return routes_of(Row("", "messages", {"model": model}), config)


def provider_model(config: Config, model: str) -> str:
    """The baseline's name for a model, unless that is an alias and this one is not."""
    named = next(iter(config.routes.values())).model_for(model) or model
    is_alias = not listed_family(named) or (listed_family(named) == listed_family(model) and named.isalpha())
    return model if listed_family(model) and is_alias else named


def _cached_from_tokens(model: str, config: Config) -> int:
    if config.traffic and config.traffic.min_cache_tokens:
        return config.traffic.min_cache_tokens
    facts = model_facts(model)
    return facts.min_tokens if facts.caches else LARGEST_MINIMUM_TOKENS


def _rows(probe: Probe, trial: Trial, bodies: dict[str, list[Body]], config: Config, first_step: int) -> list[Row]:
    """One row a step. They form a conversation, which the sender keeps in order."""
    rows = []
    for step in range(max(map(len, bodies.values()), default=0)):
        requests = {name: with_model(steps[step], trial.model) for name, steps in bodies.items() if step < len(steps)}
        leader = next(iter(requests))
        row = Row(
            id=trial.row_id(first_step + step),
            api=addresses(config, trial.model)[leader].api,
            request=requests[leader],
            workload=probe.capability,
            conversation=trial.row_id(0),
            headers=probe.headers,
            requests=requests,
            only_routes=tuple(requests),
        )
        rows.append(row)
    return rows


def gather(runs: Iterable[Run], extras: dict[str, Extras], upstreams: dict[CallKey, Upstream]) -> StepsBy:
    """The steps that were made, in order."""
    steps = []
    for run in runs:
        for call in run.calls:
            upstream = upstreams.get(call.key)
            steps.append(Step(run, call, extras.get(call.route, Extras()).asked(run, call, upstream), upstream))
    return grouped(steps, lambda step: (Trial.of(step.call.row), step.call.route))


def as_replay(steps: list[Step]) -> Run:
    """Steps as the replay's detectors and fit take them: each row is one prompt, tagged and spelt for each route."""
    calls = {}
    for call in (step.call for step in steps):
        row = replace(call.row, api=call.api, request=call.request, requests={})
        calls[call.key] = replace(call, row=row, tagged=True)
    rows = {step.call.row.id: step.call.row for step in steps}
    return replace(steps[0].run, path=None, rows=list(rows.values()), calls=list(calls.values()))


def as_billed(call: Call, upstream: Upstream) -> Call:
    """A call with the provider's own counts, which a gateway may hide or garble."""
    usage = read_usage(upstream.body)
    if usage.cache_write_tokens and usage.long_write_tokens is None:  # only Messages splits writes by lifetime
        is_long = {block.ttl_s > USUAL_TTL_S for block in upstream.arrived.blocks if block.ttl_s}
        if len(is_long) == 1:
            usage = replace(usage, long_write_tokens=usage.cache_write_tokens * is_long.pop())
    return replace(call, usage=usage, headers={}, charged_usd=None)
