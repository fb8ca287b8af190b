import json
import re
import subprocess
import sys
import time
from datetime import date
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labelled_text import asking, errors, examples, redacted

from capkit.logs.redact import Redactor

SECRETS = [
    *("ann.o'neil+shop@mail.shop.co.uk", "josé@correo.es", "sk-ant-api03-" + "aB3_" * 12, "sk-" + "Zq" * 24),
    *("ghp_" + "a1B2" * 9, "AKIAIOSFODNN7EXAMPLE", "AIza" + "Sy1-" * 9, "xoxb-1234567890-abcdefghij"),
    *("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjMifQ.c2lnbmF0dXJl", "sk_live_" + "4eC39" * 5),
    *("sk-QWERTYUIOPASDF", "sk-live-abcdefghijklmnop", "ya29." + "a0Af" * 8, "SG." + "ab" * 11 + "." + "cd" * 21),
    *("+44 20 7946 0958", "+14155550132", "(415) 555-0132", "415-555-0132", "1-800-555-0199", "415.555.0132"),
    *("020 7946 0958", "06 12 34 56 78", "+1 (415) 555-0132", "07700 900123"),
    *("4111 1111 1111 1111", "4111111111111111", "5555-5555-5555-4444", "3782 822463 10005"),
]
IN_CONTEXT = [
    ("Authorization: Bearer {}", "abc123def456ghi"),
    ("postgres://app:{}@db.internal/shop", "hunter2pass"),
    ("export DB_PASSWORD={}", "correcthorse"),
    ('config = {{"client_secret": "{}"}}', "p@ss;word"),
    ("https://files.example/a.png?X-Amz-Signature={}&x=1", "0f3a9c77e1"),
    ("https://g.example/v1?key={}", "k3y0123456789abcdef"),
    ("My password is {}.", "hunter22"),
    ("API key: {}", "9f8e7d6c5b4a"),
    ("user_id: {}", "u-48213"),
    ("User id: {}", "u_48213"),
    ("The API key is {}.", "9f8e7d6c5b4a39281706"),
    ("Authorization: Bearer {}", "abcdefghijklmnopqrstuvwxyz"),
    ("x-api-key: {}", "AbCdEfGhIjKlMnOpQrStUvWx"),
    ("Phone: {}", "4155550132"),
    ("-----BEGIN RSA PRIVATE KEY-----\n\n{}\n-----END RSA PRIVATE KEY-----", "MIIEowIBAAKCAQEA"),
]
HARMLESS = [
    *("2027-01-15T08:00:00.123Z", "2027-01-15 08:00", "01-02-2027 10 items", "1800000000000", "20270115080000"),
    *("4111 1111 1111 1112", "192.168.100.200", "v1.108.22", "1 234 567.89", "order 1234567890", "0.0123456789"),
    *("550e8400-e29b-41d4-a716-446655440000", "ISBN 978-0-306-40615-7", "react@18.2.0", "logo@2x.png", "@property"),
    *("a risk-free-investment-plan-2027", "task-1234567890123456", "max_tokens: 100000", "password: required"),
    *("api_key=api_key", "token = os.environ['X']", "the bearer of bad news", "https://shop.example:8080/a@b"),
    *("hf_hub_download_to_cache_folder", "next_page_token: abc123456"),
    *("sk-learn-based-pipeline", "Bearer responsibilities", "the key is self-explanatory-enough"),
]


@pytest.mark.parametrize("example", examples("tuning"))
def test_marked_values_go_and_everything_else_stays(example):
    assert errors(example) == ([], False)


def test_a_json_field_is_judged_like_the_same_json_in_a_text():
    kept = {"user": "What is the capital of France?", "token": "identifier", "password": "${PASSWORD}", "account": 3}
    gone = {"username": "bob", "dob": "1985-03-14", "passportNumber": "X1234567", "account_no": 44029188}
    use = {"type": "tool_use", "input": kept | gone}
    block, text = redacted([use, {"type": "text", "text": json.dumps(kept | gone)}])
    assert json.loads(text["text"]) == block["input"]
    assert {key for key, value in (kept | gone).items() if block["input"][key] != value} == set(gone)


def test_dates_and_ip_addresses_stay_valid():
    redactor = Redactor()
    for day in range(10, 29):
        assert date.fromisoformat(redacted(f"DOB 1985-03-{day}", redactor)[4:]) != date(1985, 3, day)
        assert ip_address(redacted(f"81.2.{day}.142", redactor)) != ip_address(f"81.2.{day}.142")


def test_a_labelled_value_goes_wherever_it_is_unless_it_is_a_word():
    text = redacted("Try X1234567 or winter.\n\nPassport: X1234567, DB_PASS=winter")
    assert "X1234567" not in text and text.count("winter") == 1


def test_time_is_linear_in_the_number_of_values():
    text = "\n".join(f"Account number: 40-{number:05}-{number % 7}" for number in range(20_000))
    start = time.process_time()
    assert "40-12345-4" not in redacted(text)
    assert time.process_time() - start < 10


