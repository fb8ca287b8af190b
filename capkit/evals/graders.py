"""Graders: each takes a task's `expected` and gives a function from an answer to a score."""

import re
from collections.abc import Callable
from typing import Any

from capkit.apis.answers import Answer
from capkit.apis.values import parsed

Grade = Callable[[Answer], Any]

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_CALL_KEYS = {"tool": "name", "args": "arguments", "input": "arguments", "parameters": "arguments"}
_OTHER_NAMES = {
    "exact": "exact_match equals equal",
    "contains": "includes substring contains_all",
    "regex": "regexp regular_expression pattern matches",
    "json": "json_equal json_equals json_equality json_match",
    "tool_call": "tool tool_use",
}


def exact(expected: Any) -> Grade:
    """The text, without surrounding space, is the expected one, or one of a list."""
    texts = {text.strip() for text in _texts(expected)}
    return lambda answer: answer.text.strip() in texts


def contains(expected: Any) -> Grade:
    """The text holds the expected one, or all of a list."""
    texts = _texts(expected)
    return lambda answer: all(text in answer.text for text in texts)


def icontains(expected: Any) -> Grade:
    """As `contains`, in any letter case."""
    texts = [text.casefold() for text in _texts(expected)]
    return lambda answer: all(text in answer.text.casefold() for text in texts)


def regex(expected: Any) -> Grade:
    """The pattern, or each of a list, matches somewhere in the text."""
    try:
        patterns = [re.compile(text) for text in _texts(expected)]
    except (re.error, OverflowError, RecursionError):
        raise ValueError("a valid Python regular expression") from None
    return lambda answer: all(pattern.search(answer.text) for pattern in patterns)


def json_equal(expected: Any) -> Grade:
    """The text, alone or in one code fence, is JSON equal to the expected value or to the JSON that it spells."""
    expected = parsed(expected)

    def grade(answer: Answer) -> bool:
        fenced = _FENCE.fullmatch(answer.text.strip())
        text = fenced[1] if fenced else answer.text
        got = parsed(text)
        return got is not text and _same(got, expected)

    return grade


def tool_call(expected: Any) -> Grade:
    """The named tool, or each of a list, is called with at least the given arguments."""
    wanted = [
        {_CALL_KEYS.get(key, key): parsed(value) for key, value in call.items()}
        if isinstance(call, dict)
        else {"name": call}
        for call in _items(parsed(expected))
    ]
    if not wanted or not all(
        call.keys() <= {"name", "arguments"}
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments", {}), dict)
        for call in wanted
    ):
        raise ValueError("a tool's name, or an object with `name` and `arguments`")

    def called(answer: Answer, name: str, arguments: dict[str, Any]) -> bool:
        return any(
            call.name == name
            and isinstance(call.arguments, dict)
            and all(key in call.arguments and _same(call.arguments[key], value) for key, value in arguments.items())
            for call in answer.tool_calls
        )

    return lambda answer: all(called(answer, call["name"], call.get("arguments", {})) for call in wanted)


GRADERS: dict[str, Callable[[Any], Grade]] = {
    "exact": exact,
    "contains": contains,
    "icontains": icontains,
    "regex": regex,
    "json": json_equal,
    "tool_call": tool_call,
}


def grader_name(spelling: str) -> str:
    """The name in GRADERS that a spelling such as `Exact-Match` or `expected_json` stands for, if any."""
    name = re.sub(r"[\s-]+", "_", spelling.strip().lower()).removeprefix("expected_")
    return next((grader for grader, others in _OTHER_NAMES.items() if name in others.split()), name)


def _items(expected: Any) -> list[Any]:
    return expected if isinstance(expected, list) else [expected]


def _texts(expected: Any) -> list[str]:
    """The expected texts. An empty one is refused, since every answer would contain it."""
    items = _items(expected)
    if not items or not all(type(item) in (str, int, float) and str(item).strip() for item in items):
        raise ValueError("some text, a number, or a list of them")
    return [str(item) for item in items]


def _same(got: Any, expected: Any) -> bool:
    """JSON equality: key order is free and 1 equals 1.0, but true is not 1 as it is in Python."""
    if got != expected:
        return False
    if isinstance(expected, dict):
        return all(_same(got[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return all(map(_same, got, expected))
    return isinstance(got, bool) == isinstance(expected, bool)
