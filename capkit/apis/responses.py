"""OpenAI's Responses API."""

from typing import Any

from capkit.apis.api import THINKING_TYPES, Api, Assembled, Choice, Event, Sending, texts_of, tool_call_of
from capkit.apis.values import Body, append_text, as_dict, dicts, index_of, list_at, overwrite

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_ITEM_FIELDS = {
    "function_call_arguments": "arguments",
    "mcp_call_arguments": "arguments",
    "custom_tool_call_input": "input",
    "code_interpreter_call_code": "code",
}


def _read(body: Body) -> Choice:
    """Read a Responses object."""
    texts, calls = [], []
    reason = as_dict(body.get("incomplete_details")).get("reason") or body.get("status")
    for item in dicts(body.get("output")):
        if item.get("type") in ("message", None):
            texts += texts_of(item.get("content"))
            if any(part.get("refusal") for part in dicts(item.get("content"))):
                reason = "refusal"
        elif item.get("type") in ("function_call", "custom_tool_call"):
            calls.append(tool_call_of(item.get("call_id"), item.get("name"), item.get("arguments", item.get("input"))))
    return Choice(body.get("output"), texts, calls, reason)


def _assemble(events: list[Event]) -> Assembled:
    """Take the terminal event's response; the items seen on the way stand in for what it leaves out."""
    body: dict[str, Any] = {}
    items: dict[int, dict[str, Any]] = {}
    content_ends, finished = [], False
    for event, end in events:
        kind = str(event.get("type"))
        index = index_of(event, "output_index", len(items) - (kind != "response.output_item.added"))
        if kind.endswith(".delta"):
            if isinstance(event.get("delta"), str) and event["delta"]:
                content_ends.append(end)
                _add_delta(items.setdefault(index, {}), kind.split(".")[-2], event)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            items[index] = as_dict(event.get("item"))
        elif isinstance(event.get("response"), dict):
            body = event["response"]
            if kind in _ENDINGS:
                finished = True
                overwrite(body, event, skip=("type", "response", "sequence_number", *body))
    seen = [items[index] for index in sorted(items)]
    if not (finished and body.get("output")):
        body["output"] = seen
    encrypted = {str(item["id"]): item.get("encrypted_content") for item in seen if item.get("id")}
    for item in dicts(body["output"]):
        if not item.get("encrypted_content") and (content := encrypted.get(str(item.get("id")))):
            item["encrypted_content"] = content
    return body, finished, content_ends


def _add_delta(item: dict[str, Any], name: str, event: dict[str, Any]) -> None:
    """Add a piece of text or tool input to an item that is not done yet."""
    if name in _ITEM_FIELDS:
        append_text(item, _ITEM_FIELDS[name], event["delta"])
        return
    key = "summary" if name == "reasoning_summary_text" else "content"
    parts = list_at(item, key)
    if not dicts(parts[-1:]) or index_of(event, f"{key}_index", 0) >= len(parts):
        parts.append({"type": "summary_text" if key == "summary" else name})
    append_text(parts[-1], "refusal" if name == "refusal" else "text", event["delta"])


def only_in_ending(text: str, value: str) -> bool:
    """Say whether a stream gives `value` only after its items are done, too late for a client that collects them."""
    last_item = text.rfind("response.output_item.done")
    return last_item >= 0 and text.find(value) > text.find("response.completed", last_item) >= 0


def _hand_back(answer: Body, results: dict[str, str], reasoning: bool) -> list[Body]:
    thoughts = ("reasoning", *THINKING_TYPES)
    items = [item for item in dicts(answer.get("output")) if reasoning or item.get("type") not in thoughts]
    replies = [{"type": "function_call_output", "call_id": call, "output": result} for call, result in results.items()]
    return [*items, *replies]


API = Api(
    name="responses",
    url_pattern=r"/responses$",
    turns_key="input",
    system_keys=("instructions",),
    is_answer=lambda body: type(body.get("output")) is list or body.get("object") == "response",
    names_tool_calls=False,
    is_event=lambda event: str(event.get("type")).startswith("response."),
    sending=Sending(
        endpoint="/responses",
        usual_model="gpt-5.4",
        text_type="input_text",
        limit_key=lambda model: "max_output_tokens",
        hand_back=_hand_back,
    ),
    read_answer=_read,
    assemble=_assemble,
)
