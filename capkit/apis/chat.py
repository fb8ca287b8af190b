"""OpenAI's Chat Completions API, with the fields that gateways and compatible servers add."""

from typing import Any

from capkit.apis.api import Api, Assembled, Choice, Event, Sending, texts_of, tool_call_of
from capkit.apis.models import model_facts
from capkit.apis.values import (
    Body,
    Pieces,
    append_text,
    as_dict,
    dicts,
    first_dict,
    index_of,
    list_at,
    overwrite,
    words,
)

_CONTENT = words(
    "content reasoning reasoning_content tool_calls function_call refusal audio thinking_blocks reasoning_details "
    "content_blocks"
)
_GROWING = _CONTENT | words("text thinking summary arguments input transcript data partial_json")
_LABELS = words("role type id channel format")
_RUNS = ("text", "thinking", "reasoning.text", "reasoning.summary")  # unindexed items that continue the one before


def _read(body: Body) -> Choice:
    """Read a chat completion."""
    choice = first_dict(body["choices"])
    message = as_dict(choice.get("message"))
    calls = []
    for call in dicts(message.get("tool_calls")):
        function = as_dict(call.get("function") or call.get("custom"))
        calls.append(
            tool_call_of(call.get("id"), function.get("name"), function.get("arguments", function.get("input")))
        )
    if not calls and (legacy := as_dict(message.get("function_call"))).get("name"):
        calls.append(tool_call_of(None, legacy["name"], legacy.get("arguments")))
    reason = choice.get("finish_reason")
    return Choice(choice, texts_of(message.get("content")), calls, "refusal" if message.get("refusal") else reason)


def _assemble(events: list[Event]) -> Assembled:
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
        # TensorZero gives the pieces of one block an id, and no index.
        goes_on = update.get("type") in _RUNS or ("id" in update and update["id"] == first_dict(items[-1:]).get("id"))
        recent = items[-64:] if "index" in update else items[-1:] if goes_on else []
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


def _limit_key(model: str) -> str:
    """OpenAI's reasoning models reject max_tokens, which is the only spelling that some compatible servers know."""
    return "max_completion_tokens" if "max_tokens on Chat" in model_facts(model).refuses else "max_tokens"


def _hand_back(answer: Body, results: dict[str, str], reasoning: bool) -> list[Body]:
    message = as_dict(first_dict(answer.get("choices")).get("message")) | {"role": "assistant"}
    message["content_blocks"] = [_whole_block(block) for block in dicts(message.get("content_blocks"))]
    kept = {k: v for k, v in message.items() if v and (reasoning or k in ("role", "content", "tool_calls"))}
    replies = [{"role": "tool", "tool_call_id": call, "content": result} for call, result in results.items()]
    return [{"content": None} | kept, *replies]


def _whole_block(block: Body) -> Body:
    """Portkey streams the provider's blocks as deltas with no type, which a client tells by their fields."""
    if not (delta := as_dict(block.get("delta"))):
        return block
    kind = "redacted_thinking" if "data" in delta else "thinking" if "signature" in delta else "text"
    return {"type": kind} | delta


API = Api(
    name="chat",
    url_pattern=r"/chat/completions$",
    turns_key="messages",
    is_answer=lambda body: "choices" in body,
    names_tool_calls=True,
    is_event=lambda event: "choices" in event,
    ends_with_done=True,
    sending=Sending(
        endpoint="/chat/completions",
        usual_model="gpt-5.4",
        limit_key=_limit_key,
        usage_option="include_usage",
        hand_back=_hand_back,
    ),
    read_answer=_read,
    assemble=_assemble,
)
