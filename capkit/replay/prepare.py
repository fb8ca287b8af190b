"""Turn a row into the body that one route is sent."""

from collections import Counter

from msgspec import Struct, field

from capkit.apis import APIS, LIVE_APIS
from capkit.apis.clouds import is_foreign, provider_at
from capkit.apis.edits import in_foreground, with_model, with_output_limit, with_streaming, with_tag
from capkit.apis.models import Model, model_facts
from capkit.apis.requests import (
    has_signed_reasoning,
    is_streamed,
    model_of,
    output_limit,
    side_effect,
    stored_state,
    stream_reports_usage,
)
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.values import Body, merged
from capkit.calls import Row
from capkit.config import Config, Replay, Route
from capkit.config.routes import OWN_KEYS, table_name
from capkit.errors import CapkitError, suggest
from capkit.groups import grouped
from capkit.logs.names import shown_model


class Survey(Struct):
    """What preparing every row showed, before anything is sent."""

    rows: list[Row]  # those that can be sent
    models: dict[str, dict[str, str]]  # by route: the model as sent, and the baseline's for the same row
    named: dict[tuple[str, str], str] = {}  # by route and model as sent: the model that the rows name
    tables: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows, by route and `for` table
    streamed: set[tuple[str, str]] = set()  # those of the tables that stream
    skipped: Counter[str] = field(default_factory=Counter)
    not_carried: dict[str, Counter[str]] = {}
    added: Counter[str] = field(default_factory=Counter)
    without_usage: int = 0  # rows that are streamed and do not ask for token counts


def routes_of(row: Row, config: Config) -> dict[str, Route]:
    """The routes that a row goes down, each with the address at which it reaches the row's model."""
    model, routes = model_of(row.request), {}
    for place, (name, route) in enumerate(config.routes.items()):
        own = route.serving(model) if not row.only_routes or name in row.only_routes else None
        # Behind an unknown host, a baseline is taken for a provider and any other route for a gateway.
        is_provider = (
            own and not (own.simulated or row.only_routes) and (not place or own.platform or provider_at(own.hostname))
        )
        named = model_of(row.request_for(name))
        if own and not (
            is_provider and is_foreign(named, row.api, own.api, own.hostname, own.cloud) and not route.maps(model)
        ):
            routes[name] = own
    return routes


def body_for(row: Row, name: str, config: Config, tag: str | None = None) -> tuple[Body, list[str], bool]:
    """The body to send, with its model in it; the fields that could not be carried; and whether it bears the tag."""
    settings, routes = config.replay, routes_of(row, config)
    route, body = routes[name], row.requests.get(name)
    not_carried: list[str] = []
    if body is None:
        body = row.request
        if not model_of(body) and route.model:
            body = body | {APIS[row.api].model_key: route.model}
        if _needs_output_limit(row, routes):
            body = with_output_limit(row.api, body, settings.output_limit)
        if route.api != row.api:
            model = _model_behind(route, model_of(body))
            body, not_carried = translate(
                body, row.api, route.api, settings.output_limit, route.takes_thinking_in, model
            )
    if settings.stream is not None:
        body = with_streaming(route.api, body, settings.stream)
    body = in_foreground(body)
    if (sent_as := route.model_for(model_of(body) or model_of(row.request))) != model_of(body):
        body = with_model(body, sent_as)
    body = merged(body, route.body)
    tagged = with_tag(route.api, body, tag) if tag and takes_tag(row, config) else body
    return tagged, not_carried, tagged is not body


def _model_behind(route: Route, named: str | None) -> Model:
    """What is known of the model that answers. An alias is taken to stand for the one that the row names."""
    facts = model_facts(route.model_for(named))
    is_versioned = any(map(str.isdecimal, route.model_for(named) or "")) and facts != Model()
    return facts if is_versioned else model_facts(named)


def takes_tag(row: Row, config: Config) -> bool:
    """Whether a tag leaves the row valid. Some models sign the text ahead of their reasoning, and an alias may too."""
    named = model_of(row.request)
    models = [model_facts(route.model_for(named)) for route in config.routes.values()] + [model_facts(named)]
    binds = any(model.binds_signatures for model in models) or not any(model.caches for model in models)
    return not (binds and any(map(has_signed_reasoning, [row.request, *row.requests.values()])))


def _needs_output_limit(row: Row, routes: dict[str, Route]) -> bool:
    """Messages demands a limit. If only that route had one, it would be blamed for the shorter answers."""
    demands = (LIVE_APIS[route.api].needs_limit for name, route in routes.items() if name not in row.requests)
    return not LIVE_APIS[row.api].needs_limit and any(demands) and output_limit(row.request) is None


