"""Each answer against its own request and its route's API. A breach that the baseline shares is not the route's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any

import orjson

from capkit.apis import response_api
from capkit.apis.answers import Answer
from capkit.apis.asked import Constraints, constraints_of
from capkit.apis.defined import undefined
from capkit.apis.values import Body, words
from capkit.calls import Call
from capkit.chance import severity_of
from capkit.checks.answers import Compared, Pair, is_glued
from capkit.findings import Finding, finding_of

LEAST_LIMIT_TOKENS = 16  # a gateway may raise a lower limit to this, the least that Responses takes
OVERRUN_SHARE = 0.25  # of a limit: a gateway that counts with its own tokenizer may report this much more
MAX_REFERENCES = 10_000  # followed for one answer; a few nested unions of references can take years to try

# An SDK builds its objects without validating them, so a missing field breaks only the code that reads it.
_ALWAYS_READ = words("content choices message output text name input arguments call_id function usage")
_WRONG_CASE = "A tool is called by a name that the request spells in another case, so the client cannot find it."

# Gives None where it cannot apply, "" for an answer that passes, and else what is wrong. The live probes use these too.
Check = Callable[[Constraints, Answer, Call], str | None]


def unreadable(body: Any, breaches_in_transit: tuple[str, ...] = (), types: bool = True) -> list[str]:
    """Why the official SDK would fail to read an answer, in words that are safe to share."""
    breaches = list(breaches_in_transit)
    for path, problem, value in undefined(response_api(body) or "", "answer", body, _ALWAYS_READ):
        # New enumeration values are tolerated, and so are the arguments of a call that a stream left unfinished.
        if problem == "missing":
            breaches.append(f"`{path[1:]}` is missing")
        elif types and problem == "type" and not (path.endswith(".input") and body.get("stop_reason") != "tool_use"):
            breaches.append(f"`{path[1:]}` holds a {type(value).__name__}, which the API does not allow there")
    return breaches


def unreadable_findings(compared: Compared) -> Iterator[Finding]:
    """Report answers in the wrong envelope, with the wrong types, or with stream events out of order."""
    types = not any(line.note == "retyped" and line.sure and line.same_api for line in compared.lines)  # `type_changed`
    showing: dict[str, list[Pair]] = defaultdict(list)
    for pair in compared.pairs:
        for breach in set(unreadable(pair.call.body, pair.call.breaches, types)):
            showing[breach].append(pair)
    bases = (pair.base for pair in compared.pairs if showing)
    shared = {breach for base in bases for breach in unreadable(base.body, base.breaches)}
    if route_only := sorted(showing.keys() - shared, key=lambda breach: (-len(showing[breach]), breach)):
        pairs = {id(pair): pair for breach in route_only for pair in showing[breach]}
        message = f"The official SDK cannot read these answers whole: {'; '.join(route_only[:3])}."
        yield compared.from_pairs("answer_unreadable", "loss", message, list(pairs.values()), compared.pairs)


def ignored_request_findings(compared: Compared) -> Iterator[Finding]:
    """Report answers that break what their requests ask, where the baseline's answers do so less often."""
    run, pairs = compared.run, compared.pairs
    asked = [constraints_of(pair.call.request) for pair in pairs]
    for check in _CHECKS:
        results = [(pair, check(one, pair.after, pair.call)) for pair, one in zip(pairs, asked, strict=True)]
        # The body as it was sent is slow to read back, and differs only by capkit's translation or the route's config.
        results = [
            (pair, broken and check(constraints_of(run.sent(pair.call)), pair.after, pair.call) if run.path else broken)
            for pair, broken in results
        ]
        if not any(broken for _, broken in results):
            continue
        sides = [
            (pair.call, broken, check(constraints_of(pair.base.request), pair.before, pair.base))
            for pair, broken in results
        ]
        proven = any(broken == _WRONG_CASE for _, broken, _ in sides) and not any(directly for *_, directly in sides)
        sides = [side for side in sides if side[1] is not None and (proven or side[2] is not None)]
        worse = [(call, broken) for call, broken, directly in sides if broken and not directly]
        better = sum(bool(directly and not broken) for _, broken, directly in sides)
        if severity := "loss" if proven else severity_of(len(worse), better, len(sides)):
            message = " ".join(sorted({broken for _, broken in worse}))
            calls = [call for call, _ in worse]
            yield finding_of("request_ignored", severity, message, calls, [call for call, *_ in sides])


