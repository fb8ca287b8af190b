"""Assemble an OpenAI Responses stream."""

from typing import Any

from capkit.apis.streams.pieces import Assembled, Event, append_text, index_of, list_at, overwrite
from capkit.apis.values import as_dict, dicts

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_ITEM_FIELDS = {
    "function_call_arguments": "arguments",
    "mcp_call_arguments": "arguments",
    "custom_tool_call_input": "input",
    "code_interpreter_call_code": "code",
}


def assemble(events: list[Event]) -> Assembled:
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
