"""Requests of stated sizes, and sample rows that hold them."""

from simulated.provider import CHARACTERS_PER_TOKEN, CLAUDE, OLDER_GPT

SIGNED = {"type": "thinking", "thinking": "Hmm.", "signature": "EqQBCkYIBxgCKkD" + "x7Qp" * 40}


def text(tokens, start=""):
    """Text of exactly this many tokens."""
    return (start + "rule " * tokens)[: CHARACTERS_PER_TOKEN * tokens]


def marked(content, ttl=None):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral", **({"ttl": ttl} if ttl else {})}}


def question(number):
    return {"role": "user", "content": text(10, f"Question {number}? ")}


def request(number=0, prefix=30_000, ttl=None, start="", model=CLAUDE):
    """A marked system prompt, and a question of ten tokens."""
    system = [marked(text(prefix, start), ttl)]
    return {"model": model, "max_tokens": 99, "system": system, "messages": [question(number)]}


def unmarked_request(number=0, prefix=30_000):
    return request(number, 0) | {"system": text(prefix)}


def chat_request(number=0, prefix=4000, model=OLDER_GPT):
    """The same in Chat, for a model that caches unasked."""
    system = {"role": "system", "content": text(prefix)}
    return {"model": model, "max_completion_tokens": 99, "messages": [system, question(number)]}


def turns(name, count, system=10_000, turn=2000, ttls=(None, None), signed=False, model=CLAUDE):
    """A conversation with markers on the system prompt and the newest message. Each turn adds `turn` tokens."""
    head = request(prefix=system, ttl=ttls[0], model=model)
    reply = [*([SIGNED] if signed else []), {"type": "text", "text": "Yes."}]
    history = []
    for number in range(count):
        asked = text(turn, f"{name} asks, in turn {number}: ")
        yield head | {"messages": [*history, {"role": "user", "content": [marked(asked, ttls[1])]}]}
        history += [{"role": "user", "content": [{"type": "text", "text": asked}]}]
        history += [{"role": "assistant", "content": reply}]


def chat_turns(name, count, system=2000, turn=500):
    """A conversation in Chat, with no markers."""
    head = chat_request(prefix=system)
    history = head["messages"][:1]
    for number in range(count):
        history = [*history, {"role": "user", "content": text(turn, f"{name} asks, in turn {number}: ")}]
        yield head | {"messages": history}
        history = [*history, {"role": "assistant", "content": "Yes."}]


def as_rows(requests, workload="default", **fields):
    return [{"workload": workload, "request": body, **fields} for body in requests]


def rows(count=20, workload="default", make=request, **shape):
    """Rows that share their system prompt."""
    return as_rows((make(number, **shape) for number in range(count)), workload)


def conversation(name, count, **shape):
    return as_rows(turns(name, count, **shape), conversation=name)
