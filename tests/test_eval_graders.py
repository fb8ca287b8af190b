import pytest

from capkit.apis.answers import Answer
from capkit.apis.api import ToolCall
from capkit.evals.graders import GRADERS


@pytest.mark.parametrize(
    ("grader", "expected", "right", "wrong"),
    [
        ("exact", 42, " 42\n", "420"),
        ("exact", ["yes", "y"], "y", "Yes"),
        ("contains", ["red", "blue"], "blue and red", "only red"),
        ("icontains", "Red", "a RED one", "blue"),
        ("regex", r"\b42\b", "It is 42.", "It is 142."),
        ("json", {"a": 1, "b": [True]}, '{"b": [true], "a": 1.0}', '{"a": 1, "b": [1]}'),
        ("json", '{"a": 1}', '```json\n{"a": 1}\n```', 'Sure: {"a": 1}'),
        ("json", None, "null", "not JSON"),
    ],
)
def test_text_graders(grader, expected, right, wrong):
    grade = GRADERS[grader](expected)
    assert (grade(Answer(text=right)), grade(Answer(text=wrong))) == (True, False)


@pytest.mark.parametrize(
    ("expected", "passes"),
    [
        ("find", True),
        ({"name": "find", "arguments": {"city": "Oslo"}}, True),
        ({"name": "find", "arguments": {"city": "Rome"}}, False),
        ({"tool": "find", "input": {"city": "Oslo"}}, True),
        ({"name": "find", "arguments": '{"city": "Rome"}'}, False),
        ({"name": "find", "arguments": {"absent": None}}, False),
        (["find", "book"], False),
        ("broken", False),
    ],
)
def test_tool_calls(expected, passes):
    calls = (ToolCall("1", "find", {"city": "Oslo", "days": 2}), ToolCall("2", "broken", '{"city": '))
    assert GRADERS["tool_call"](expected)(Answer(tool_calls=calls)) is passes


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        ("contains", ""),
        ("contains", []),
        ("exact", {"a": 1}),
        ("regex", "("),
        ("tool_call", {"name": "a", "argumnts": {}}),
    ],
)
def test_an_expectation_that_cannot_grade_is_refused(grader, expected):
    with pytest.raises(ValueError):
        GRADERS[grader](expected)
