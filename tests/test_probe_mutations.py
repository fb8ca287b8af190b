"""A faithful gateway with one leaf dropped, changed or added. The leaves come from recorded traffic, not the corpus."""

import json
from collections import defaultdict
from random import Random

import pytest

from capkit.apis.asked import Asked
from capkit.calls import Call, Row
from capkit.diff.rules import explain
from capkit.probes.batches import batches, request_of
from capkit.probes.emulation import SCRIPT, scripted_answer

MODELS = {"messages": "claude-sonnet-4-6", "chat": "gpt-5.4", "responses": "gpt-5.4"}
MUTATIONS = 400
# The members of these are the user's own, so a gateway's fault names the whole and no path inside it.
USERS_OWN = ("input_schema", "parameters", "schema", "metadata")


def leaves(value, keys=(), kinds=()):
    """Each leaf's keys, and its path with every list item's type or role in place of its index."""
    if isinstance(value, dict) and not (keys and (keys[-1] in USERS_OWN or (keys[-1] == "input" and len(keys) > 1))):
        for name, item in value.items():
            yield from leaves(item, (*keys, name), (*kinds, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            kind = (item.get("type") or item.get("role")) if isinstance(item, dict) else None
            yield from leaves(item, (*keys, index), (*kinds, f"[{kind}]"))
    elif value not in (None, "", {}):
        yield keys, kinds


def mutated(body, keys, how):
    copy = holder = json.loads(json.dumps(body))
    for key in keys[:-1]:
        holder = holder[key]
    old = holder[keys[-1]]
    if how == "drop":
        del holder[keys[-1]]
    elif how == "add" and isinstance(holder, dict):
        holder["vendor_hint"] = "an extra value"
    elif how == "add":
        holder.append("an extra value" if isinstance(old, str) else 7)
    elif isinstance(old, dict):
        holder[keys[-1]] = old | {"maxProperties": 9}
    else:
        holder[keys[-1]] = not old if isinstance(old, bool) else "other" if isinstance(old, str) else old * 2 + 9
    return copy


def findings(api, request, answer, arrived=None, returned=None, private=False):
    call = Call(row=Row("r", api, request), route="gateway", api=api, body=returned or answer)
    differences, _ = explain(call, Asked(api, request), Asked(api, arrived or request), answer, private)
    return [one for one in differences if one.severity in ("loss", "review")]


def is_caught(api, exchange, side, keys, how, private=False):
    sides = [None, None]
    sides[side] = mutated(exchange[side], keys, how)
    return bool(findings(api, *exchange, *sides, private=private))


def means_nothing(side, kinds, value, how):
    """Ids and times are new on every call, a model may go by an alias, and a default or a zero may be left out."""
    if how == "change":
        return kinds == ("model",) or (
            side == 1 and kinds[-1] in ("id", "call_id", "created", "created_at", "completed_at")
        )
    is_default = value in (False, "auto", "5m") or (value == 1 and kinds[-1] in ("n", "temperature", "top_p"))
    return how == "drop" and (is_default if side == 0 else value == 0 and kinds[-1].endswith("tokens"))


@pytest.fixture(scope="module")
def recorded(shared_data):
    rows = map(json.loads, (shared_data / "recorded" / "exchanges.jsonl").read_text(encoding="utf-8").splitlines())
    whole = (row for row in rows if row["api"] in MODELS and row["status"] == 200 and "response" in row)
    return [(row["api"], (row["request"], row["response"])) for row in whole if len(json.dumps(row)) < 20_000]


def draws(recorded):
    rng, drawn = Random(15), 0
    while drawn < MUTATIONS:
        (api, exchange), side, how = rng.choice(recorded), rng.randrange(2), rng.choice(("drop", "change", "add"))
        keys, kinds = rng.choice(list(leaves(exchange[side])))
        value = exchange[side]
        for key in keys:
            value = value[key]
        if not means_nothing(side, kinds, value, how):
            drawn += 1
            yield api, exchange, side, keys, kinds, how


def test_a_faithful_gateway_gives_no_finding_on_any_recorded_exchange(recorded):
    resorted = [(api, both, json.loads(json.dumps(both[1], sort_keys=True))) for api, both in recorded]
    assert not [one for api, both, answer in resorted for one in findings(api, *both, None, answer, private=True)]


def test_a_mutation_is_found_in_the_users_own_rows(recorded):
    missed = [
        (api, how, kinds)
        for api, exchange, side, keys, kinds, how in draws(recorded)
        if not is_caught(api, exchange, side, keys, how, private=True)
    ]
    assert len(missed) <= 0.05 * MUTATIONS, missed


def test_a_mutation_is_found_by_the_corpus_alone(recorded):
    """The gateway edits every leaf at the drawn path, so it is caught only if the corpus has that path too."""
    holding = defaultdict(list)
    for api, model in MODELS.items():
        for side, name in enumerate(("request", "answer")):
            for batch in batches(name, api, api):
                request = request_of(batch, api, model, "", "http://127.0.0.1")
                answer = scripted_answer(api, SCRIPT.search(json.dumps(request).encode()), request, "rcpt0")
                for keys, kinds in leaves((request, answer)[side]):
                    holding[api, side, kinds].append(((request, answer), keys))
    missed = [
        (api, how, kinds)
        for api, _, side, _, kinds, how in draws(recorded)
        if not any(is_caught(api, exchange, side, keys, how) for exchange, keys in holding[api, side, kinds][:40])
    ]
    assert len(missed) <= 0.05 * MUTATIONS, missed
