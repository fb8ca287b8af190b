"""The simulated model. Each feature of a request has a visible effect, so a lost one shows in the answer."""

import base64
import hashlib
import re
from collections import Counter
from random import Random
from typing import Any

import msgspec
import orjson
import xxhash

from capkit.sandbox.content import exact_answer, fill_schema, is_closed, prose, words_wanted
from capkit.sandbox.requests import CHARS_PER_TOKEN, SIGNING_MODELS, THINKING, Part, count_tokens, to_json
from capkit.sandbox.serving import Json, Refused

FRAMING_TOKENS = 3  # what opens the assistant's turn; never cached
INTERLEAVED_BETA = "interleaved-thinking-2025-05-14"
SCRIPTED_ENDINGS = {"refusal": "refusal", "pause": "pause_turn", "context-exceeded": "model_context_window_exceeded"}
_SCRIPT = re.compile(r"SANDBOX:([a-z0-9-]+)")
_EFFORT = {"none": 0.2, "minimal": 0.2, "low": 0.4, "medium": 0.7, "high": 1.0, "xhigh": 2.0, "max": 3.0}
_SUBJECTS = re.compile(r"\b(?:for|in|of) ((?:[\w-]{1,40}, ){0,9}[\w-]{1,40},? and [\w-]+)")
_SETTING = re.compile(r"""\b(?:[Ss]et (\w{1,40}) to |(\w{1,40})=)("[^"]{0,200}"|'[^']{0,200}'|[\w-]+(?:\.\d+)?)""")
_QUESTION_CHARS = 4000  # only the end of a long message is read as the question


class Task(msgspec.Struct, frozen=True):
    """One request as the model gets it. `stamp` is unique to the answer; `asked` counts each caller's questions."""

    request: Json
    parts: list[Part]
    betas: list[str]
    scripts: list[str]
    stamp: str
    caller: str
    asked: Counter[float]


class Reply(msgspec.Struct):
    """Content blocks, how they ended and what they cost."""

    content: list[Json]
    stop_reason: str
    stop_sequence: str | None = None
    output_tokens: int = 0
    thinking_tokens: int = 0


def read_scripts(parts: list[Part]) -> list[str]:
    """The `SANDBOX:word` instructions in the last user message."""
    return [word for part in _last_user_parts(parts) for word in _SCRIPT.findall(part.text)]


def check(task: Task) -> None:
    """Refuse what the real API refuses and a gateway can cause."""
    if not isinstance(limit := task.request.get("max_tokens"), int) or limit < 0:
        raise Refused("max_tokens: Input should be a whole number, 0 or more")
    edits = task.request.get("context_management")
    if isinstance(edits, dict) and not any(beta.startswith(("context-man", "compact")) for beta in task.betas):
        raise Refused("context_management: Extra inputs are not permitted")
    _check_signatures(task)
    enforces_strict = re.search("claude|gpt", task.request["model"])  # other makers take the flag and ignore it
    for index, part in enumerate(task.parts):
        if enforces_strict and part.block.get("strict") and not is_closed(part.block.get("input_schema")):
            raise Refused(f"tools.{index}: For 'object' type, 'additionalProperties' must be explicitly false")


def reply_to(task: Task, rng: Random) -> Reply:
    """The model's whole turn."""
    request, scripts = task.request, task.scripts
    user_parts = _last_user_parts([part for part in task.parts if part.kind == "text"])
    question = _SCRIPT.sub("", "\n".join(part.text for part in user_parts)[-_QUESTION_CHARS:]).strip()
    calls = _tool_calls(task, question)
    if not calls:
        content = _text_blocks(task, question, rng)
    elif (request.get("tool_choice") or {}).get("type") in ("any", "tool"):
        content = calls
    else:
        content = [{"type": "text", "text": f"Let me check. {prose(0, rng)}"}, *calls]
    if "server-tool" in scripts or "pause" in scripts or (not calls and _may_search(request, question)):
        content = _with_search(content, task.stamp, paused="pause" in scripts)
    content = _with_thinking(content, task, rng)
    ending = next((SCRIPTED_ENDINGS[word] for word in scripts if word in SCRIPTED_ENDINGS), None)
    reply = _generate(content, ending or ("tool_use" if calls else "end_turn"), request)
    for index, block in enumerate(reply.content):
        if block["type"] == "thinking":
            block["signature"] = _sign(block["thinking"], f"{task.stamp}{index}", _binding(task))
            if (request.get("thinking") or {}).get("display") == "omitted":
                block["thinking"] = ""
    return reply


