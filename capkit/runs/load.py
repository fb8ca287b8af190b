"""Read a run from its folder, or from the responses that a sample already holds."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import IO, TYPE_CHECKING, Any

import msgspec
import orjson
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.answers import read_answer
from capkit.apis.requests import is_streamed, model_of
from capkit.apis.values import Body
from capkit.calls import Call, CallKey, Row
from capkit.config import Config
from capkit.config.routes import first_match
from capkit.errors import CapkitError
from capkit.files import Stored, StrPath, read_record
from capkit.notebook import hides_errors, setting_advice
from capkit.prices import Rates, freeze_prices
from capkit.runs.folder import BODIES, CALLS, FOLLOW_UPS, JOURNAL, PLAN, ROWS, outermost, rows_sha256
from capkit.runs.records import Entry, Exchange, Plan, PriceBook, RouteInfo, Spans, read_call
from capkit.sample import with_shared_parts
from capkit.text import counted, listed

if TYPE_CHECKING:
    from capkit.trace import Trace

# Why a run's calls are missing, and what to do before resuming it.
STOPS = {
    "cap": ("the spending cap stopped the run", "raise `max_usd` under `[replay]`"),
    "unpriced": ("a model, service tier or kind of token has no price", "add the price under `[prices]`"),
    "unavailable": ("an outage, a key or a limit kept them out", "see that the route can take them"),
    "refused": ("a route refused its calls", "see that the route answers"),
    "interrupted": ("the run was interrupted", "change nothing"),
}


class Run(Struct, frozen=True, dict=True):
    """A plan and the calls made so far, in the order of the rows."""

    path: Path | None
    plan: Plan
    rows: list[Row]
    calls: list[Call]
    prices: PriceBook = {}
    prices_fingerprint: str = ""
    spent_usd: float = 0.0  # an upper bound: a call whose cost is unknown counts at its worst case
    starts: int = 0
    stopped: str | None = None  # why calls are missing: a key of STOPS
    follow_ups: list["Run"] = []  # their calls are not among `calls`, but their cost is in `spent_usd`
    calls_before: int | None = None  # those that were already stored when it was last asked for; None: all of them
    set_aside: list[CallKey] = []  # calls that were made, and failed for a reason that was not the row's

    def __repr__(self) -> str:
        return f"<Run of {len(self.rows)} rows and {len(self.calls)} calls in {self.path}>"

    @property
    def routes(self) -> dict[str, RouteInfo]:
        """The routes, baseline first."""
        return self.plan.routes

    @property
    def baseline(self) -> str:
        """The route that the others are compared with."""
        return next(iter(self.plan.routes))

    @property
    def compared(self) -> list[str]:
        """The routes that are compared with the baseline."""
        return list(self.plan.routes)[1:]

    @property
    def simulated(self) -> bool:
        """Whether the sandbox answered in place of any route."""
        return self.plan.simulated

    @property
    def skipped(self) -> dict[str, int]:
        """Rows that were not sent, by reason."""
        return self.plan.skipped

    @property
    def not_carried(self) -> dict[str, dict[str, int]]:
        """Rows in which capkit's translation dropped a field, by route and field."""
        return self.plan.not_carried

    @property
    def origin(self) -> str:
        """A sentence that says whether the calls are new, resumed or stored, and how to send them afresh."""
        if self.plan.recorded or self.path is None:
            return "The responses were recorded, so nothing was sent."
        folder = outermost(self.path)
        if self.calls_before == 0:
            return f"A new run, in `{folder}`."
        begun = self.plan.created.replace("T", " at ").replace("Z", " UTC")
        what = (
            f"Nothing was sent: this is the stored run of {begun}, from `{folder}`"
            if self.calls_before is None
            else f"Resumed the run of {begun} in `{folder}`, with {self.calls_before:,} of {self.plan.calls:,} done"
        )
        return f"{what}. To send afresh, {setting_advice('run_dir', f'{folder.as_posix()}-again')}."

    @property
    def shortfall(self) -> str | None:
        """A sentence that says which part of the sample was compared, unless all of it was."""
        compared = {call.row.id for route in self.compared for _, call in self.pairs(route)}
        failed, missing = sum(bool(call.error) for call in self.calls), self.plan.calls - len(self.calls)
        causes = [f"{counted(failed, 'call')} failed"] * bool(failed)
        causes += [f"capkit skipped {counted(sum(self.skipped.values()), 'row')}"] * bool(self.skipped)
        if self.stopped:
            causes.insert(0, f"{missing:,} of {self.plan.calls:,} calls are missing because {STOPS[self.stopped][0]}")
        return (
            f"This covers {len(compared):,} of {counted(len(self.rows), 'row')}: {listed(causes)}." if causes else None
        )

    @property
    def slowed(self) -> str | None:
        """A sentence that names the routes whose rate limit slowed the run, if any did."""
        routes = [f"`{route}`" for route in self.routes if any(c.rate_limited for c in self.calls if c.route == route)]
        return (
            f"The run was slowed to the rate limit of {listed(routes)}. No timing includes that wait."
            if routes
            else None
        )

    @property
    def sent_to(self) -> list[dict[str, Any]]:
        """How many rows of each workload were sent to each host, whether or not it answered."""
        rows = {row.id: row for row in self.rows}
        keys = () if self.plan.recorded else (*(call.key for call in self.calls), *self.set_aside)
        counts: Counter[tuple[str, str, str]] = Counter()
        for row, route in {key[:2] for key in keys}:
            info = self.routes[route]
            host = info.tables.get(first_match(info.tables, model_of(rows[row].request)) or "", info).host
            counts[route, info.host if info.simulated else host, rows[row].workload] += 1
        in_order = sorted(counts, key=lambda key: (list(self.routes).index(key[0]), key))
        return [dict(zip(("route", "host", "workload", "rows"), (*key, counts[key]), strict=True)) for key in in_order]

    @cached_property
    def trace(self) -> "Trace":
        """The prefixes of the rows, and then of the follow-ups' rows."""
        from capkit.trace import trace_rows  # The CI gate need not wait for NumPy.

        return trace_rows([row for run in (self, *self.follow_ups) for row in run.rows], self.baseline)

    def with_calls(self, calls: list[Call]) -> "Run":
        """The run as its folder stands, once these calls have been added."""
        run = assemble_run(self.path or Path(), self.plan, self.rows, self.calls + calls)
        run = replace(run, calls_before=len(self.calls) if calls else self.calls_before)
        if len(run.follow_ups) == len(self.follow_ups):
            vars(run)["trace"] = self.trace  # parsing every prompt again would take longer than the analysis
        return run

    def rates(self, call: Call) -> Rates | None:
        """The frozen prices of a call."""
        return self.prices.get(call.route, {}).get(call.model or "")

    def repriced(self, config: Config) -> "Run":
        """The run under the config's prices as they are now. Nothing is stored."""
        original = {call.row.id: call.model or "" for call in self.calls if call.route == self.baseline}
        wanted: dict[str, dict[str, str]] = {route: {} for route in self.routes}
        named: dict[tuple[str, str], str] = {}
        for call in self.calls:
            wanted[call.route].setdefault(call.model or "", original.get(call.row.id, call.model or ""))
            named.setdefault((call.route, call.model or ""), model_of(call.row.request) or "")
        # Without its routes, only the stored prices still know each host, region and fee.
        stored = {route: rates for route, rates in self.prices.items() if route not in config.routes}
        return replace(self, prices=freeze_prices(config, wanted, named=named, stored=stored))

    @cached_property
    def _succeeded(self) -> dict[CallKey, Call]:
        return {call.key: call for call in self.calls if not call.error}

    def pairs(self, route: str) -> list[tuple[Call, Call]]:
        """The baseline's and the route's call for the same row and repeat, where both succeeded."""
        done, baseline = self._succeeded, self.baseline
        calls = (call for call in done.values() if call.route == route)
        return [(base, call) for call in calls if (base := done.get((call.row.id, baseline, call.repeat)))]

    def repeats(self, route: str) -> list[tuple[Call, Call]]:
        """The first call and each later one of the same row on one route, where both succeeded."""
        done = self._succeeded
        calls = (call for call in done.values() if call.route == route and call.repeat)
        return [(first, call) for call in calls if (first := done.get((call.row.id, route, 0)))]

    def sent(self, call: Call) -> Body:
        """The body as it was sent. Private."""
        if self.path is None or call.offset is None:
            return call.request
        with open(self.path / BODIES, "rb") as bodies:
            return _read_body(bodies, _exchange_at(self.path, call.offset).sent)

    def raw(self, call: Call) -> str:
        """The response's text as it arrived. Private."""
        if self.path is None or call.offset is None:
            return _response_text(call.row.response(call.route) or call.body)
        return _exchange_at(self.path, call.offset).text


