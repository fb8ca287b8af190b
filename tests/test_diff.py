import copy
import json
from pathlib import Path

import pytest
from answers import chat, cited, fresh, function, junk, message, text, thinking, tool
from hypothesis import given
from hypothesis import strategies as st

from capkit import CapkitError, assemble_stream, diff_paths

SIGNATURE = "root['content'][0]['signature']"


def lines(pairs, repeats=(), **options):
    return list(diff_paths(pairs, repeats, **options).itertuples())


def at(report, path):
    return {(line.verdict, line.count, line.of) for line in report if line.path == path}


def steady(report):
    return [(line.verdict, line.path, line.note) for line in report if line.verdict in ("lost", "changed")]


def edited(body, edit):
    twin = copy.deepcopy(body)
    edit(twin)
    return body, twin


def captures():
    rows = (Path(__file__).parent / "fixtures" / "gateway_answers.jsonl").read_text(encoding="utf-8").splitlines()
    return {(row["route"], row["case"], row["stream"]): row["raw"] for row in map(json.loads, rows)}


BODIES = [assemble_stream(raw) for raw in captures().values()]
OBJECTS = st.dictionaries(st.sampled_from(["content", "choices", "output", "usage", "stop_reason", "a"]), junk)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [path] if value not in (None, "") else []
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, member in members for leaf in leaves(member, (*path, key))]


@given(st.sampled_from(BODIES) | OBJECTS)
def test_a_payload_against_itself_gives_nothing(body):
    assert diff_paths([(body, copy.deepcopy(body))]).empty


def delete(path):
    def edit(body):
        for key in path[:-1]:
            body = body[key]
        del body[path[-1]]

    return edit


@given(st.sampled_from(BODIES) | OBJECTS, st.data())
def test_deleting_any_leaf_is_reported(body, data):
    if leaves(body):
        pair = edited(body, delete(data.draw(st.sampled_from(leaves(body)))))
        assert any(line.verdict in ("lost", "moved", "changed") for line in lines([pair]))


def test_deleting_each_leaf_of_an_answer_is_a_loss_at_its_path():
    body = message(thinking(), cited(), tool(), tool("other"))
    for path in leaves(body):
        shown = path[: path.index("input") + 1] if "input" in path else path
        expected = "root" + "".join(f"[{key!r}]" for key in shown)
        assert ("lost", 1, 1) in at(lines([edited(body, delete(path))]), expected), path


def test_a_deleted_argument_or_ending_is_lost_without_ids_to_go_by():
    arguments = edited({"content": [tool(input={"a": 1, "b": 2})]}, delete(("content", 0, "input", "a")))
    assert steady(lines([arguments])) == [("lost", "root['content'][0]['input']", "keys inside")]
    ending = edited({"choices": chat()["choices"] + chat()["choices"]}, delete(("choices", 1, "finish_reason")))
    assert steady(lines([ending])) == [("lost", "root['choices'][1]['finish_reason']", "")]


def test_a_citation_in_another_block_and_an_echoed_route_tag_are_noise():
    cites = (message(cited(), text()), message(text(), cited()))
    tags = [{"output": [], "instructions": f"[capkit {digit * 12}] Be brief."} for digit in "12"]
    assert {line.verdict for line in lines([cites, tags])} == {"noise"}
    assert at(lines([(tags[0], tags[1] | {"instructions": "Be long."})]), "root['instructions']") == {("changed", 1, 1)}


@given(st.lists(st.tuples(OBJECTS, OBJECTS), max_size=3), st.booleans())
def test_junk_gives_a_report(pairs, requests):
    report = diff_paths(pairs, pairs[:1], requests=requests)
    assert ((report["count"] >= 1) & (report["count"] <= report["of"])).all()


def test_what_is_no_pair_of_objects_is_refused():
    with pytest.raises(CapkitError, match="Pair 2"):
        diff_paths([({}, {}), ("data: {}", {})])


def test_deep_nesting_is_compared_as_one_value():
    def nested(value):
        return json.loads('{"a":' * 400 + value + "}" * 400)

    assert [line.verdict for line in lines([(nested("1"), nested("2"))])] == ["changed"]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "verdict", "place"),
    [
        ("portkey.chat", "lost", ""),
        ("portkey-lax.chat", "moved", "content_blocks"),
        ("litellm.chat", "moved", "thinking_blocks"),
        ("litellm.responses", "moved", "encrypted_content"),
    ],
)
def test_the_signature_through_real_gateways(route, verdict, place, stream, live):
    direct, routed = (captures()[f"{name}.anthropic", "think", stream] for name in ("direct.messages", route))
    if live:
        for old in ("signatureAlpha", "REDACTE", "UPSTREAM", "toolu_01", "weather.", "89"):
            direct = direct.replace(old, "75" if old == "89" else old + "Other")
    [line] = [line for line in lines([(assemble_stream(direct), assemble_stream(routed))]) if line.path == SIGNATURE]
    assert line.verdict == verdict
    assert place in (line.to_path or "")


def test_unknown_values_are_followed_but_coincidences_are_not():
    token = fresh()
    before = message(proof=token, retries=3, mode="fast", count=48213)
    after = chat() | {"extra": json.dumps({"p": token}), "n": 3, "speed": "fast", "tally": 48213}
    report = {line.path: (line.verdict, line.to_path) for line in lines([(before, after)])}
    assert report["root['proof']"] == ("moved", "root['extra']")
    assert report["root['count']"] == ("moved", "root['tally']")
    assert report["root['retries']"] == report["root['mode']"] == ("lost", None)