def _last_user_parts(parts: list[Part]) -> list[Part]:
    last = next((part.turn for part in reversed(parts) if part.role == "user"), None)
    return [part for part in parts if part.turn == last]


def _effort(request: Json) -> float:
    return _EFFORT.get((request.get("output_config") or {}).get("effort") or "high", 1.0)


def _asked_values(question: str) -> Json:
    """Values that the question dictates, as in "set days to 9" or "unit=kelvin"."""
    values: dict[str, Any] = {}
    for spoken, assigned, text in _SETTING.findall(question):
        try:
            values[spoken or assigned] = orjson.loads(text)
        except orjson.JSONDecodeError:
            values[spoken or assigned] = text.strip("'")
    return values


def _subjects(question: str) -> list[str]:
    """What the question is about: each item of a list, or else its last name or number."""
    if match := _SUBJECTS.search(question):
        return re.split(r",? and |, ", match[1])
    return re.findall(r"(?<=[a-z] )[A-Z0-9][\w-]*", _SETTING.sub("", question))[-1:] or ["example"]


def _tool_calls(task: Task, question: str) -> list[Json]:
    """The calls that are forced, or that the question invites and no result has yet answered."""
    choice = task.request.get("tool_choice") or {}
    tools = [tool for tool in task.request.get("tools") or [] if "input_schema" in tool]
    if not tools or choice.get("type") == "none":
        return []
    words = set(re.findall(r"[a-z]{4,}", question.lower()))
    chosen = [tool for tool in tools if tool["name"] in question]
    if not chosen:
        best = max(tools, key=lambda tool: len(words & set(re.split(r"[\W_]", tool["name"].lower()))))
        chosen = [best] if words & {"tool", "tools", *re.split(r"[\W_]", best["name"].lower())} else []
    if choice.get("type") == "tool":
        chosen = [tool for tool in tools if tool["name"] == choice.get("name")]
    elif choice.get("type") == "any":
        chosen = chosen or tools[:1]
    elif all(part.kind == "tool_result" for part in _last_user_parts(task.parts)):
        return []
    wanted = [(tool, subject) for tool in chosen for subject in _subjects(question)]
    asked = _asked_values(question)
    return [
        {
            "type": "tool_use",
            "id": f"toolu_{task.stamp}{index}",
            "name": tool["name"],
            "input": fill_schema({"type": "object", **tool["input_schema"]}, subject, asked, bool(tool.get("strict"))),
            "caller": {"type": "direct"},
            **({"input_schema_strict": True} if "strict-flag" in task.scripts else {}),
        }
        for index, (tool, subject) in enumerate(wanted[: 1 if choice.get("disable_parallel_tool_use") else 16])
    ]


def _text_blocks(task: Task, question: str, rng: Random) -> list[Json]:
    request = task.request
    exact = exact_answer(question, task.parts, "haiku" in request["model"], task.asked, task.caller)
    if wanted := (request.get("output_config") or {}).get("format") or request.get("output_format"):
        subject = exact or _subjects(question)[0]
        value = fill_schema(wanted.get("schema") or {"type": "object"}, subject, _asked_values(question), strict=True)
        return [{"type": "text", "text": to_json(value)}]
    length = words_wanted(question) * (0.5 + _effort(request) / 2)
    block: Json = {"type": "text", "text": exact or prose(length, rng)}
    if citation := _citation(task.parts, exact):
        block["citations"] = [citation]
    return [block]