def load_plan(path: StrPath) -> Plan:
    """Read only the plan of a run folder."""
    file = Path(path, PLAN)
    if not file.exists():
        raise CapkitError(f"{path} holds no run: it has no {PLAN}. Name a folder that a notebook made, under runs/.")
    return read_record(file, Plan)


@hides_errors
def load_run(path: StrPath, rows: list[Row] | None = None) -> Run:
    """Read a run folder. Pass its `rows` if they are already at hand."""
    folder, plan = Path(path), load_plan(path)
    rows = load_rows(folder) if rows is None else rows
    calls = recorded_calls(rows) if plan.recorded else []
    by_id = {row.id: row for row in rows}
    for offset, exchange in _records(folder / CALLS, Exchange):
        calls.append(read_call(exchange, by_id[exchange.row], exchange.api or plan.routes[exchange.route].api, offset))
    return assemble_run(folder, plan, rows, calls)


def assemble_run(folder: Path, plan: Plan, rows: list[Row], calls: list[Call]) -> Run:
    """Join calls with what the journal says of them."""
    prices, prices_fingerprint = plan.prices, plan.prices_fingerprint
    spent_usd, starts, stopped = 0.0, 0, None
    void: set[tuple[CallKey, int]] = set()
    for _, entry in _records(folder / JOURNAL, Entry):
        spent_usd += entry.usd
        if entry.began:
            starts, stopped = starts + 1, None
        stopped = entry.stopped or stopped
        void.update((key, starts - 1) for key in entry.void)
        if entry.calls is not None:
            plan = replace(plan, calls=entry.calls, skipped=entry.skipped)
        if entry.prices is not None:
            prices, prices_fingerprint = entry.prices, entry.prices_fingerprint
    kept = {call.key: call for call in calls if (call.key, call.resume) not in void}
    position = {row.id: index for index, row in enumerate(rows)}
    route_position = {route: index for index, route in enumerate(plan.routes)}
    calls = [kept[key] for key in sorted(kept, key=lambda key: (position[key[0]], key[2], route_position[key[1]]))]
    stopped = (stopped or "interrupted") if len(calls) < plan.calls else None
    follow_ups = [load_run(file.parent) for file in sorted(folder.glob(f"{FOLLOW_UPS}/*/{PLAN}"))]
    spent_usd = max(spent_usd, 0.0) + sum(run.spent_usd for run in follow_ups)
    return Run(
        folder,
        plan,
        rows,
        calls,
        prices,
        prices_fingerprint,
        spent_usd,
        starts,
        stopped,
        follow_ups,
        set_aside=[key for key, _ in void],
    )