def _unroutable(row: Row, routes: dict[str, Route], config: Config) -> str | None:
    """Why a row may go nowhere, if the config gives it no baseline of its own vendor or nothing to compare with."""
    baseline, *compared = config.routes
    if row.only_routes or (baseline in routes and (len(routes) > 1 or not compared)):
        return None
    lacks, name = ("route to compare", compared[0]) if baseline in routes else ("baseline", baseline)
    model = model_of(row.request) or ""
    pattern = f"{shown_model(model)}*" if model.startswith(shown_model(model)) else "PATTERN"
    return f"has no {lacks} for its model; a table {table_name(name, pattern)} gives it one"


def _unsafe(row: Row, bodies: list[Body], routes: dict[str, Route], settings: Replay) -> str | None:
    """Why sending a row could do harm, or put the blame on a route for what is not its doing."""
    if not settings.allow_side_effects and (effect := next(filter(None, map(side_effect, bodies)), None)):
        return f"{effect}; `allow_side_effects = true` under [replay] sends it"
    is_compared = len(routes) > 1 and not all(route.simulated for route in routes.values())
    asked = (row.request, *row.requests.values()) if is_compared and not settings.same_account else ()
    if stored := next(filter(None, map(stored_state, asked)), None):
        return (
            f"leans on what one account has stored ({stored}); `same_account = true` under [replay] sends it, "
            "if every route uses that account"
        )
    return None


def survey(rows: list[Row], config: Config) -> Survey:
    """Prepare every row once, to learn what will be skipped, changed and priced."""
    surveyed = Survey([], {name: {} for name in config.routes})
    _check_names(rows, config)
    baseline_name, baseline = next(iter(config.routes.items()))
    for row in rows:
        routes, named = routes_of(row, config), model_of(row.request)
        try:
            if not (reason := _unroutable(row, routes, config)):
                prepared = {name: body_for(row, name, config) for name in routes}
                reason = _unsafe(row, [body for body, _, _ in prepared.values()], routes, config.replay)
        except Untranslatable as error:
            reason = f"cannot be translated: {error}"
        if reason:
            surveyed.skipped[reason] += 1
            continue
        surveyed.rows.append(row)
        original = (routes.get(baseline_name) or baseline).model_for(model_of(row.request_for(baseline_name)) or named)
        for name, (body, not_carried, _) in prepared.items():
            model, table = model_of(body) or "", (name, config.routes[name].table_for(named) or OWN_KEYS)
            surveyed.models[name].setdefault(model, original or model)
            surveyed.named.setdefault((name, model), named or "")
            surveyed.tables[table] += 1
            if is_streamed(body):
                surveyed.streamed.add(table)
            if not_carried:
                surveyed.not_carried.setdefault(name, Counter()).update(not_carried)
        surveyed.without_usage += any(
            is_streamed(body) and not stream_reports_usage(routes[name].api, body)
            for name, (body, _, _) in prepared.items()
        )
        if _needs_output_limit(row, routes):
            surveyed.added[f"an output limit of {config.replay.output_limit:,} tokens, on every route"] += 1
        if config.replay.stream not in (None, is_streamed(row.request)):
            surveyed.added[f"streaming switched {'on' if config.replay.stream else 'off'}, on every route"] += 1
        if in_foreground(row.request) is not row.request and not config.replay.stream:
            surveyed.added["background mode switched off, on every route"] += 1
    return surveyed


def require_rows(surveyed: Survey) -> None:
    """Refuse a run in which every row would be skipped."""
    if not surveyed.rows:
        reasons = "; ".join(f"{count} because it {reason}" for reason, count in surveyed.skipped.items())
        raise CapkitError(f"No row can be sent. Skipped: {reasons or 'none, as there are no rows'}.")


def _check_names(rows: list[Row], config: Config) -> None:
    for name, route in config.routes.items():
        _check_single_model(name, route, rows)
    if not any(route.simulated for route in config.routes.values()):
        named = {name for row in rows for name in row.requests}
        # A body for a route that is not configured is harmless, unless it was meant for one that is.
        for name in named - config.routes.keys():
            if (hint := suggest(name, config.routes.keys() - named)).startswith("Did"):
                raise CapkitError(f"The sample has `requests` for `{name}`, which is not a route. {hint}")


def _check_single_model(name: str, route: Route, rows: list[Row]) -> None:
    for table, models in grouped({model_of(row.request) for row in rows} - {None}, route.table_for).items():
        if table is not None and route.tables[table].model and len(models) > 1:
            raise CapkitError(
                f"{table_name(name, table)} sets one `model`, but the sample names {len(models)}. "
                'Map each of them instead: models = { "from" = "to" }.'
            )