def _citation(parts: list[Part], answer: str | None) -> Json | None:
    """The sentence that holds the answer, or else the first one, from the documents that allow citing."""
    documents = [part for part in parts if part.kind == "document"]
    citable = [
        (index, part) for index, part in enumerate(documents) if (part.block.get("citations") or {}).get("enabled")
    ]
    if not citable:
        return None
    index, part = next(((index, part) for index, part in citable if answer and answer in part.text), citable[0])
    answer_at = max(part.text.find(answer or ""), 0)
    start = part.text.rfind(".", 0, answer_at) + 1
    end = part.text.find(".", answer_at) + 1 or len(part.text)
    return {
        "type": "char_location",
        "cited_text": part.text[start:end],
        "document_index": index,
        "document_title": part.block.get("title"),
        "start_char_index": start,
        "end_char_index": end,
    }


def _may_search(request: Json, question: str) -> bool:
    offered = any((tool.get("type") or "").startswith("web_search") for tool in request.get("tools") or [])
    return offered and "search" in question.lower()


def _with_search(content: list[Json], stamp: str, paused: bool) -> list[Json]:
    """A web search run by the provider. A paused turn stops before the result."""
    call = {"type": "server_tool_use", "id": f"srvtoolu_{stamp}", "name": "web_search", "input": {"query": "tides"}}
    if paused:
        return [*content, call]
    page = {"url": "https://example.invalid/tides", "title": "Tide tables"}
    hit = {"type": "web_search_result", **page, "encrypted_content": _sign("page", stamp), "page_age": None}
    cited = {"cited_text": "High tide is at noon.", "encrypted_index": _sign("index", stamp)}
    if content[0]["type"] == "text":
        content[0]["citations"] = [{"type": "web_search_result_location", **page, **cited}]
    return [call, {"type": "web_search_tool_result", "tool_use_id": call["id"], "content": [hit]}, *content]


def _thinking_words(task: Task, calls_tool: bool) -> float:
    """How long the model thinks: longer with budget and effort, and not at all where its history forbids it."""
    setting = task.request.get("thinking") or {}
    if setting.get("type") not in ("enabled", "adaptive"):
        must_sign = calls_tool and SIGNING_MODELS.search(task.request["model"])
        return 40 if must_sign or {"interleaved", "redacted", "json-thinking"} & set(task.scripts) else 0
    if setting["type"] == "adaptive":
        return 80 * _effort(task.request)
    # A tool turn that comes back without its thinking is not an error: thinking is silently switched off.
    asked = max((part.turn for part in task.parts if part.role == "user" and part.kind == "text"), default=-1)
    turn = {part.kind for part in task.parts if part.turn > asked}
    if "tool_use" in turn and turn.isdisjoint(THINKING):
        return 0
    return min(setting.get("budget_tokens") or 1024, 32_000) / 32 * _effort(task.request)


def _with_thinking(content: list[Json], task: Task, rng: Random) -> list[Json]:
    if not (words := _thinking_words(task, content[-1]["type"] == "tool_use")):
        return content

    def thought() -> Json:
        text = f"{_THINKING_OPENING} {prose(words, rng)}"
        return {"type": "thinking", "thinking": to_json({"plan": text}) if "json-thinking" in task.scripts else text}

    opening = [thought()]
    if "redacted" in task.scripts:
        opening.append({"type": "redacted_thinking", "data": _sign("", task.stamp, _binding(task))})
    if "interleaved" in task.scripts:
        return [*opening, {"type": "text", "text": f"First, a note. {prose(0, rng)}"}, thought(), *content]
    if INTERLEAVED_BETA in task.betas and content[0]["type"] == "server_tool_use":
        return [*opening, *content[:2], thought(), *content[2:]]
    return [*opening, *content]


