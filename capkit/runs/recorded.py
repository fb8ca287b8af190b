"""A run made from responses that the sample already holds."""

from statistics import mode

from capkit.calls import Call, Row
from capkit.config import Config
from capkit.errors import CapkitError
from capkit.prices import freeze_prices
from capkit.runs.folder import rows_sha256
from capkit.runs.load import Run, recorded_calls
from capkit.runs.records import Plan, RouteInfo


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
