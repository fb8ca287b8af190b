import json

import pytest

from capkit.apis.answers import read_answer

THINKING = {"type": "enabled", "budget_tokens": 2000}


@pytest.fixture
def ask(provider, post, asking):
    return lambda content, headers=None, **fields: post(provider.url, asking(content, **fields), headers=headers).body


def arguments(body):
    return [call.arguments for call in read_answer(body).tool_calls]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Reply with exactly: plum tree", "plum tree"),
        ("Count from 3 to 6.", "3 4 5 6"),
        ("What is 17 * 23 - 4?", "387"),
        ("Records: A17=shipped; B42=delayed. What is the value of B42?", "delayed"),
        ("My bell needs a repair. Answer with one of: billing, repair, other.", "repair"),
        ("The code word is fern. The code word is now moss. What is the code word?", "moss"),
        ("What is the code word?", "I was not given one."),
    ],
)
def test_questions_with_one_answer(ask, question, answer):
    assert read_answer(ask(question)).text == answer


def test_some_sums_go_wrong_and_more_on_a_weak_model(ask):
    def right(model):
        return sum(read_answer(ask(f"What is {n} + 7?", model=model)).text == str(n + 7) for n in range(100))

    assert 40 < right("claude-haiku-4-5") + 15 < right("claude-sonnet-4-6") < 100


def test_free_answers_vary_and_have_the_length_asked_for(ask):
    first, second = (ask("Write 500 words on tides.") for _ in range(2))
    assert first["id"] != second["id"] and first["content"] != second["content"]
    assert 400 < len(read_answer(first).text.split()) < 620


def test_stop_sequences_and_the_output_limit(ask):
    stopped = ask("Count from 1 to 50.", stop_sequences=["9", "4"])
    assert (read_answer(stopped).text, stopped["stop_reason"], stopped["stop_sequence"]) == (
        "1 2 3 ",
        "stop_sequence",
        "4",
    )
    cut = ask("Count from 1 to 50.", max_tokens=2, stop_sequences=["9"])
    assert (read_answer(cut).text, cut["stop_reason"], cut["usage"]["output_tokens"]) == ("1 2 3 4 ", "max_tokens", 2)
    assert ask("Warm the cache.", max_tokens=0)["content"] == []


def test_tool_choice_and_parallel_calls(ask, weather):
    question = "What is the weather in Oslo, Lima and Pune?"
    assert [call["city"] for call in arguments(ask(question, tools=[weather]))] == ["Oslo", "Lima", "Pune"]
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(arguments(ask(question, tools=[weather], tool_choice=single))) == 1
    assert not arguments(ask(question, tools=[weather], tool_choice={"type": "none"}))
    assert not arguments(ask("Hello", tools=[weather]))
    assert arguments(ask("Hello", tools=[weather], tool_choice={"type": "tool", "name": "get_weather"}))


def test_only_strict_holds_arguments_to_the_schema(ask, weather):
    question = "Get the weather in Oslo; set unit to kelvin and set days to 5."
    assert arguments(ask(question, tools=[weather])) == [{"city": "Oslo", "unit": "kelvin", "days": 5}]
    assert arguments(ask(question, tools=[weather | {"strict": True}])) == [
        {"city": "Oslo", "unit": "celsius", "days": 5}
    ]
    open_schema = weather["input_schema"] | {"additionalProperties": True}
    assert "error" in ask(question, tools=[weather | {"strict": True, "input_schema": open_schema}])


def test_structured_output_follows_even_a_recursive_schema(ask):
    node = {"type": "object", "properties": {"size": {"type": "integer", "minimum": 9}, "next": {"$ref": "#"}}}
    value = json.loads(read_answer(ask("Go", output_config={"format": {"type": "json_schema", "schema": node}})).text)
    assert list(value) == ["size", "next"] and value["next"]["size"] == 9


def test_thinking_grows_with_budget_and_effort(ask):
    def tokens(**fields):
        return ask("Why?", max_tokens=20_000, **fields)["usage"]["output_tokens_details"]["thinking_tokens"]

    assert 0 == tokens() < 3 * tokens(thinking=THINKING) < tokens(thinking=THINKING | {"budget_tokens": 16_000})
    low, top = (tokens(thinking={"type": "adaptive"}, output_config={"effort": level}) for level in ("low", "max"))
    assert 3 * low < top


