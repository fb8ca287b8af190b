"""Answers as separate live calls give them: no two share an id, a signature or their words."""

import json
from random import Random

from hypothesis import strategies as st
from json_lines import read_lines

MODEL = "claude-sonnet-4-6"
_random = Random(0)

junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from(["", "text", "thinking", "stop", '{"a":1}', "x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    *("type", "index", "delta", "choices", "content", "text", "tool_calls", "function", "name", "id"),
                    *("message", "content_block", "candidates", "parts", "output", "response", "item", "usage"),
                    *("signature", "stop_reason", "finish_reason", "status", "citation", "input", "logprobs"),
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=25,
)


def fresh(prefix=""):
    return prefix + _random.randbytes(_random.randrange(45, 80)).hex()


def thinking(**more):
    return {"type": "thinking", "thinking": fresh(), "signature": fresh()} | more


def text(**more):
    return {"type": "text", "text": fresh()} | more


def tool(name="find", **more):
    return {"type": "tool_use", "id": fresh("toolu_"), "name": name, "input": {"city": fresh()}} | more


def cited():
    return text(citations=[{"type": "web_search_result_location", "url": fresh(), "cited_text": fresh()}])


def message(*blocks, stop=None, usage=(), **more):
    blocks = list(blocks) or [text()]
    stop = stop or ("tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn")
    usage = {"input_tokens": 3500, "output_tokens": _random.randrange(20, 900), **dict(usage)}
    envelope = {"id": fresh("msg_"), "type": "message", "role": "assistant", "model": MODEL}
    return envelope | {"content": blocks, "stop_reason": stop, "usage": usage} | more


def chat(stop="stop", usage=(), **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": fresh()} | fields, "finish_reason": stop}
    usage = {"prompt_tokens": 3500, "completion_tokens": _random.randrange(20, 900), **dict(usage)}
    return {"id": fresh("gen-"), "object": "chat.completion", "model": MODEL, "choices": [choice], "usage": usage}


def function(arguments='{"city": "Oslo"}', name="find"):
    return {"id": fresh("toolu_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def recorded(shared_data, name):
    return read_lines(shared_data / "recorded" / f"{name}.jsonl")
