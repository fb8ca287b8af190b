"""Assemble a Chat Completions stream, with the fields that compatible servers add."""

from typing import Any

from capkit.apis.streams.pieces import Assembled, Event, Pieces, append_text, index_of, list_at, overwrite
from capkit.apis.values import as_dict, dicts, words

_CONTENT = words(
    "content reasoning reasoning_content tool_calls function_call refusal audio thinking_blocks reasoning_details "
    "content_blocks"
)
_GROWING = _CONTENT | words("text thinking summary arguments input transcript data partial_json")
_LABELS = words("role type id channel format")
_RUNS = ("text", "thinking", "reasoning.text", "reasoning.summary")  # unindexed items that continue the one before


def assemble(events: list[Event]) -> Assembled:
    """Fold the chunks into one completion."""
    body: dict[str, Any] = {}
    choices: dict[int, dict[str, Any]] = {}
    content_ends = []
    for chunk, end in events:
        first = ("id", "created") if body.get("id") else ()
        overwrite(body, chunk, skip=("choices", "obfuscation", *first))
        carried = False
        for update in dicts(chunk.get("choices")):
            index = index_of(update, "index", 0)
            if index not in choices:
                choices[index] = {"index": index, "message": {"role": "assistant", "content": None}}
            choice, delta = choices[index], as_dict(update.get("delta"))
            overwrite(choice, update, skip=("delta", "message", "logprobs"))
            _merge(choice["message"], delta, top=True)
            if "logprobs" in update:
                _merge(choice, {"logprobs": update["logprobs"]})
            for key, value in as_dict(update.get("message")).items():  # some servers repeat the whole message
                if not choice["message"].get(key):
                    choice["message"][key] = value
            carried = carried or any(map(delta.get, _CONTENT))
        if carried:
            content_ends.append(end)
    for choice in choices.values():
        choice.setdefault("finish_reason", None)
        for call in dicts(choice["message"].get("tool_calls")):
            call.pop("index", None)
    body["object"] = "chat.completion"
    body["choices"] = [choices[index] for index in sorted(choices)]
    if not body.get("usage") and (usage := as_dict(body.get("x_groq")).get("usage")):
        body["usage"] = usage
    return (body, bool(choices) and all(choice["finish_reason"] for choice in choices.values()), content_ends)


def _merge(target: dict[str, Any], delta: dict[str, Any], top: bool = False) -> None:
    """Add a delta to what has arrived so far."""
    for key, value in delta.items():
        held = target.get(key)
        if isinstance(value, str):
            if key == "content" and type(held) is list:
                _extend(held, [{"type": "text", "text": value}] if value else [])
            elif key in _GROWING or (top and key not in _LABELS and held != [value]):
                append_text(target, key, value)
            elif value or held is None:
                target[key] = value
        elif key == "citation":
            list_at(target, "citations").append(value)
        elif isinstance(value, dict):
            target[key] = as_dict(held)
            _merge(target[key], value)
        elif isinstance(value, list):
            if isinstance(held, Pieces) and any(held):
                target[key] = [{"type": "text", "text": held}]
            (_add_calls if key == "tool_calls" else _extend)(list_at(target, key), value)
        elif value is not None or key not in target:
            target[key] = value


def _extend(items: list[Any], updates: list[Any]) -> None:
    """Add list items, each to the item that it continues, if there is one."""
    for update in updates:
        if not isinstance(update, dict):
            items.append(update)
            continue
        recent = items[-64:] if "index" in update else items[-1:] if update.get("type") in _RUNS else []
        item = next((item for item in reversed(recent) if _continues(item, update)), None)
        if item is None:
            items.append(item := {})
        _merge(item, update)


def _continues(item: Any, update: dict[str, Any]) -> bool:
    """Say whether `update` is more of `item`. Some gateways give all their reasoning items the index 0."""
    if not isinstance(item, dict) or item.get("index") != update.get("index"):
        return False
    if any(item.get(key) and update.get(key) and item[key] != update[key] for key in ("type", "id")):
        return False
    sealed = item.get("signature") or item.get("data")
    return not (sealed and any(map(update.get, ("text", "thinking", "data"))))


def _add_calls(calls: list[Any], updates: list[Any]) -> None:
    """Add tool-call deltas. Calls that share an index are glued together, as a client would glue them."""
    for update in dicts(updates):
        key = "index" if update.get("index") is not None else "id"
        recent = dicts(calls[-256:])
        same = (
            call for call in reversed(recent) if (not update.get(key) and key == "id") or call.get(key) == update[key]
        )
        call = next(same, None)
        if call is None:
            calls.append(call := {})
        before, name = (as_dict(call.get("function")).get("name"), as_dict(update.get("function")).get("name"))
        another = bool(call.get("id") and update.get("id")) and call["id"] != update["id"]
        _merge(call, update)
        if isinstance(before, str) and isinstance(name, str) and (another or name != before):
            call["function"]["name"] = before + name
