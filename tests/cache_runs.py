"""Runs and logs whose every count a test states, so that the cache analysis is checked without any server."""

import json

from capkit.apis.usage import read_usage
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.cost.study import study
from capkit.prices import freeze_prices
from capkit.runs import Call, Plan, RouteInfo, Run
from capkit.sample import Row

MODEL = "claude-sonnet-4-6"
PRICES = {"input": 3.0, "output": 15.0, "cache_read": 0.3, "cache_write": 3.75, "cache_write_1h": 6.0}
START_S = 1_800_000_000


def text(tokens, word="rule"):
    """Text of about this many tokens, at four bytes each."""
    return (f"{word:<7} " * tokens)[: 4 * tokens]


def marked(content, ttl=None):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral", **({"ttl": ttl} if ttl else {})}}


def request(number=0, prefix=30_000, ttl=None, start="", model=MODEL):
    system = [marked(start + text(prefix), ttl)]
    return {
        "model": model,
        "max_tokens": 99,
        "system": system,
        "messages": [{"role": "user", "content": f"Q{number}?"}],
    }


def rows(count=20, workload="default", weight=1.0, **more):
    return [Row(f"{workload}-{n}", "messages", request(n, **more), workload, weight=weight) for n in range(count)]


def conversation(name, turns, system=10_000, turn=2000):
    """Rows of a growing conversation with a rolling marker. Turn n sends `system + turn * (n + 1)` tokens."""
    made, history = [], []
    for number in range(turns):
        question = f"{name} {number} {text(turn, 'ask')}"[: 4 * turn - 8]
        messages = [*history, {"role": "user", "content": [marked(question)]}]
        body = {"model": MODEL, "max_tokens": 99, "system": [marked(text(system))], "messages": messages}
        made.append(Row(f"{name}-{number}", "messages", body, conversation=name))
        history += [{"role": "user", "content": question}, {"role": "assistant", "content": "Go on..."}]
    return made


def usage(plain=10, read=0, written=0, output=50, long=None):
    """Usage as the Messages API reports it."""
    counts = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    if long is not None:
        counts["cache_creation"] = {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long}
    return counts | {"output_tokens": output}


def chat_usage(prompt, cached, output=50):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, **details}


def faithful(count=20, prefix=30_000, long=None):
    """One write, then reads."""
    first = usage(written=prefix, long=None if long is None else prefix * long)
    return [first] + [usage(read=prefix, long=None if long is None else 0)] * (count - 1)


def stripped(count=20, prefix=30_000):
    return [usage(plain=prefix + 10)] * count


def run_of(sample, config, **routes):
    """A run in which each route answered each row with the usage given: None fails, and a tuple adds Call fields."""
    calls = []
    for number, row in enumerate(sample):
        for name, answers in routes.items():
            counts, more = answers[number] if isinstance(answers[number], tuple) else (answers[number], {})
            body = {"id": f"{name}{number}", "type": "message", "usage": counts} | more.get("body", {})
            fields = {"started_s": START_S + number, "ttft_s": 0.1, "tagged": True} | more | {"body": body}
            failure = {"error": "http_529", "status": 529} if counts is None else {}
            model = row.request["model"]
            calls.append(
                Call(row=row, route=name, api=row.api, model=model, usage=read_usage(body), **fields | failure)
            )
    models = {row.request["model"]: row.request["model"] for row in sample}
    prices = freeze_prices(config, dict.fromkeys(routes, models))
    infos = {name: RouteInfo(sample[0].api, name, name) for name in routes}
    return Run(None, Plan(kind="replay", rows_sha256="", routes=infos, calls=len(calls)), sample, calls, prices)


def settings(**traffic):
    return Config(prices=PRICES, traffic=Traffic(**traffic) if traffic else None)


def studied(sample, direct, gateway, config=None):
    config = config or settings(calls_per_day=4000)
    return study(run_of(sample, config, direct=direct, gateway=gateway), config)


def codes(found, route=None):
    return {(f.code, f.severity) for f in found.findings if route in (None, f.route)}


def write_log(path, entries):
    """Each entry is (seconds, request, usage), or that with a dictionary of further fields."""
    with open(path, "w", encoding="utf-8") as file:
        for seconds, body, counts, *more in entries:
            line = {"timestamp": START_S + seconds, "url": "https://api.example.com/v1/messages", "workload": "app"}
            print(json.dumps(line | {"request": body, "response": {"usage": counts}} | dict(*more)), file=file)
    return path
