"""An application whose caching can be wasteful in each known way, and the same application once fixes are made."""

import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from uuid import UUID

from simulated.days import DAY_S, START_S, call
from simulated.provider import CHARACTERS_PER_TOKEN, CLAUDE

GEMINI = "gemini-2.5-flash"
TEXT = "the order of a refund is shipped within thirty days and we answer each customer by policy or account"
WORDS = TEXT.split()


@cache
def prose(tokens, topic):
    return " ".join(random.Random(topic).choices(WORDS, k=2 * tokens))[: CHARACTERS_PER_TOKEN * tokens]


@dataclass(frozen=True)
class App:
    """The defaults are healthy: questions under one marked system prompt, close enough to keep it alive."""

    model: str = CLAUDE
    visits: int = 60
    hours: float = 1.5  # in which the visits start
    turns: int = 1
    pauses_s: tuple = (10, 60)
    marks: tuple = ("system",)  # or "instructions", "question", "last"
    ttl: str | None = None
    varying: tuple = ()  # "timestamp", "id", "name", "tools", "keys"
    tenants: int = 1
    shared_tokens: int = 2000
    notes: str | None = None  # each visit's own, after the instructions: in "a block" or "the same block"
    question_tokens: int = 40
    reminder: bool = False  # a last block of the newest message, which the history leaves out

    def fixed(self, code):
        """What an engineer would make of each piece of advice."""
        steady = {
            "move_timestamp": ["timestamp"],
            "move_id": ["id", "name"],
            "fix_tool_order": ["tools"],
            "fix_key_order": ["keys"],
        }
        if code in steady:
            return replace(self, varying=tuple(one for one in self.varying if one not in steady[code]))
        changes = {
            "add_marker": {"marks": (*self.marks, "instructions")},
            "move_marker": {
                "marks": ("instructions", *["question"] * self.reminder),
                "notes": self.notes and "a block",
            },
            "mark_history": {"marks": (*self.marks, "last")},
            "lengthen_lifetime": {"ttl": "1h"},
            "shorten_lifetime": {"ttl": None},
            "stop_caching": {"marks": ()},
            "stop_rebuilds": {"varying": ()},
        }
        return replace(self, **changes[code])

    def day(self, workload="app"):
        """Its calls, at times that no fix changes."""
        rng, calls = random.Random(workload), []
        for visit in range(self.visits):
            time_s, tenant = rng.uniform(0, 3600 * self.hours), rng.randrange(self.tenants)
            for turn in range(self.turns):
                body = self._request(workload, visit, turn, tenant, time_s)
                calls.append(call(round(time_s, 3), body, workload, conversation=f"{workload} {visit}"))
                time_s += rng.uniform(*self.pauses_s)
        return sorted(calls, key=lambda line: line["timestamp"])

    def _request(self, workload, visit, turn, tenant, time_s):
        rng = random.Random(f"{visit} {turn}")
        opening = f"You work for {prose(8, tenant)}. " * (self.tenants > 1)
        opening += f"It is {datetime.fromtimestamp(START_S + time_s, UTC):%A %d %B, %H:%M:%S}. " * (
            "timestamp" in self.varying
        )
        opening += f"Request {UUID(int=rng.getrandbits(128))}. " * ("id" in self.varying)
        opening += f"You talk to {' '.join(rng.choices(WORDS, k=3 + visit % 3))}. " if "name" in self.varying else ""
        texts = [opening + prose(self.shared_tokens, workload)] if self.shared_tokens else []
        if self.notes:
            texts.append(prose(1200, f"notes {visit}"))
        system = [_block(one) for one in (["\n".join(texts)] if self.notes == "the same block" else texts)]
        said = [prose(self.question_tokens, f"{workload} {visit} {number}") for number in range(2 * turn + 1)]
        messages = [{"role": ("user", "assistant")[at % 2], "content": [_block(one)]} for at, one in enumerate(said)]
        newest = messages[-1]["content"]
        newest += [_block(prose(30, f"reminder {visit} {turn}"))] * self.reminder
        blocks = {"instructions": system[0], "system": system[-1], "question": newest[0], "last": newest[-1]}
        for place, block in blocks.items():
            if place in self.marks and self.model == CLAUDE:
                block["cache_control"] = {"type": "ephemeral"} | ({"ttl": self.ttl} if self.ttl else {})
        tools = [self._tool(f"{workload}_{number}", rng) for number in range(5)]
        if "tools" in self.varying:
            rng.shuffle(tools)
        if self.model == CLAUDE:
            return {"model": self.model, "max_tokens": 99, "tools": tools, "system": system, "messages": messages}
        tools = [{"type": "function", "function": tool} for tool in tools]
        return {"model": self.model, "tools": tools, "messages": [{"role": "system", "content": system}, *messages]}

    def _tool(self, name, rng):
        names = rng.sample("abcd", 4) if "keys" in self.varying else "abcd"
        schema = {"type": "object", "properties": {one: {"type": "string"} for one in names}}
        return {"name": name, "description": prose(10, name), "input_schema": schema}


