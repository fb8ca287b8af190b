import copy
import json
import re
from html import unescape
from pathlib import Path
from random import Random

import pytest
from answers import chat, cited, fresh, function, junk, message, text, thinking, tool
from deepdiff import DeepDiff
from hypothesis import given
from hypothesis import strategies as st

from capkit import CapkitError, assemble_stream, diff_paths, diff_run
from capkit.diff import drill_down, matching
from capkit.runs import recorded_run
from capkit.sample import parse_row
from capkit.show import diffs as show_diffs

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


def test_deepdiff_finds_the_differences_of_structure_once_for_each_pair_of_outlines(monkeypatch):
    calls = []

    def blind_to_one_key(*outlines, **options):
        calls.append(outlines)
        return DeepDiff(*outlines, **options, exclude_regex_paths=["overlooked"])

    pairs = [(message(), message(overlooked=1, noticed=1)) for _ in range(50)]
    pairs += [(message(thinking(), text()), message()) for _ in range(50)]
    assert at(lines(pairs), "root['overlooked']") == {("added", 50, 100)}
    monkeypatch.setattr(matching, "DeepDiff", blind_to_one_key)
    assert [line.path for line in lines(pairs) if line.verdict == "added"] == ["root['noticed']"]
    assert len(calls) == len({repr(outlines) for outlines in calls}) < 10


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("a", "", "values_changed"),
        ("a", None, "type_changes"),
        ("", None, "type_changes"),
        (1, True, "type_changes"),
        ([], {}, "type_changes"),
        ([1], [], "iterable_item_removed"),
        ({"a": 1}, {}, "dictionary_item_removed"),
        ({}, {"__a": 1}, "dictionary_item_added"),
    ],
)
@pytest.mark.parametrize("key", ["field", "metadata"])  # the second is compared as one value
def test_a_change_has_the_name_that_deepdiff_gives_it_on_the_payloads(key, old, new, change):
    pair = {key: old}, {key: new}
    assert list(DeepDiff(*pair, threshold_to_diff_deeper=0, ignore_private_variables=False)) == [change]
    assert {line.change for line in lines([pair])} == {change}


# Chance


def citation_line(pairs, repeats=()):
    [line] = [line for line in lines(pairs, repeats) if line.path.endswith("['url']") and "removed" in line.change]
    return line.verdict, line.sure


def uncited(count, **more):
    return [(message(cited(), **more), message(**more)) for _ in range(count)]


def test_what_never_comes_back_is_sure_from_five_pairs_and_later_among_many_paths():
    assert [citation_line(uncited(count)) for count in (4, 5)] == [("lost", False), ("lost", True)]
    many = {f"field_{n}": 1 for n in range(30)}
    assert [citation_line(uncited(count, **many)) for count in (5, 6)] == [("lost", False), ("lost", True)]


def test_what_comes_and_goes_in_the_repeats_needs_more_pairs():
    verdicts = [citation_line(uncited(count), repeats=uncited(1)) for count in (7, 8, 10, 11)]
    assert verdicts == [("noise", False), ("lost", False), ("lost", False), ("lost", True)]


def test_one_pair_the_other_way_shows_that_the_model_is_erratic():
    assert citation_line([*uncited(6), (message(), message(cited()))]) == ("noise", False)


@pytest.mark.slow
def test_an_erratic_model_is_seldom_accused():
    rng = Random(3)

    def answer():
        blocks = [make() for make in (thinking, text, cited, tool) if rng.random() < 0.5]
        return message(*blocks, stop=rng.choice([None] * 8 + ["max_tokens", "refusal"]))

    def accused(size):
        report = lines([(answer(), answer()) for _ in range(size)], [(answer(), answer()) for _ in range(3)])
        return any(line.verdict == "lost" and line.sure for line in report)

    assert sum(accused(size) for size in (3, 6, 12, 24) * 50) <= 2  # the 1% that the paired test allows


def test_a_number_that_follows_the_answer_must_keep_moving_one_way():
    def verdict(count):
        pairs = [tuple(message(usage={"output_tokens": n + more}) for more in (10, 500)) for n in range(count)]
        return next((line.verdict, line.sure) for line in lines(pairs) if line.role == "output_tokens")

    assert [verdict(count) for count in (8, 9, 10, 11)] == [
        ("noise", False),
        ("changed", False),
        ("changed", False),
        ("changed", True),
    ]


def test_other_words_are_a_change_only_if_the_baseline_repeats_its_own():
    def verdict(repeats):
        same = [(message(text(text="Yes")), message(text(text="Yes"))) for _ in range(repeats)]
        return at(lines([(message(), message()) for _ in range(9)], same), "root['content'][0]['text']")

    assert (verdict(3), verdict(4)) == ({("noise", 9, 9)}, {("changed", 9, 9)})


# Each threshold, at its boundary


def test_a_field_of_a_block_must_be_missing_twice_to_be_sure():
    def sure(count):
        pairs = [(message(tool(extra=1)), message(tool())) for _ in range(count)]
        return [line.sure for line in lines(pairs) if line.verdict == "lost"]

    assert (sure(1), sure(2)) == ([False], [True])


@pytest.mark.parametrize(("short", "long"), [("a" * 11, "a" * 12), ("Ab-1234", "Ab-12345"), (12300, 12340)])
def test_a_value_is_followed_only_if_it_is_long_enough(short, long):
    verdicts = [at(lines([({"here": value}, {"there": value})]), "root['here']") for value in (short, long)]
    assert verdicts == [{("lost", 1, 1)}, {("moved", 1, 1)}]


def test_twelve_mappings_are_an_enumeration_and_thirteen_are_free_text():
    def verdict(count):
        return at(lines([(message(zone=f"a{n}"), message(zone=f"b{n}")) for n in range(count)]), "root['zone']")

    assert (verdict(12), verdict(13)) == ({("changed", 12, 12)}, {("noise", 13, 13)})


