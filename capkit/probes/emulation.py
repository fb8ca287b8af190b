"""How the recording upstream emulates a provider: it answers from the corpus, and refuses undefined values."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import orjson

from capkit.apis.corpus import assembled, corpus_of, entries
from capkit.apis.defined import undefined
from capkit.apis.values import Body, as_dict, dicts
from capkit.sandbox.answers import encode, events_of
from capkit.sandbox.endpoints import Endpoint

SCRIPT = re.compile(rb"CORPUS:([a-z]+)((?:-\d{1,4})*)")  # an API, and the indexes of its answer entries

Events = Iterator[Body | str]


def undefined_values(api: str, body: Any) -> list[str]:
    """The fields at which a provider would refuse a request. Extensions that the corpus uses are accepted."""
    return [
        path[1:]
        for path, _, value in undefined(api, "request", body)
        if _value_kind(path, value) not in _tolerated(api)
    ]


def _value_kind(path: str, value: Any) -> tuple[str, str]:
    return path, value if isinstance(value, str) else type(value).__name__


@cache
def _tolerated(api: str) -> set[tuple[str, str]]:
    written = (entry.body for entry in entries(api, "request") if entry.source != "generated")
    bodies = (assembled(api, [body], {"url": "", "ask": ""}) for body in written)
    return {_value_kind(path, value) for body in bodies for path, _, value in undefined(api, "request", body)}


def scripted_answer(api: str, script: re.Match[bytes], request: Body, stamp: str) -> Body:
    """The answer that a script names. One that was written for another API gets a plain answer."""
    data, known = corpus_of(api)["answer"], entries(api, "answer")
    indexes = map(int, script[2].split(b"-")[1:]) if script[1].decode() == api else ()
    parts = [known[index].body for index in indexes if index < len(known)] or [data["plain"]]
    return assembled(api, [*parts, data["base"]], {"stamp": stamp, "url": "https://example.invalid"}) | {
        "model": request.get("model")
    }


def scripted_reply(endpoint: Endpoint, script: re.Match[bytes], request: Body, stamp: str) -> tuple[bytes, bytes]:
    """That answer as it is sent, and as it is stored. An API without a corpus gets the plain one of Messages."""
    api = endpoint.api
    answer = scripted_answer(api if api in _EVENTS else "messages", script, request, stamp)
    if not request.get("stream"):
        whole = orjson.dumps(answer if api in _EVENTS else endpoint.whole(answer, request, native=True))
        return whole, whole
    if api in _EVENTS:
        events = list(_EVENTS[api](answer, request))
    else:
        feed = endpoint.feed(request, native=True)
        events = [own for event in events_of(answer) for own in feed(event)]
    return b": keep-alive\n\n" * (api == "chat") + endpoint.encode(events), encode(events)


def _pieces(text: str) -> tuple[str, ...]:
    """A text in halves, or around a piece that is only white space, which some gateways drop."""
    return text.partition("\n\n") if "\n\n" in text else (text[: len(text) // 2], text[len(text) // 2 :])


def _chat_events(answer: Body, request: Body) -> Events:
    """A choice's first tool call comes in pieces, as OpenAI sends it, and its others whole, as Groq and Gemini do."""
    envelope = {name: value for name, value in answer.items() if name != "usage"} | {"object": "chat.completion.chunk"}
    for choice in answer["choices"]:
        deltas: list[Body] = [{"role": "assistant"}]
        for name, value in choice["message"].items():
            if name == "tool_calls":
                first, *others = ({"index": index} | call for index, call in enumerate(value))
                pieces = _pieces(as_dict(first.get("function")).get("arguments", ""))
                opening = first | {"function": first["function"] | {"arguments": ""}} if any(pieces) else first
                calls = [opening, *({"index": 0, "function": {"arguments": one}} for one in pieces if one), *others]
                deltas += [{name: [call]} for call in calls]
            elif name != "role" and value is not None:
                deltas += [{name: piece} for piece in (_pieces(value) if isinstance(value, str) else [value])]
        at = {"index": choice["index"], "finish_reason": None}
        for number, delta in enumerate(deltas):
            yield envelope | {
                "choices": [at | {"delta": delta, "logprobs": choice.get("logprobs") if number == 1 else None}]
            }
        ending = {name: value for name, value in choice.items() if name not in ("message", "logprobs")}
        yield envelope | {"choices": [ending | {"delta": {}}]}
    if as_dict(request.get("stream_options")).get("include_usage"):
        yield envelope | {"choices": [], "usage": answer["usage"]}
    yield "[DONE]"


def _responses_events(answer: Body, request: Body) -> Events:
    opening: Body = {
        "response": answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    }
    events = [("created", opening), ("in_progress", opening)]
    for index, item in enumerate(answer["output"]):
        at = {"item_id": item.get("id"), "output_index": index}
        streamed_fields = {
            "message": ("content",),
            "reasoning": ("summary", "content"),
            "function_call": ("arguments",),
        }
        fields = [name for name in streamed_fields.get(item["type"], ()) if name in item]
        events.append(
            ("output_item.added", {"output_index": index, "item": item | {name: item[name][:0] for name in fields}})
        )
        for name in fields:
            if name == "arguments":
                events += _delta_events("function_call_arguments", at, name, item[name])
            for number, part in enumerate(dicts(item[name])):
                where, key = at | {f"{name}_index": number}, "refusal" if part["type"] == "refusal" else "text"
                frame, kind = (
                    ("reasoning_summary_part", "reasoning_summary_text")
                    if name == "summary"
                    else ("content_part", part["type"])
                )
                events.append(
                    (
                        f"{frame}.added",
                        where | {"part": part | {key: ""} | ({"annotations": []} if "annotations" in part else {})},
                    )
                )
                events += _delta_events(
                    kind, where | ({"logprobs": []} if kind == "output_text" else {}), key, part[key]
                )
                for count, note in enumerate(part.get("annotations", ())):
                    events.append(
                        ("output_text.annotation.added", where | {"annotation_index": count, "annotation": note})
                    )
                events.append((f"{frame}.done", where | {"part": part}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    for number, (name, own) in enumerate([*events, (answer["status"], {"response": answer})]):
        yield {"type": f"response.{name}", "sequence_number": number} | own


def _delta_events(kind: str, at: Body, key: str, text: str) -> list[tuple[str, Body]]:
    return [*((f"{kind}.delta", at | {"delta": piece}) for piece in _pieces(text)), (f"{kind}.done", at | {key: text})]


# An answer as its API streams it.
_EVENTS: dict[str, Callable[[Body, Body], Events]] = {
    "messages": lambda answer, _: events_of(answer),
    "chat": _chat_events,
    "responses": _responses_events,
}