def _block(text):
    return {"type": "text", "text": text}


def day_of(apps):
    """The calls of several workloads, between two small ones that touch the ends of the day."""
    ping = {"model": CLAUDE, "max_tokens": 9, "messages": [{"role": "user", "content": "Are you there?"}]}
    calls = [line for name, app in apps.items() for line in app.day(name)]
    return sorted([call(0, ping, "ping"), *calls, call(DAY_S - 1, ping, "ping")], key=lambda line: line["timestamp"])


def usage_alone(log, *also_dropped):
    dropped = ("request", *also_dropped)
    return [{name: value for name, value in line.items() if name not in dropped} for line in log]


def in_converse(line):
    """A line of a Messages log, as Bedrock's Converse API would have it."""

    def blocks(parts):
        points = [
            [{"cachePoint": part["cache_control"] | {"type": "default"}}] if "cache_control" in part else []
            for part in parts
        ]
        return [one for part, point in zip(parts, points, strict=True) for one in ({"text": part["text"]}, *point)]

    body = line["request"]
    if "tools" not in body:
        return line
    tools = [
        {
            "toolSpec": {
                "name": one["name"],
                "inputSchema": {"json": one["input_schema"]},
                "description": one["description"],
            }
        }
        for one in body["tools"]
    ]
    messages = [one | {"content": blocks(one["content"])} for one in body["messages"]]
    request = {
        "modelId": CLAUDE,
        "toolConfig": {"tools": tools},
        "system": blocks(body["system"]),
        "messages": messages,
    }
    return line | {"url": f"https://api.example.com/model/{CLAUDE}/converse", "request": request}


def in_chat(line):
    """The same, as a gateway takes Claude's requests in Chat."""
    body = line["request"]
    if "tools" not in body:
        return line
    tools = [{"type": "function", "function": tool} for tool in body["tools"]]
    request = {
        "model": CLAUDE,
        "tools": tools,
        "messages": [{"role": "system", "content": body["system"]}, *body["messages"]],
    }
    return line | {"url": "https://api.example.com/v1/chat/completions", "request": request}


def in_gemini(line):
    """A line of a Chat log, as Gemini's API would have it."""
    body = line["request"]
    if "tools" not in body:
        return line
    system, *messages = body["messages"]
    roles, usage = {"user": "user", "assistant": "model"}, line["response"]["usage"]
    request = {
        "tools": [{"functionDeclarations": [tool["function"] for tool in body["tools"]]}],
        "systemInstruction": {"parts": [{"text": part["text"]} for part in system["content"]]},
        "contents": [{"role": roles[one["role"]], "parts": [{"text": one["content"][0]["text"]}]} for one in messages],
    }
    counts = {
        "promptTokenCount": usage["prompt_tokens"],
        "cachedContentTokenCount": usage["prompt_tokens_details"]["cached_tokens"],
        "candidatesTokenCount": usage["completion_tokens"],
    }
    url = f"https://api.example.com/v1beta/models/{GEMINI}:generateContent"
    return line | {"url": url, "request": request, "response": {"candidates": [], "usageMetadata": counts}}