@pytest.mark.parametrize(("letters", "rewritten"), [(2, False), (3, True), (8, True), (9, False)])
def test_an_ids_prefix_has_three_to_eight_letters(letters, rewritten):
    pair = message(tool(id=fresh("a" * letters + "_"))), message(tool(id=fresh("call_")))
    assert bool(steady(lines([pair]))) == rewritten


def test_numbers_are_rounded_from_a_thousand():
    assert [line.values for line in lines([({"n": 999}, {"n": 1000})])] == ["999 -> ~1k"]


@pytest.mark.parametrize(
    ("name", "data"), [("a" * 64, "a" * 65), ("aHTTP", "aHTTPS"), ("a1b2c3", "a1b2c3d4"), ("ttl_5m", "ttl_5mx")]
)
def test_a_key_that_looks_like_data_is_masked(name, data):
    assert {line.path for line in lines([({name: 1, data: 1}, {})])} == {f"root['{name}']", "root['*']"}


@pytest.mark.parametrize(("depth", "shown"), [(31, 31), (32, 32), (33, 32)])
def test_paths_end_at_a_depth_of_32(depth, shown):
    pair = [json.loads('{"a":' * depth + value + "}" * depth) for value in "12"]
    assert [line.path for line in lines([pair])] == ["root" + "['a']" * shown]


def test_a_counter_moves_to_the_apis_own_field_and_not_to_a_deep_copy_of_the_providers():
    def destination(copied):
        routed = chat(usage={"cached_tokens": 7, **copied})
        report = lines([(message(usage={"cache_read_input_tokens": 7}), routed)])
        return next(line.to_path for line in report if line.role == "cache_read" and line.verdict == "moved")

    counter = {"cache_read_input_tokens": 7}
    assert destination({"a": counter}) == "root['usage']['a']['cache_read_input_tokens']"
    assert destination({"a": {"b": counter}}) == "root['usage']['cached_tokens']"


# From a line to its calls and payloads


def run_of(pairs):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    rows = [{"request": request, "responses": {"direct": direct, "gateway": routed}} for direct, routed in pairs]
    return recorded_run([parse_row(row, "test", f"r{n}") for n, row in enumerate(rows)])


@pytest.fixture
def view(monkeypatch):
    """The markup of the payload view for the first line whose path has a given end."""
    shown = []
    monkeypatch.setattr(show_diffs, "display", lambda data, **options: shown.append((data, options)))
    monkeypatch.setattr(show_diffs.notebook, "is_watched", lambda: True)

    def markup(pairs, end, example=0):
        run = run_of(pairs)
        diffs = diff_run(run)
        show_diffs.payloads(run, diffs, diffs.index[diffs["path"].str.endswith(end)][0], example)
        data, options = shown.pop()
        assert options["metadata"] == {"capkit": "private"}
        return data["text/html"]

    return markup


def marks(markup):
    return [unescape(mark).strip(" ,") for mark in re.findall(r"<mark[^>]*>(.*?)</mark>", markup, re.DOTALL)]


def test_a_line_lists_every_row_that_shows_it():
    def routed(n):
        return message(thinking(signature=fresh() if n % 3 else None), text(), *[tool()] * (n % 2))

    diffs = diff_run(run_of([(message(thinking(), text()), routed(n)) for n in range(20)]))
    line = diffs[diffs["verdict"] == "lost"].set_index("path").loc[SIGNATURE]
    assert line["rows"] == tuple(f"r{n}" for n in range(0, 20, 3))
    assert line["examples"] == line["rows"][:3]
    assert (diffs["rows"].map(len) == diffs["count"]).all()


def test_the_view_marks_the_field_where_that_row_has_it(view):
    usual = [edited(message(thinking(), text()), delete(("content", 0, "signature"))) for _ in range(4)]
    blocks = thinking(signature="first" * 9), text(), thinking(signature="second" * 9)
    markup = view([*usual, edited(message(*blocks), delete(("content", 2, "signature")))], SIGNATURE, example=4)
    assert marks(markup) == [f'"signature": "{"second" * 9}"']
    assert "root['content'][2]['signature']" in unescape(markup)
    assert "<b>gateway</b> does not have this field" in markup


def test_the_view_prints_both_values_of_a_field_that_moved(view):
    markup = view([(message(stop="max_tokens"), chat("length"))], "['stop_reason']")
    assert marks(markup) == ['"stop_reason": "max_tokens"', '"finish_reason": "length"']
    assert re.findall(r"<pre[^>]*>&quot;(\w+)&quot;</pre>", markup) == ["max_tokens", "length"]


def test_the_view_keeps_text_as_text_and_finds_a_masked_key(view):
    markup = view([(message(**{"<i>a key": "<script>x</script>"}), message(text(text="<img>")))], "['*']")
    assert marks(markup) == ['"<i>a key": "<script>x</script>"']
    assert not re.search("<(i|script|img)>", markup)


def test_the_view_cuts_a_huge_answer_and_keeps_the_mark(view):
    markup = view([(message(text(text="x" * 1_000_000), extra=1), message(text(text="x" * 1_000_000)))], "['extra']")
    assert marks(markup) == ['"extra": 1'] and len(markup) < 110_000


def test_a_row_or_a_line_that_the_run_does_not_have_is_refused():
    run = run_of([(message(extra=1), message())])
    line = diff_run(run).iloc[0]
    with pytest.raises(CapkitError, match="examples 0 to 0"):
        drill_down(run, line, 1)
    with pytest.raises(CapkitError, match="not from this run"):
        drill_down(run_of([(message(), message())]), line)
