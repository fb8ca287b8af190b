"""Turn a row into the body that one route is sent."""

from collections import Counter
from typing import Any

from msgspec import Struct

from capkit.apis import LIVE_APIS
from capkit.apis.edits import in_foreground, with_model, with_output_limit, with_streaming, with_tag
from capkit.apis.models import model_facts
from capkit.apis.requests import (
    has_signed_reasoning,
    is_streamed,
    model_of,
    output_limit,
    side_effect,
    stream_reports_usage,
)
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.values import Body
from capkit.calls import Row
from capkit.config import Config, Route
from capkit.errors import CapkitError, suggest


class Survey(Struct):
    """What preparing every row showed, before anything is sent."""

    rows: list[Row]  # those that can be sent
    models: dict[str, dict[str, str]]  # by route: the model as sent, and the baseline's for the same row
    skipped: Counter[str]
    not_carried: dict[str, Counter[str]]
    added: Counter[str]
    without_usage: int = 0  # rows that are streamed and do not ask for token counts


def routes_of(row: Row, config: Config) -> list[str]:
    """The routes that a row goes down."""
    return [name for name in config.routes if not row.only_routes or name in row.only_routes]


def body_for(row: Row, name: str, config: Config, tag: str | None = None) -> tuple[Body, list[str], bool]:
    """The body to send, the fields that could not be carried, and whether it bears the tag."""
    route, settings = config.routes[name], config.replay
    body = row.requests.get(name)
    not_carried: list[str] = []
    if body is None:
        body = row.request
        if _needs_output_limit(row, config):
            body = with_output_limit(row.api, body, settings.output_limit)
        if route.api != row.api:
            body, not_carried = translate(body, row.api, route.api, settings.output_limit, route.takes_thinking_in)
    if settings.stream is not None:
        body = with_streaming(route.api, body, settings.stream)
    body = in_foreground(body)
    if (model := route.model_for(model_of(body))) != model_of(body):
        body = with_model(body, model)
    body = _merged(body, route.body)
    tagged = with_tag(route.api, body, tag) if tag and takes_tag(row, config) else body
    return tagged, not_carried, tagged is not body


def takes_tag(row: Row, config: Config) -> bool:
    """Whether a tag leaves the row valid. Some models sign the text ahead of their reasoning, and an alias may too."""
    named = model_of(row.request)
    models = [model_facts(route.model_for(named)) for route in config.routes.values()] + [model_facts(named)]
    binds = any(model.binds_signatures for model in models) or not any(model.caches for model in models)
    return not (binds and any(map(has_signed_reasoning, [row.request, *row.requests.values()])))


def _needs_output_limit(row: Row, config: Config) -> bool:
    """Messages demands a limit. If only that route had one, it would be blamed for the shorter answers."""
    if output_limit(row.request) is not None:
        return False
    apis = {config.routes[name].api for name in routes_of(row, config) if name not in row.requests}
    return any(LIVE_APIS[api].needs_limit for api in apis) and not (
        row.api in LIVE_APIS and LIVE_APIS[row.api].needs_limit
    )


def _merged(body: Body, extra: dict[str, Any]) -> Body:
    if not extra:
        return body
    return body | {
        key: _merged(body[key], value) if isinstance(value, dict) and isinstance(body.get(key), dict) else value
        for key, value in extra.items()
    }


def survey(rows: list[Row], config: Config) -> Survey:
    """Prepare every row once, to learn what will be skipped, changed and priced."""
    found = Survey([], {name: {} for name in config.routes}, Counter(), {}, Counter())
    _check_names(rows, config)
    baseline_name, baseline = next(iter(config.routes.items()))
    for row in rows:
        try:
            prepared = {name: body_for(row, name, config) for name in routes_of(row, config)}
        except Untranslatable as error:
            found.skipped[f"cannot be translated: {error}"] += 1
            continue
        effect = next(filter(None, (side_effect(body) for body, _, _ in prepared.values())), None)
        if effect and not config.replay.allow_side_effects:
            found.skipped[f"{effect}; `allow_side_effects = true` under [replay] sends it"] += 1
            continue
        found.rows.append(row)
        original = baseline.model_for(model_of(row.request_for(baseline_name)))
        for name, (body, not_carried, _) in prepared.items():
            model = model_of(body) or ""
            found.models[name].setdefault(model, original or model)
            if not_carried:
                found.not_carried.setdefault(name, Counter()).update(not_carried)
        found.without_usage += any(
            is_streamed(body) and not stream_reports_usage(config.routes[name].api, body)
            for name, (body, _, _) in prepared.items()
        )
        if _needs_output_limit(row, config):
            found.added[f"an output limit of {config.replay.output_limit:,} tokens, on every route"] += 1
        if config.replay.stream not in (None, is_streamed(row.request)):
            found.added[f"streaming switched {'on' if config.replay.stream else 'off'}, on every route"] += 1
        if in_foreground(row.request) is not row.request and not config.replay.stream:
            found.added["background mode switched off, on every route"] += 1
    if not found.rows:
        reasons = "; ".join(f"{count} because it {reason}" for reason, count in found.skipped.items())
        raise CapkitError(f"No row can be sent. Skipped: {reasons or 'none, as there are no rows'}.")
    return found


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
    if route.model and len(models := {model_of(row.request) for row in rows} - {None}) > 1:
        raise CapkitError(
            f"[routes.{name}] sets one `model`, but the sample names {len(models)}. "
            'Map each of them instead: models = { "from" = "to" }.'
        )
