"""Rows and runs as capkit's own records, for the benchmark, which sends nothing."""

from simulated import provider
from simulated.answers import messages_usage
from simulated.days import START_S
from simulated.requests import request

from capkit.apis.usage import read_usage
from capkit.calls import Call, Row
from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.prices import freeze_prices
from capkit.runs import Plan, RouteInfo, Run

MODEL = provider.CLAUDE
PRICES = provider.PRICES[MODEL]


def rows(count, **shape):
    return [Row(str(number), "messages", request(number, **shape)) for number in range(count)]


def faithful(count):
    """One write, then reads."""
    return [messages_usage(written=30_000)] + [messages_usage(read=30_000)] * (count - 1)


def stripped(count):
    return [messages_usage(plain=30_010)] * count


def run_of(sample, config, **routes):
    """A run in which each route answered each row with the usage given."""
    calls = []
    for number, row in enumerate(sample):
        for name, usages in routes.items():
            body = {"id": f"{name}{number}", "type": "message", "usage": usages[number]}
            fields = {"started_s": START_S + number, "ttft_s": 0.1, "tagged": True, "body": body}
            calls.append(Call(row=row, route=name, api=row.api, model=MODEL, usage=read_usage(body), **fields))
    prices = freeze_prices(config, {name: {MODEL: MODEL} for name in routes})
    infos = {name: RouteInfo(sample[0].api, name, name) for name in routes}
    return Run(None, Plan(kind="replay", rows_sha256="", routes=infos, calls=len(calls)), sample, calls, prices)


def settings(**traffic):
    return Config(prices=PRICES, traffic=Traffic(**traffic))