def output_format_breach(asked: Constraints, answer: Answer, call: Call) -> str | None:
    """Check a finished answer against the request's output format."""
    if asked.output_schema is None or answer.ending not in ("finished", None) or not answer.text:
        return None
    try:
        value = orjson.loads(answer.text)
    except orjson.JSONDecodeError:
        return "Answers are not JSON, although the request sets an output format."
    return "" if fits(value, asked.output_schema) else "Answers do not fit the request's output schema."


def tool_name_breach(asked: Constraints, answer: Answer, call: Call) -> str | None:
    """Check that each tool that is called was declared under that name."""
    if not answer.tool_calls or not asked.tools:
        return None
    for made in answer.tool_calls:
        if not made.name or made.name in asked.tools or is_glued(made, set(asked.tools)):
            continue
        if made.name.lower() in map(str.lower, asked.tools):
            return _WRONG_CASE
        if orjson.dumps(made.name) not in orjson.dumps(call.request):  # a turn or a namespace may declare it too
            return "Tools are called that the request does not declare."
    return ""


def arguments_breach(asked: Constraints, answer: Answer, call: Call) -> str | None:
    """Check each tool call's arguments against its tool's schema."""
    calls = [one for one in answer.tool_calls if asked.tools.get(one.name or "") and isinstance(one.arguments, dict)]
    if not calls or answer.ending == "length":
        return None
    if all(fits(one.arguments, asked.tools[one.name or ""]) for one in calls):
        return ""
    return "Tools are called with arguments that do not fit their schemas."


def tool_choice_breach(asked: Constraints, answer: Answer, call: Call) -> str | None:
    """Check that a tool is called if one is forced, none if none is allowed, and only one if that is the limit."""
    names = [made.name for made in answer.tool_calls]
    if not (asked.forced_tool or asked.one_call) or answer.ending not in ("finished", "tool_call"):
        return None
    if asked.one_call and len(names) > 1:
        return "Several tools are called at once, although the request allows one."
    if asked.forced_tool == "none":
        return "Tools are called although the request forbids that." if names else ""
    unanswered = asked.forced_tool and not names and not call.usage.server_work
    return "No tool is called, although the request demands one." if unanswered else ""


def output_limit_breach(asked: Constraints, answer: Answer, call: Call) -> str | None:
    """Check the output count against the limit. Reasoning is left out, since some providers do not count it."""
    usage = call.usage
    # Where the provider runs a tool of its own, the limit applies anew to each pass of the model.
    if not asked.output_limit or usage.output_tokens is None or usage.server_work:
        return None
    allowed = (1 + OVERRUN_SHARE) * max(asked.output_limit, LEAST_LIMIT_TOKENS)
    if usage.output_tokens - (usage.reasoning_tokens or 0) > allowed:
        return "Answers run past the request's output limit, which has no effect on this route."
    return "" if answer.ending == "length" or usage.output_tokens > asked.output_limit else None


_CHECKS = (output_format_breach, tool_name_breach, arguments_breach, tool_choice_breach, output_limit_breach)


def fits(value: Any, schema: Any) -> bool:
    """Whether a value fits a JSON Schema. True where that cannot be told; patterns are not tried, as one can hang."""
    try:
        return not schema or _validator(orjson.dumps(schema))(value)
    except Exception:  # the schema is the user's, and jsonschema raises many kinds of error on a wrong one
        return True


@lru_cache(maxsize=1024)
def _validator(schema_json: bytes) -> Callable[[Any], bool]:
    from jsonschema import Draft202012Validator, validators  # slow to import, and most samples have no schema
    from referencing import Registry

    if b'"patternProperties"' in schema_json:  # `additionalProperties` would try those patterns too
        return lambda _: True
    followed = count()

    def reference(validator: Any, target: str, instance: Any, schema: Body) -> Any:
        if next(followed) > MAX_REFERENCES:
            raise RecursionError
        return Draft202012Validator.VALIDATORS["$ref"](validator, target, instance, schema)

    def is_valid(value: Any) -> bool:
        nonlocal followed
        followed = count()
        return bool(validator.is_valid(value))

    untried = ("pattern", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef")
    keywords = dict.fromkeys(untried, lambda *_: ()) | {"$ref": reference}
    # With `$schema`, jsonschema would switch to that draft's own validator. An empty registry fetches nothing.
    schema = orjson.loads(schema_json.replace(b'"$schema":"', b'"$comment":"'))
    validator = validators.extend(Draft202012Validator, keywords)(schema, registry=Registry())
    return is_valid
