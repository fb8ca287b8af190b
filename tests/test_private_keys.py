"""A key made of a prompt's or an answer's words never reaches a shareable file, and a field name still does."""

import json
from pathlib import Path

import pytest
from scripted import message, request_body

from capkit import diff_paths, investigate
from capkit.config import Config

PEOPLE = [("Maria", "López", "diabetes"), ("Wei", "Li", "asthma"), ("Tom", "Okafor", "gout")]
SPELLINGS = ["{2}", "{0}{1}", "{1}-{2}", "patient_{1}", "has_{2}"]


def shared_after(lines):
    Path("s.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    found = investigate("s.jsonl", Config(), "run")
    files = [*Path("run").glob("*.csv"), Path("run/summary.json")]
    return found, "".join(path.read_text(encoding="utf-8") for path in files).lower()


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("source", "route", "people"),
    [("request", "direct", PEOPLE * 4), ("answer", "gateway", PEOPLE * 4), ("request", "gateway", PEOPLE[:1] * 12)],
)
def test_a_guardrails_map_of_names_and_illnesses_is_masked(spelling, source, route, people):
    lines = []
    for number, person in enumerate(people):
        words = "Does {} {} still have {}?".format(*person)
        key = spelling.format(*person).replace("ó", "o")
        answers = {name: message(words if source == "answer" else "Fine.") for name in ("direct", "gateway")}
        answers[route] |= {"guardrail": {"entities": {key: {"type": "person", "score": 0.9}}}}
        lines.append(
            {"id": number, "request": request_body(words if source == "request" else "?"), "responses": answers}
        )
    found, shared = shared_after(lines)
    assert not [
        word
        for word in ("maria", "lopez", "diabetes", "wei", "asthma", "okafor", "gout")
        if word in shared.replace("weight", "")
    ]
    [line] = found.diffs[found.diffs.path == "root['guardrail']['entities']['*']['score']"].to_dict("records")
    assert (line["count"], line["of"]) == (12, 12)


def test_a_field_is_named_although_the_prompt_has_its_words():
    prompt = "Filter the results, and give specific usage and content for each provider. Mind the fields of a prompt."
    extra = {"prompt_filter_results": 1, "provider_specific_fields": {"usage": {"content": 2}}}
    answers = {"direct": message() | extra, "gateway": message()}
    found, _ = shared_after([{"id": n, "request": request_body(prompt), "responses": answers} for n in range(6)])
    assert set(found.diffs.query("verdict == 'lost'").path) == {
        "root['prompt_filter_results']",
        "root['provider_specific_fields']['usage']['content']",
    }


def test_a_key_from_the_answer_is_masked_without_a_run():
    pair = message("Maria has gout.") | {"flags": {"gout": True}}, message("Maria has gout.")
    assert "root['flags']['*']" in set(diff_paths([pair]).path)


def test_a_top_level_key_is_masked_if_it_comes_and_goes_with_a_word_of_the_prompt():
    lines = []
    for number, (*_, illness) in enumerate(PEOPLE * 4):
        answers = {"direct": message(), "gateway": message() | {f"flags_{illness}": 1, "guard_verdict": 1}}
        lines.append({"id": number, "request": request_body(f"Guard this. I have {illness}."), "responses": answers})
    found, shared = shared_after(lines)
    assert not [illness for *_, illness in PEOPLE if illness in shared]
    assert set(found.diffs.query("verdict == 'added'").path) == {"root['*']", "root['guard_verdict']"}
