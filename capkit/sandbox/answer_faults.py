"""What the stand-in gateway can do to an answer: first in Messages form, then in the client's own."""

from typing import Any

import orjson

from capkit.sandbox.chat import THINKING, inclusive_counts
from capkit.sandbox.errors import Json
from capkit.sandbox.request_faults import ID_WRAPPER, SIGNATURE_WRAPPER

_CACHE_COUNTERS = ("cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation")
_KNOWN_BLOCK_FIELDS = {"type", "text", "citations", "thinking", "signature", "data", "id", "name", "input", "caller"}
_KNOWN_BLOCK_FIELDS |= {"tool_use_id", "content"}
_KNOWN_FIELDS = {"id", "type", "role", "model", "content", "stop_reason", "stop_sequence", "stop_details", "usage"}


class AnswerEditor:
    """Applies the switches that are on to one answer, whole or event by event. It edits in place."""

    def __init__(self, on: frozenset[str], api: str, model: str) -> None:
        self.on, self.api, self.model = on, api, model
        self.usage: Json = {}  # the provider's own, as far as it has arrived
        self.early_usage: Json = {}
        self.open_index: int | None = None
        self.ended = self.merging = False
        self.blocks_sent = 0

    def whole(self, message: Json) -> Json:
        """An unstreamed answer."""
        self._envelope(message, message["usage"])
        for block in message["content"]:
            self._block(block)
        return message

    def event(self, event: Json) -> list[Json]:
        """The events to send on in place of this one."""
        kind = event["type"]
        if kind == "message_start":
            message = event["message"]
            self._envelope(message, message["usage"])
            self.early_usage = message["usage"]
            if self.on & {"stream-usage-lost", "stream-usage-late"}:
                message["usage"] = {"input_tokens": 0, "output_tokens": 0}
        elif kind == "message_delta":
            closing = self._close_block()
            self.ended = True
            self._envelope(event["delta"], event.setdefault("usage", {}))
            if "stream-usage-lost" in self.on:
                event["usage"] = {"output_tokens": 0}
            elif "stream-usage-late" in self.on:
                event["usage"] = self.early_usage | event["usage"]
            return [*closing, event]
        elif kind.startswith("content_block"):
            return self._block_event(event)
        elif kind == "error" and "stream-failure-masked" in self.on:
            return self.normal_ending()
        elif kind == "message_stop" and "sentinel-omitted" in self.on:
            return []
        return [event]

    def normal_ending(self) -> list[Json]:
        """Events that close a broken stream as if the model had finished."""
        if self.ended or not self.usage:
            return []
        self.ended = True
        ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}}
        return [*self._close_block(), ending, {"type": "message_stop"}]

    def _close_block(self) -> list[Json]:
        index, self.open_index = self.open_index, None
        return [] if index is None else [{"type": "content_block_stop", "index": index}]

    def _block_event(self, event: Json) -> list[Json]:
        if event["type"] == "content_block_stop":
            return [] if self.merging else self._close_block()
        if event["type"] == "content_block_start":
            is_call = event["content_block"]["type"] == "tool_use"
            if self.merging and is_call:
                return []  # its arguments run on into the call before
            closing = self._close_block()
            self.merging = is_call and "tool-calls-merged" in self.on
            self.open_index, self.blocks_sent = self.blocks_sent, self.blocks_sent + 1
            self._block(event["content_block"])
            return [*closing, event | {"index": self.open_index}]
        delta = event["delta"]
        if "citation" in delta and "citations-dropped" in self.on:
            return []
        if "signature" in delta:
            self._signature(delta)
        return [event | {"index": self.open_index}] if len(delta) > 1 else []

    def _signature(self, holder: Json) -> None:
        if "signature-dropped" in self.on:
            holder.pop("signature", None)
            holder.pop("data", None)
        elif "signature-wrapped" in self.on and holder.get("signature"):
            holder["signature"] = SIGNATURE_WRAPPER + holder["signature"]

    def _block(self, block: Json) -> None:
        on = self.on
        if block["type"] in THINKING:
            self._signature(block)
        if "thinking-retyped" in on and block.get("thinking", "").startswith('{"') and block["thinking"].endswith("}"):
            block["thinking"] = orjson.loads(block["thinking"])  # a normaliser that parses whatever looks like JSON
        if "citations-dropped" in on:
            block.pop("citations", None)
        if "tool-ids-rewritten" in on and block["type"] == "tool_use":
            block["id"] = ID_WRAPPER + block["id"]
        if "unknown-fields-dropped" in on:
            _keep_only(block, _KNOWN_BLOCK_FIELDS)

    def _envelope(self, fields: Json, usage: Json) -> None:
        """Edit what a message, its first event and its last one have in common."""
        on = self.on
        self.usage |= usage
        if "model" in fields and "model-substituted" in on:
            fields["model"] = self.model
        elif "model" in fields and "model-resolved" in on:
            dated = fields["model"][-8:].isdigit()
            fields["model"] = f"anthropic/{fields['model']}{'' if dated else '-20260217'}"
        if "stop-reason-collapsed" in on and fields.get("stop_reason") not in (None, "tool_use", "stop_sequence"):
            fields["stop_reason"] = "end_turn"
        if "stop-reason-renamed" in on and fields.get("stop_reason") == "max_tokens":
            fields["stop_reason"] = "length"
        if "unknown-fields-dropped" in on:
            _keep_only(fields, _KNOWN_FIELDS)
        if on & {"cost-reported", "cost-mispriced"} and fields.get("stop_reason"):
            usage |= _charge(self.usage, self.model, "cost-mispriced" in on)
        if "input_tokens" in usage:
            self._counters(usage)

    def _counters(self, usage: Json) -> None:
        on = self.on
        if "template-tokens" in on:
            usage["input_tokens"] += 4
        if "usage-double-counted" in on:
            usage["input_tokens"] += usage.get("cache_read_input_tokens") or 0
        if "usage-undercounted" in on and (details := usage.get("output_tokens_details")):
            usage["output_tokens"] -= details["thinking_tokens"]
        if "cache-usage-hidden" in on:
            usage["input_tokens"] = inclusive_counts(usage)[0]
            _keep_only(usage, usage.keys() - _CACHE_COUNTERS)

    def outgoing(self, payload: Any) -> Any:
        """Edit a Chat or Responses body or event, for the switches that only those forms can show."""
        if self.api == "messages" or not self.on or not isinstance(payload, dict):
            return payload
        body = payload.get("response", payload)
        if body.get("usage"):
            if "stream-usage-lost" in self.on and (body is not payload or body.get("choices") == []):
                body["usage"] = None
            else:
                self._inclusive_counters(body["usage"])
        for choice in body.get("choices", ()) if "citations-annotated" in self.on else ():
            _annotate(choice.get("message") or choice["delta"])
        return payload

    def _inclusive_counters(self, usage: Json) -> None:
        name = "prompt_tokens" if self.api == "chat" else "input_tokens"
        details = usage.get(f"{name}_details") or {}
        cached = details.get("cached_tokens", 0) + details.get("cache_write_tokens", 0)
        if "usage-undercounted" in self.on:
            usage[name] -= cached
            usage["total_tokens"] -= cached
        elif "usage-exclusive" in self.on and self.api == "chat":
            usage[name] -= cached  # the total still holds them, so arithmetic tells the convention
        elif "cache-usage-renamed" in self.on and self.api == "chat" and details:
            _keep_only(usage, usage.keys() - _CACHE_COUNTERS)
            details["cached_read_tokens"] = details.pop("cached_tokens", 0)
            details["cached_write_tokens"] = details.pop("cache_write_tokens", 0)


def _keep_only(fields: Json, names: set[str]) -> None:
    for name in fields.keys() - names:
        del fields[name]


def _annotate(message: Json) -> None:
    if groups := message.get("provider_specific_fields", {}).pop("citations", None):
        message["annotations"] = [citation for group in groups for citation in group]


def _charge(usage: Json, model: str, mispriced: bool) -> Json:
    """The call's cost at list prices, rounded; when mispriced, cached tokens are charged as fresh ones."""
    import genai_prices  # slow to import, and only these two switches need it

    prompt, cached, _ = inclusive_counts(usage)
    long_writes = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens", 0)
    discounted = {
        "cache_read_tokens": cached.get("cached_tokens", 0),
        "cache_write_tokens": cached.get("cache_write_tokens", 0),
        "cache_write_1h_tokens": long_writes,
    }
    counts = genai_prices.Usage(
        input_tokens=prompt, output_tokens=usage["output_tokens"], **({} if mispriced else discounted)
    )
    try:
        return {"cost": round(float(genai_prices.calc_price(counts, model).total_price), 6)}
    except LookupError:
        return {}