def load_rows(folder: Path) -> list[Row]:
    """The rows that a run was planned for."""
    rows = []
    pool: dict[int, Any] = {}
    try:
        with open(folder / BODIES, "rb") as bodies, open(folder / ROWS, "rb") as lines:
            for line in lines:
                fields = orjson.loads(line)
                fields["request"] = _read_body(bodies, fields["request"])
                fields["requests"] = {route: _read_body(bodies, spans) for route, spans in fields["requests"].items()}
                rows.append(with_shared_parts(msgspec.convert(fields, Row), pool))
    except (FileNotFoundError, orjson.JSONDecodeError):
        raise CapkitError(f"{folder}: {ROWS} or {BODIES} is missing or cut short. Copy the whole folder.") from None
    return rows


def recorded_calls(rows: list[Row]) -> list[Call]:
    """The calls that rows with `responses` stand for."""
    calls = []
    for row in rows:
        for route in row.responses:
            response = row.response(route)
            text = _response_text(response)
            request = row.request_for(route)
            stream = not text.lstrip().startswith("{") and (isinstance(response, str) or is_streamed(request))
            call = read_call(Exchange(row.id, route, model=model_of(request), stream=stream, text=text), row)
            # Gemini names its model in the URL, which a row does not keep.
            calls.append(call if call.model else replace(call, model=read_answer(call.body or {}).model))
    return calls