def _generate(content: list[Json], ending: str, request: Json) -> Reply:
    """Emit blocks until they run out, a stop sequence appears or the output limit is reached."""
    reply = Reply([], ending)
    for block in content:
        kind, left = block["type"], request["max_tokens"] - reply.output_tokens
        if kind == "text":
            stops = [(block["text"].find(stop), stop) for stop in request.get("stop_sequences") or [] if stop]
            if hit := min((each for each in stops if 0 <= each[0] < left * CHARS_PER_TOKEN), default=None):
                block["text"], reply.stop_reason, reply.stop_sequence = block["text"][: hit[0]], "stop_sequence", hit[1]
        text = block.get(kind) or (block["name"] + to_json(block["input"]) if "input" in block else "")
        tokens = max(count_tokens(text), 1)
        if cut := tokens > left:
            block |= {kind: text[: left * CHARS_PER_TOKEN]} if kind in block else {"input": {}} if text else {}
            tokens, reply.stop_reason, reply.stop_sequence = left, "max_tokens", None
        if tokens:
            reply.content.append(block)
        reply.output_tokens += tokens
        reply.thinking_tokens += tokens * (kind == "thinking")
        if cut or reply.stop_sequence:
            break
    return reply


# Signatures on thinking. They are a checksum, not a secret: any sandbox accepts any other's

_THINKING_OPENING = "Let me work through this step by step."
_PREFIX = "EsBx"
_SALT_CHARS, _DIGEST_CHARS = 12, 40
_BINDING_MODELS = re.compile(r"(fable|mythos)-(5[-.][1-9]|[6-9])\b|(opus|sonnet|haiku)-(5[-.][5-9]|[6-9])\b")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.blake2s(text.encode(), digest_size=30).digest()).decode()


def _sign(text: str, salt: str, binding: str = "") -> str:
    """A signature over a text, different for every salt, and tied to a conversation if given its `binding`."""
    signed = _PREFIX + _digest(salt)[:_SALT_CHARS] + binding + _digest(text)
    return signed + _digest(signed)


def _bindings(task: Task) -> list[str]:
    """For each part, a digest of the conversation that its turn answers; empty where the model does not bind.

    Markers, settings, the order of tools and earlier thinking are no part of it.
    """
    if not _BINDING_MODELS.search(task.request["model"]):
        return [""] * len(task.parts)
    chain = xxhash.xxh3_128(b"\0".join(sorted(part.key for part in task.parts if part.segment == "tools")))
    bindings, binding = [], ""
    for part in task.parts:
        if part.segment != "tools" and part.kind not in THINKING:
            chain.update(f"\0{part.segment}\0{part.role}\0".encode() + part.key)
        if part.role != "assistant":
            binding = chain.hexdigest()
        bindings.append(binding)
    return bindings


def _binding(task: Task) -> str:
    """What the thinking in this task's answer is bound to."""
    return "".join(_bindings(task)[-1:])


def _check_signatures(task: Task) -> None:
    """Refuse thinking that is unsigned, or that a sandbox wrote and someone then edited or moved.

    A real provider's signature cannot be checked here, so it passes and recorded conversations can be replayed.
    """
    for part, binding in zip(task.parts, _bindings(task), strict=True):
        if part.kind not in THINKING:
            continue
        field, path = "signature" if part.kind == "thinking" else "data", f"messages.{part.turn}.content"
        signature = part.block.get(field)
        text = "" if "gemini" in task.request["model"] else part.block.get("thinking", "")  # Gemini's is a summary
        if not signature:
            raise Refused(f"{path}.{part.kind}.{field}: Field required")
        if not (signature.startswith(_PREFIX) or text.startswith(_THINKING_OPENING)):
            continue
        invalid = f"{path}: Invalid `{field}` in `{part.kind}` block"
        signed, checksum = signature[:-_DIGEST_CHARS], signature[-_DIGEST_CHARS:]
        # Empty text is what `display: "omitted"` returns, so it goes with any intact signature.
        if checksum != _digest(signed) or (text and not signed.endswith(_digest(text))):
            raise Refused(invalid)
        bound_to = signed[len(_PREFIX) + _SALT_CHARS : -_DIGEST_CHARS]
        if binding and bound_to and bound_to != binding:
            raise Refused(f"{invalid}. The block is bound to a different conversation.")