def test_thinking_must_come_back_as_it_was_signed(ask, weather):
    question = "What is the weather in Oslo?"
    thought, *rest = ask(question, tools=[weather], thinking=THINKING)["content"]

    def second_turn(*thoughts):
        result = {"type": "tool_result", "tool_use_id": rest[-1]["id"], "content": "Cold"}
        turns = [("user", question), ("assistant", [*thoughts, *rest]), ("user", [result])]
        messages = [{"role": role, "content": content} for role, content in turns]
        body = ask(None, messages=messages, tools=[weather], thinking=THINKING)
        return "refused" if "error" in body else [block["type"] for block in body["content"]]

    assert second_turn(thought) == ["thinking", "text"]
    assert second_turn() == ["text"]
    for edit in ({"thinking": "Other words."}, {"signature": ""}, {"signature": thought["signature"][::-1]}):
        assert second_turn(thought | edit) == "refused"
    assert second_turn({"type": "thinking", "thinking": "From a recording.", "signature": "EqQB"}) != "refused"


def test_a_planted_word_is_found_and_cited(ask):
    source = {"type": "text", "media_type": "text/plain", "data": "It rains. The code word is heron. It stops."}
    question = {"type": "text", "text": "What is the code word?"}
    document = {"type": "document", "source": source}
    assert ask([document, question])["content"] == [{"type": "text", "text": "heron"}]
    (block,) = ask([document | {"citations": {"enabled": True}}, question])["content"]
    assert block["citations"][0]["cited_text"] == " The code word is heron."


def test_a_beta_feature_needs_its_flag(ask):
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    assert "error" in ask("Hello", context_management=edits)
    flagged = ask("Hello", {"anthropic-beta": "context-management-2025-06-27"}, context_management=edits)
    assert flagged["context_management"] == {"applied_edits": []}


@pytest.mark.parametrize(
    ("script", "kinds", "ending"),
    [
        ("refusal", "text", "refusal"),
        ("pause", "text server_tool_use", "pause_turn"),
        ("context-exceeded", "text", "model_context_window_exceeded"),
        ("interleaved", "thinking text thinking text", "end_turn"),
        ("redacted", "thinking redacted_thinking text", "end_turn"),
        ("server-tool", "server_tool_use web_search_tool_result text", "end_turn"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_scripted_answers(ask, script, kinds, ending, stream):
    body = ask(f"Hello SANDBOX:{script}", stream=stream)
    assert ([block["type"] for block in body["content"]], body["stop_reason"]) == (kinds.split(), ending)


@pytest.fixture
def answered(ask, weather):
    """The next request of a conversation in which that model has thought in two turns."""

    def converse(model):
        request = {"model": model, "system": "Be brief.", "tools": [weather, weather | {"name": "get_tides"}]}
        messages = [{"role": "user", "content": "Why? SANDBOX:redacted"}]
        for _ in range(2):
            content = ask(None, **request, messages=messages, thinking=THINKING)["content"]
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": "And then?"}]
        return request | {"messages": messages}

    return converse


@pytest.mark.parametrize(
    ("model", "binds"),
    [
        *((f"claude-{name}", True) for name in ("fable-5-1", "mythos-5-2", "opus-5-5", "sonnet-5.5")),
        *((f"claude-{name}", False) for name in ("fable-5", "opus-5-20260601", "sonnet-4-6", "3-5-haiku-20241022")),
        ("gpt-6", False),
    ],
)
def test_the_newest_claude_models_bind_thinking_to_what_came_before(ask, answered, model, binds):
    request = answered(model)
    first, answer, second, *rest = request["messages"]
    redacted_only = answer | {"content": answer["content"][1:]}
    edits = [
        {"system": "Be briefer."},
        {"tools": request["tools"][:1]},
        {"messages": [first, answer, second | {"content": "What next?"}, *rest]},
        {"messages": [first | {"content": "How?"}, redacted_only, second]},
    ]
    assert "error" not in ask(None, **request)
    errors = [ask(None, **request | edit).get("error", {}).get("message", "") for edit in edits]
    assert ["bound to a different conversation" in error for error in errors] == [binds] * 4
    assert any(errors) == binds


def test_changes_that_leave_bound_thinking_valid(ask, answered):
    request = answered("claude-fable-5-1")
    first, answer, *rest = request["messages"]
    marked = {"type": "text", "text": request["system"], "cache_control": {"type": "ephemeral"}}
    edits = [
        {"system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, marked]},
        {"tools": request["tools"][::-1], "output_config": {"effort": "low"}},
        {"messages": [first, answer | {"content": answer["content"][2:]}, *rest]},
        {"messages": [*request["messages"][:-1], {"role": "user", "content": "Something else."}]},
        answered("claude-opus-5") | {"model": request["model"], "system": "An earlier model's thinking is unbound."},
    ]
    assert [ask(None, **request | edit).get("error") for edit in edits] == [None] * 5
