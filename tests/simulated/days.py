"""Generated days of production traffic, and the log and the bill that each leaves."""

import random
from statistics import fmean
from types import SimpleNamespace

from simulated.gateways import faithful
from simulated.provider import OLDER_GPT, Provider
from simulated.requests import chat_turns, request, text, turns

START_S = 1_800_000_000
DAY_S = 86_400
DAYS_PER_MONTH = 30


def call(time_s, body, workload="app", **fields):
    """A line of a log, less its response."""
    return {"timestamp": START_S + time_s, "workload": workload, "request": body, **fields}


def every(pause_s, requests):
    return [call(pause_s * number, body) for number, body in enumerate(requests)]


def shared_prompt(calls=400):
    return _day([request(number, prefix=3000)] for number in range(calls))


def tenants(visits=80, count=20):
    """Each visit asks four questions under its tenant's own system prompt."""
    owners = random.Random(0).choices(range(count), k=visits)
    return _day(
        [request(4 * visit + number, prefix=2000, start=f"You work for {_name(owner)}. ") for number in range(4)]
        for visit, owner in enumerate(owners)
    )


def agent(conversations=50):
    return _day((turns(_name(number), 6, system=2000, turn=500) for number in range(conversations)), named=True)


def gpt_agent(conversations=50):
    return _day((chat_turns(_name(number), 6) for number in range(conversations)), named=True)


def gpt_common_start(calls=400):
    """One long message, of which only the start is shared."""
    contents = (text(3000) + text(200, f"Case {number}: ") for number in range(calls))
    head = {"model": OLDER_GPT, "max_completion_tokens": 99}
    return _day([head | {"messages": [{"role": "user", "content": content}]}] for content in contents)


def _name(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:04}").title()


def _day(visits, named=False):
    """Start each visit at random. Its calls follow within a minute or so, but for one pause in ten that is long."""
    rng, calls = random.Random(1), []
    visits = [list(visit) for visit in visits]
    for number, visit in enumerate(visits):
        pauses_s = [rng.uniform(400, 900) if rng.random() < 0.1 else rng.uniform(10, 90) for _ in visit[1:]]
        latest_s = DAY_S - 1 - sum(pauses_s)
        # The first and last visits touch the ends of the day, so that the log leaves no doubt of its volume.
        time_s = {0: 0, len(visits) - 1: latest_s}.get(number, rng.uniform(0, latest_s))
        for body, pause_s in zip(visit, [0, *pauses_s], strict=True):
            time_s += pause_s
            calls.append(call(round(time_s, 3), body, **({"conversation": f"c{number}"} if named else {})))
    return sorted(calls, key=lambda line: line["timestamp"])


def _play(calls, gateway, seed):
    clock = SimpleNamespace(now_s=0)
    provider = Provider(clock=lambda: clock.now_s, seed=seed)
    log = []
    for line in calls:
        clock.now_s = line["timestamp"]
        response = gateway(line["request"], provider)
        path = "chat/completions" if "choices" in response else "messages"
        log.append(line | {"url": f"https://api.example.com/v1/{path}", "response": response})
    return log, provider.bill_usd


def log_of(calls, gateway=faithful):
    """The lines of the log that these calls leave on their way through a gateway."""
    return _play(calls, gateway, seed=0)[0]


def true_monthly_usd(day, gateway=faithful, plays=1):
    """The provider's bill for a month of such days. A gateway that acts at random needs the mean of several plays."""
    return DAYS_PER_MONTH * fmean(_play(day, gateway, seed)[1] for seed in range(plays))


def true_gap_usd(day, gateway, plays=1):
    return true_monthly_usd(day, gateway, plays) - true_monthly_usd(day)