def test_the_validators_load_only_when_a_number_needs_them():
    program = (
        "import sys, capkit.cli, capkit.contracts, capkit.logs.sampling, capkit.logs.names as names;"
        "names.shown_model('claude-sonnet-4-6-20260101');"
        "sys.exit(bool({'stdnum', 'phonenumbers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_gets_one_stand_in_of_similar_length_wherever_it_is(secret):
    redactor = Redactor()
    stand_in = redacted(secret, redactor)
    assert stand_in != secret and abs(len(stand_in) - len(secret)) <= 3
    for frame in ("Use {}.", "<{}>", "连络{}谢谢", "a, {}, 12 b", 'see {{"a": "x\\n{}"}}', "word\n\n" * 500 + "{}"):
        assert redacted(frame.format(secret), redactor) == frame.format(stand_in)
    assert redactor.replaced.total() == 1


@pytest.mark.parametrize(("frame", "secret"), IN_CONTEXT)
def test_a_value_is_known_by_what_precedes_it(frame, secret):
    before, after = frame.format("\0").split("\0")
    text = redacted(frame.format(secret))
    assert secret not in text and text.startswith(before) and text.endswith(after)


@pytest.mark.parametrize("text", HARMLESS)
def test_look_alikes_stay(text):
    assert redacted(f"See {text} here.") == f"See {text} here."


def test_a_card_is_found_among_other_numbers():
    for text in (
        "12 4111 1111 1111 1111 09/29",
        "4111111111111111 123",
        "2027 4111 1111 1111 1111",
        "card-4111111111111111",
    ):
        assert "1111" not in redacted(text)


def test_structure_ids_signatures_and_media_stay_valid():
    mail, number = "ann@shop.example", "4111111111111111"
    schema = {"properties": {"password": {"type": "string", "pattern": mail}, "name": {"enum": [mail]}}}
    arguments = {"name": mail, "id": mail, "card": int(number), "password": "abc", "count": 3, mail: True}
    blocks = [
        {"type": "thinking", "thinking": "Look it up.", "signature": number},
        {"type": "tool_use", "id": number, "name": "find", "input": arguments},
        {"type": "image", "source": {"type": "base64", "data": number}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,/{number}/"}},
        {"type": "document", "source": {"type": "text", "data": mail}},
    ]
    calls = [{"id": number, "function": {"name": "find", "arguments": json.dumps(arguments)}}]
    request = {
        "model": "m",
        "tools": [{"name": "find", "input_schema": schema}],
        "messages": [{"role": "assistant", "content": blocks, "tool_calls": calls}],
        "mcp_servers": [{"name": "s", "authorization_token": "opaque", "headers": {"X-Team": "opaque"}}],
    }
    before = json.dumps(request)
    result = Redactor().request(request)
    assert json.dumps(request) == before and list(result) == list(request)
    thinking, use, image, inline, document = result["messages"][0]["content"]
    stand_in = document["source"]["data"]
    assert stand_in.endswith("@example.com")
    assert [thinking, image, inline, use["id"]] == [blocks[0], blocks[2], blocks[3], number]
    assert result["tools"][0]["input_schema"]["properties"] == schema["properties"] | {"name": {"enum": [stand_in]}}
    edited = use["input"]
    assert (edited["name"], edited["id"], edited["count"], edited[stand_in]) == (stand_in, stand_in, 3, True)
    assert edited["password"] != "abc" and edited["card"] != int(number) and len(str(edited["card"])) == 16
    assert json.loads(result["messages"][0]["tool_calls"][0]["function"]["arguments"]) == edited
    assert "opaque" not in json.dumps(result)


def test_user_ids_keep_who_is_who():
    redactor = Redactor()
    first = redactor.request(asking("I am cust-88213.", user="cust-88213", prompt_cache_key="cust-88213"))
    second = redactor.request(asking("Hi", metadata={"user_id": "cust-88213"}, safety_identifier="bob"))
    assert first["user"] == first["prompt_cache_key"] == second["metadata"]["user_id"] != "cust-88213"
    assert first["messages"][0]["content"] == f"I am {first['user']}."
    assert second["safety_identifier"] not in ("bob", first["user"])


def test_own_patterns():
    assert re.fullmatch(
        r'{"account":(?!12345678)\d{8}}', redacted('{"account":12345678}', Redactor([re.compile(r"\d{8}")]))
    )
    arguments = json.dumps({"who": "José", "note": "a\nnull", "code": "K9", "none": None})
    edited = json.loads(redacted(arguments, Redactor([re.compile(r"José|^K\d$|n?ull")])))
    assert edited["who"] != "José" and edited["code"] != "K9" and edited["none"] is None
    text = redacted("Acme holds ACC-123456 and ACC-123456.", Redactor([re.compile(r"Acme|ACC-\d+"), re.compile("z*")]))
    assert re.fullmatch(r"(?!Acme)[A-Z][a-z]{3} holds (?!ACC-123456)([A-Z]{3}-\d{6}) and \1\.", text)


@given(st.lists(st.sampled_from([*SECRETS, '"', "\\", "\n", " ", "\b", "é", "token=", ":"]), max_size=6).map("".join))
def test_json_arguments_still_parse(text):
    assert list(json.loads(redacted(json.dumps({"note": text})))) == ["note"]


@pytest.mark.parametrize("pattern", [r"[a-z]+", r"\S+", r"\w", r"\w+\\\w+", r"\d+"])
def test_json_still_parses_whatever_a_pattern_matches(pattern):
    text = json.dumps({"a": "x\n\ny\b😀é", "b": json.dumps({"c": "7\t"}), "d": [1e20, None, True, -10.5]})
    edited = redacted(text, Redactor([re.compile(pattern)]))
    assert edited != text and len(json.loads(edited)) == 3


@pytest.mark.parametrize(
    "unit",
    [
        *("1", "1 ", "1-", "aB3+", "eyJ", "a@", "a.", "sk-", "key=", "://a:", "Bearer ", "token:.", "password is "),
        *("\\", '"', "curl ", "/hook/", "account 1", 'token:["a1b",', "password=", "1.", "a:1:", "a,dob\n"),
    ],
)
def test_time_is_linear_on_repetitive_text(unit):
    """Quadratic time would take minutes here."""
    start = time.process_time()
    redacted(unit * (100_000 // len(unit)))
    assert time.process_time() - start < 3