def test_a_second_copy_of_one_signature_does_not_stand_in_for_another():
    kept = [thinking()]
    routed = chat(thinking_blocks=kept, provider_specific_fields={"thinking_blocks": kept})
    report = lines([(message(thinking(), thinking(), text()), routed)])
    assert at(report, "root['content'][1]['signature']") == {("lost", 1, 1)}


def test_a_missing_block_shifts_no_other():
    for index in (0, 2):
        pair = edited(message(thinking(), text(), tool(), tool("other")), delete(("content", index)))
        report = lines([pair])
        assert {(line.change, line.verdict, line.path[:18]) for line in report} == {
            ("iterable_item_removed", "lost", f"root['content'][{index}]")
        }


def test_counts_are_against_the_pairs_that_could_show_it():
    pairs = [edited(message(thinking(), text()), delete(("content", 0, "signature"))) for _ in range(3)]
    assert at(lines(pairs + [(message(), message()) for _ in range(7)]), SIGNATURE) == {("lost", 3, 3)}


def test_reordered_and_merged_blocks_and_rewritten_ids():
    def merge(body):
        body["content"][0]["text"] += body["content"].pop()["text"]

    assert steady(lines([edited(message(text(), tool()), lambda body: body["content"].reverse())])) == [
        ("changed", "root['content']", "reordered")
    ]
    assert ("changed", "root['content'][1]['text']", "merged") in steady(
        lines([edited(message(text(), text()), merge)])
    )
    rewritten = [("changed", "root['content'][0]['id']", "rewritten")]
    assert steady(lines([(message(tool()), message(tool(id=fresh("call_"))))])) == rewritten
    assert steady(lines([(message(tool("a"), tool("b")), message(tool("b"), tool("a")))])) == []


def test_renamed_endings_are_cosmetic_and_merged_ones_are_lost():
    def report(new):
        pairs = [(message(stop=old), message(stop=new.get(old, old))) for old in ["end_turn", "max_tokens"] * 6]
        return [(line.verdict, line.values, line.count, line.of) for line in lines(pairs) if line.role == "stop_reason"]

    assert report({"max_tokens": "length"}) == [("changed", "'max_tokens' -> 'length'", 6, 12)]
    assert report({"max_tokens": "end_turn"}) == [("lost", "'max_tokens' -> 'end_turn'", 6, 12)]


def test_any_enumeration_can_collapse():
    pairs = [({"tier": tier}, {"tier": "default"}) for tier in ("priority", "default")]
    assert [(line.verdict, line.values) for line in lines(pairs)] == [("lost", "'priority' -> 'default'")]


def test_a_lost_null_is_no_loss_but_an_emptied_value_is():
    assert steady(lines([(message(stop_sequence=None, extra=[], note=""), message())])) == []
    assert at(lines([(message(thinking()), message(thinking(signature="")))]), SIGNATURE) == {("lost", 1, 1)}


def test_a_changed_type_is_named():
    report = lines([(message(thinking()), message(thinking(thinking={"text": "a"})))])
    assert [(line.change, line.values) for line in report if line.verdict != "noise"] == [
        ("type_changes", "str -> dict")
    ]


def test_one_chance_tool_call_is_noise_and_a_steady_shift_is_not():
    def sized(tokens, *blocks):
        return message(*blocks, usage={"input_tokens": tokens})

    pairs = [(sized(3400 + 5 * n), sized(30_000 + n)) for n in range(40)]
    pairs.append((sized(3500, text(), tool()), sized(30_000)))
    report = lines(pairs, [(sized(3400 + n), sized(3600 - n)) for n in range(5)])
    assert [(line.path, line.values, line.count) for line in report if line.verdict != "noise"] == [
        ("root['usage']['input_tokens']", "~3.5k -> ~30k", 41)
    ]


def test_nobodys_text_reaches_the_report():
    secret = "zebra"
    call = tool(secret, input={secret: secret, "kept": 1})
    before = message(text(text=secret), call, stop=secret, metadata={secret: 1}, model=secret)
    after = before | {"content": [call | {"input": {"kept": 1}}], "stop_reason": f"{secret}2", "metadata": {}}
    after |= {"model": "x", "seen": {secret: 1, f"sk-{secret}": 2, f"a {secret} sentence": 3}}
    for routed in (after, chat(secret, tool_calls=[function(json.dumps({secret: 1}), secret)])):
        report = diff_paths([(before, routed)])
        assert len(report) > 5 and secret not in report.to_csv()


def test_requests_are_compared_across_apis():
    marker = {"type": "ephemeral", "ttl": "1h"}
    system = {"type": "text", "text": "Be brief.", "cache_control": marker}
    schema = {"type": "object", "properties": {"zebra": {"type": "string"}}}
    sent = {
        "messages": [{"role": "system", "content": [system]}, {"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}],
        "max_completion_tokens": 9,
    }
    arrived = {
        "system": [system | {"cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"name": "f", "input_schema": schema}],
        "max_tokens": 9,
    }
    assert [path for _, path, _ in steady(lines([(sent, arrived)], requests=True))] == [
        "root['messages'][0]['content'][0]['cache_control']['ttl']",
        "root['tools'][0]['function']['strict']",
    ]
