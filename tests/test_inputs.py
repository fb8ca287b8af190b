"""Samples and configs, as people save and mistype them."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import PREFIX, request_body

from capkit import CapkitError, files, load_config, read_sample
from capkit.apis import LIVE_APIS
from capkit.apis.edits import route_tag, with_tag, without_tag
from capkit.apis.prompt import Request
from capkit.apis.requests import certain_api
from capkit.files import parse_time
from capkit.sample import parse_row

VALUES = [{"id": 1, **request_body("one\u2028line")}, {"id": "b", "workload": "é", "request": request_body("two")}]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]


def read(data, name="s.jsonl", **options):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_sample(name, **options).rows


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n\n" + "\n \n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
        json.dumps(VALUES),
        json.dumps(VALUES, indent=2),
        gzip.compress("\n".join(LINES).encode()),
        "\r\n".join(LINES).encode("utf-16"),
        "".join(json.dumps(value, indent=2) for value in VALUES),
    ],
)
def test_a_sample_reads_the_same_however_it_was_saved(saved):
    clean = read("\n".join(LINES))
    assert read(saved, "my données.jsonl") == clean
    assert (clean[0].id, clean[0].request) == ("1", request_body("one\u2028line"))


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (LINES[1][:-3], "not valid JSON"),
        ("[INFO] starting", "plain text"),
        (LINES[0], "repeats that of line 1"),
        ('"text"', "expected a JSON object"),
        ('{"custom_id": "a", "body": {}}', "capkit sample"),
        (json.dumps(VALUES[1] | {"api": "mesages"}), "Did you mean `messages`"),
        (json.dumps(VALUES[1] | {"worklaod": "a"}), "Did you mean `workload`"),
        (json.dumps(VALUES[1] | {"timestamp": "01/02/2027"}), "ISO 8601"),
        ('{"messages": ' + "[" * 200 + "]" * 200 + "}", "more than 128 levels"),
        ('{"messages": ' + "[" * 100_000 + "}", "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(second, problem):
    with pytest.raises(CapkitError, match=rf"s.jsonl, line 3: .*{problem}"):
        read(f"{LINES[0]}\n\n{second}\n")


def test_empty_missing_and_oversized_samples_are_refused(monkeypatch):
    with pytest.raises(CapkitError, match="is empty"):
        read("\ufeff\n\n")
    with pytest.raises(CapkitError, match="no such file"):
        read_sample("absent.jsonl")
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1000)
    with pytest.raises(CapkitError, match="line 2: over the limit"):
        read("\n".join(LINES))


def test_a_prefix_is_held_once_and_recorded_credentials_not_at_all():
    headers = {"Authorization": "Bearer k", "X-Vault": "k", "Anthropic-Beta": "b"}
    first, second = read(json.dumps([{"request": request_body(q), "headers": headers} for q in "ab"]))
    assert first.request["system"] is second.request["system"]
    assert first.headers == {"anthropic-beta": "b"}


def test_a_body_valid_in_two_apis_follows_its_neighbours_then_the_baseline():
    either = json.dumps({"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "q"}]})
    assert read(f"{either}\n{LINES[1]}", default_api="chat")[0].api == "messages"
    assert [read(either, default_api=api)[0].api for api in ("chat", "messages")] == ["chat", "messages"]


@pytest.mark.parametrize(
    "spelling",
    ["2027-01-02T03:04:05Z", "2027-01-02 03:04:05", "2027-01-02t04:04:05+01:00", 1798859045, "1798859045000"],
)
def test_times_in_every_spelling(spelling):
    assert parse_time(spelling) == 1798859045


KEYS = st.sampled_from(["request", "messages", "input", "content", "role", "tools", "system", "type", "text", "id"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, JUNK), st.lists(JUNK, max_size=3))
def test_junk_is_refused_or_can_be_tagged_and_split_into_blocks(fields, messages):
    try:
        row = parse_row(fields | {"messages": messages}, "here", "id")
    except CapkitError as error:
        assert str(error).startswith("here: ")
    else:
        tagged = with_tag(row.api, row.request, route_tag("n", "r"))
        assert len(Request(row.api, tagged).blocks) >= len(Request(row.api, row.request).blocks)


def test_real_requests_are_recognised_and_tags_come_off_again(shared_data):
    tagged_count = 0
    for _, exchange in files.json_rows(shared_data / "recorded" / "exchanges.jsonl"):
        api, body = exchange["api"], exchange["request"]
        if api in LIVE_APIS and exchange["status"] == 200:
            assert certain_api(body) in (api, None), exchange["id"]
            tagged = with_tag(api, body, route_tag("n", "r"))
            tagged_count += tagged != body
            restored, original = (Request(api, request).blocks for request in (without_tag(api, tagged), body))
            assert [block.digest for block in restored[1:]] == [block.digest for block in original[1:]]
            assert "capkit" not in json.dumps(without_tag(api, tagged))
    assert tagged_count > 1150


def test_digests_ignore_markers_and_envelopes_but_not_schema_order():
    def digests(tool, system):
        return [block.digest for block in Request("messages", {"tools": [tool], "system": system}).blocks]

    tool = {"name": "t", "input_schema": {"a": 1, "b": 2}}
    marked = {"cache_control": {"type": "ephemeral"}, "input_schema": {"a": 1, "b": 2}, "name": "t"}
    assert digests(tool, PREFIX) == digests(marked, request_body("q")["system"])
    assert digests(tool, PREFIX) != digests(tool | {"input_schema": {"b": 2, "a": 1}}, PREFIX)


ROUTE = '[routes.direct]\napi = "chat"\nbase_url = "http://127.0.0.1:1/v1"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[replay]\n\nmax_uds = 3", r"line 3 .*Did you mean `max_usd`"),
        ("[trafic]\ncalls_per_day = 3", r"line 1 .*Did you mean `traffic`"),
        ("[rule]\nmargin = 3", r"line 2 .*Did you mean `margin_points`"),
        ("[prices]\ninptu = 3", r"line \d .*inptu"),
        ("[replay]\nconcurrency = 0", r"line 2 .*>= 1"),
        ("[replay]\nmax_usd = nan", r"line 2 .*>= 0"),
        ("[replay]\nmax_usd = $5", r"not valid TOML.*line 2"),
        (ROUTE + ROUTE.replace("direct", "b") + 'keyenv = "K"', r"line 7 .*Did you mean `key_env`"),
        (ROUTE + 'key_env = "sk-ant-123"', r"never the key itself"),
        (ROUTE + "simulated = true", r"unknown key `simulated`"),
        (ROUTE.replace('"chat"', '"openai"'), r"line 2 .*use one of chat, converse, gemini, messages, responses"),
        (ROUTE.replace("chat", "messages"), r"take `/v1` off"),
        (ROUTE.replace("http://", ""), r"must look like"),
    ],
)
def test_a_bad_config_is_named_by_line(text, problem):
    Path("capkit.toml").write_text(text, encoding="utf-8")
    with pytest.raises(CapkitError, match=f"capkit.toml.*{problem}") as error:
        load_config()
    assert "sk-ant" not in str(error.value)


def test_the_config_is_optional_unless_named():
    assert not load_config().routes
    with pytest.raises(CapkitError, match="no such file"):
        load_config("capkit.toml")
    Path("capkit.toml").write_bytes(b"\xef\xbb\xbf" + ROUTE.replace("\n", "\r\n").encode())
    assert load_config().routes["direct"].url == "http://127.0.0.1:1/v1/chat/completions"


def test_the_short_turns_of_a_long_conversation_are_held_once():
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(41)]
    earlier, later = read(json.dumps([request_body("", messages=turns[:count]) for count in (39, 41)]))
    assert later.request["messages"] == turns
    assert earlier.request["messages"][7] is later.request["messages"][7]
