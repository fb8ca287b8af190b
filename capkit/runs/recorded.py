"""A run made from responses that the sample already holds."""

from statistics import mode

from capkit.config import Config
from capkit.prices import freeze_prices
from capkit.runs.folder import rows_sha256
from capkit.runs.load import Run, recorded_calls
from capkit.runs.records import Call, Plan, RouteInfo
from capkit.sample import Row


def recorded_run(rows: list[Row], config: Config | None = None) -> Run:
    """Analyse rows with `responses` as if they had been sent. Nothing is stored."""
    calls = recorded_calls(rows)
    routes = {}
    for name in dict.fromkeys(call.route for call in calls):
        api = mode(call.api for call in calls if call.route == name)
        routes[name] = RouteInfo(api, host="recorded", url="recorded")
    prices = freeze_prices(config or Config(), recorded_models(calls))
    plan = Plan(
        kind="replay", rows_sha256=rows_sha256(rows), routes=routes, calls=len(calls), recorded=True, prices=prices
    )
    return Run(None, plan, rows, calls, prices)


def recorded_models(calls: list[Call]) -> dict[str, dict[str, str]]:
    """Each route's models, with the model of the first call for the same row."""
    models: dict[str, dict[str, str]] = {}
    first: dict[str, str] = {}
    for call in calls:
        by_model = models.setdefault(call.route, {})
        if call.model:
            by_model[call.model] = first.setdefault(call.row.id, call.model)
    return models
