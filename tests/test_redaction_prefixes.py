"""Redaction never changes which prefixes a sample's rows share."""

import json
import random
import re
from itertools import combinations

import pytest
from labelled_text import asking, examples
from simulated.gateways import strips_markers
from simulated.requests import request
from summaries import draw_sample, gap, replay

from capkit.apis.prompt import ATTRIBUTION, Request, common_start
from capkit.logs.redact import Redactor
from capkit.sample import read_sample

USERS = [*(f"cust-{88210 + number}" for number in range(6)), *"123456789", "bob", "ann@shop.example"]
FRAGMENTS = [re.sub("[«»]", "", example).replace("\r", "\n") for example in examples("tuning")]
OWN_PATTERNS = [[], [re.compile(r"\d")], [re.compile(r"billing|1h|[A-Z]\w+")]]


def redact_all(bodies, patterns=()):
    redactor = Redactor(patterns)
    for body in bodies:
        redactor.learn(body)
    return [redactor.request(body) for body in bodies]


def random_texts(rng):
    """Texts that are equal, nearly equal, cut short, or the same JSON laid out in another way."""
    whole = [rng.choice(["\n\n", " ", "\n"]).join(rng.choices(FRAGMENTS + USERS * 4, k=4)) for _ in range(3)]
    data = {"user_id": rng.choice(USERS), "note": whole[0]}
    return [
        *whole,
        *(text[: rng.randrange(1, len(text))] for text in whole),
        *(json.dumps(data, indent=indent) for indent in (None, 1, 2)),
        *rng.sample(USERS, 3),
    ]


def random_request(rng, api, texts):
    user, system = rng.choice(USERS), rng.choice(texts[:3])
    said = rng.choices(texts, k=rng.randint(1, 3))
    if api == "messages":
        marked = {"type": "text", "text": system, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
        attribution = {"type": "text", "text": f"{ATTRIBUTION} cch={rng.randrange(99)};"}
        use = {"type": "tool_use", "id": "t", "name": "find", "input": {"user_id": rng.choice(USERS)}}
        contents = [rng.choice([text, [{"type": "text", "text": text}], [use]]) for text in said]
        return {
            "model": "claude-sonnet-4-6",
            "system": rng.choice([system, [marked], [attribution, marked]]),
            "messages": [{"role": "user", "content": content} for content in contents],
            "metadata": {"user_id": user},
        }
    if api == "gemini":
        contents = [{"role": "user", "parts": [{"text": text}]} for text in said]
        return {"systemInstruction": {"parts": [{"text": system}]}, "contents": contents}
    body = {"model": "gpt-5.4", "user": user} | rng.choice([{}, {"prompt_cache_key": rng.choice(USERS)}])
    messages = [{"role": "user", "content": text} | rng.choice([{}, {"name": user}]) for text in said]
    if api == "responses":
        return body | {"instructions": system, "input": rng.choice([said[0], messages])}
    tools = [{"type": "function", "function": {"name": "find", "description": rng.choice(texts[:2])}}]
    return body | {"tools": tools, "messages": [{"role": "system", "content": system}, *messages]}


def sharing(api, bodies):
    """Every prefix of every request, numbered in order of first appearance, and where the markers are."""
    numbers, chains = {}, [Request(api, body).prefixes for body in bodies]
    return [([numbers.setdefault(it, len(numbers)) for it in chain.digests], chain.marked) for chain in chains]


@pytest.mark.parametrize("api", ["messages", "chat", "responses", "gemini"])
def test_the_same_prefixes_are_shared_before_and_after(api):
    for seed in range(30):
        rng = random.Random(seed)
        texts = random_texts(rng)
        bodies = [random_request(rng, api, texts) for _ in range(40)]
        edited = redact_all(bodies, OWN_PATTERNS[seed % 3])
        assert edited != bodies and sharing(api, edited) == sharing(api, bodies), seed


def test_texts_agree_as_far_as_they_did_to_within_one_value():
    for seed in range(40):
        texts = random_texts(random.Random(seed))
        edited = [body["messages"][0]["content"] for body in redact_all([asking(text) for text in texts])]
        for (one, one_after), (other, other_after) in combinations(zip(texts, edited, strict=True), 2):
            assert abs(common_start(one_after, other_after) - common_start(one, other)) <= 64, seed


def test_long_matches_that_start_alike_still_do():
    texts = [f"<notes>{'Ann owes 40. ' * 200}{ending}</notes>" for ending in ("Paid.", "Late.")]
    bodies = redact_all([asking(text) for text in texts], [re.compile("<notes>.*</notes>")])
    one, other = (body["messages"][0]["content"] for body in bodies)
    assert "Ann owes" not in one and 0 <= common_start(*texts) - common_start(one, other) <= 64


def test_a_stand_in_never_turns_one_text_into_another():
    """The pattern takes one of ten digits, and each of the other nine is in use."""
    bodies = [asking(f"Room {digit}") for digit in range(10)]
    texts = {body["messages"][0]["content"] for body in redact_all(bodies, [re.compile("7")])}
    assert len(texts) == 10 and "Room 7" not in texts


def test_user_ids_in_a_shared_system_prompt_leave_the_verdict_alone(tmp_path):
    users = [f"cust-{88210 + number}" for number in range(30)]
    bodies = [
        request(number, start=f"Priority customers: {', '.join(users)}. ") | {"metadata": {"user_id": user}}
        for number, user in enumerate(users)
    ]
    sample = draw_sample([{"request": body} for body in bodies], tmp_path, 30)
    (system,) = {row.request["system"][0]["text"] for row in read_sample(sample).rows}
    assert not any(user in sample.read_text(encoding="utf-8") for user in users)
    assert all(row.request["metadata"]["user_id"] in system for row in read_sample(sample).rows)
    as_logged = gap(replay([{"request": body} for body in bodies], strips_markers))
    assert as_logged > 9000 and gap(replay(sample, strips_markers)) == pytest.approx(as_logged, rel=0.001)