def _response_text(response: Any) -> str:
    return response if isinstance(response, str) else orjson.dumps(response).decode()


def _read_body(bodies: IO[bytes], spans: Spans) -> Body:
    pieces = []
    for offset, length in spans:
        bodies.seek(offset)
        pieces.append(bodies.read(length))
    return orjson.loads(b"".join(pieces))


def _exchange_at(folder: Path, offset: int) -> Exchange:
    with open(folder / CALLS, "rb") as file:
        file.seek(offset)
        return msgspec.json.decode(file.readline(), type=Exchange)


def _records(path: Path, kind: type[Stored]) -> Iterator[tuple[int, Stored]]:
    """Yield (offset, record), skipping lines that a crash or a full disk tore."""
    if not path.exists():
        return
    decode, offset = msgspec.json.Decoder(kind).decode, 0
    with open(path, "rb") as file:
        for line in file:
            try:
                record = decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
            else:
                yield offset, record
            offset += len(line)


def recorded_run(rows: list[Row], config: Config | None = None) -> Run:
    """Analyse rows with `responses` as if they had been sent. Nothing is stored."""
    calls = recorded_calls(rows)
    routes = {}
    for name in dict.fromkeys(call.route for call in calls):
        own = [call for call in calls if call.route == name]
        if all(map(_is_in_another_api, own)):
            raise CapkitError(
                f"None of the sample's `responses` for `{name}` is an answer or an error in Messages, Chat "
                "Completions, Responses, Gemini or Converse. Record the raw bodies in one of these, or leave it out."
            )
        api = mode(call.api for call in own)
        routes[name] = RouteInfo(api, host="recorded", url="recorded")
    prices = freeze_prices(config or Config(), recorded_models(calls))
    plan = Plan(
        kind="replay", rows_sha256=rows_sha256(rows), routes=routes, calls=len(calls), recorded=True, prices=prices
    )
    return Run(None, plan, rows, calls, prices)


def _is_in_another_api(call: Call) -> bool:
    """Well-formed JSON or events that capkit cannot read may be a good answer, and are no evidence of a failure."""
    response = call.row.response(call.route)
    is_events = isinstance(response, list) or (isinstance(response, str) and response.startswith(("data:", "event:")))
    return call.error == "not_an_answer" or (call.error == "invalid_json" and is_events)


def recorded_models(calls: list[Call]) -> dict[str, dict[str, str]]:
    """Each route's models, with the model of the first call for the same row."""
    models: dict[str, dict[str, str]] = {}
    first: dict[str, str] = {}
    for call in calls:
        by_model = models.setdefault(call.route, {})
        if call.model:
            by_model[call.model] = first.setdefault(call.row.id, call.model)
    return models
