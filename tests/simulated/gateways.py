"""Gateways. Each is a function of a request and of the provider behind it, and returns the answer."""

from itertools import count
from uuid import uuid4

from simulated.answers import answer, chat_usage
from simulated.provider import CLAUDE, PRICES, cost_usd, parts
from simulated.requests import text


class Overloaded(Exception):
    status_code = 529


def faithful(request, provider):
    return provider(request)


def chain(outer, inner):
    """One gateway in front of another."""
    return lambda request, provider: outer(request, lambda sent: inner(sent, provider))


def only_if(applies, gateway):
    return lambda request, provider: gateway(request, provider) if applies(request) else provider(request)


def on_calls(numbers, gateway):
    """Act on these calls alone, counting from 0."""
    counter = count()
    return only_if(lambda request: next(counter) in numbers, gateway)


def overloaded(request, provider):
    raise Overloaded


# Changes to the request


def without(key, value):
    """A copy of some JSON with a key removed at every depth."""
    if isinstance(value, dict):
        return {name: without(key, inner) for name, inner in value.items() if name != key}
    return [without(key, inner) for inner in value] if isinstance(value, list) else value


def strips_markers(request, provider):
    return provider(without("cache_control", request))


def strips_message_markers(request, provider):
    return provider(request | {"messages": without("cache_control", request["messages"])})


def drops_the_hour(request, provider):
    return provider(without("ttl", request))


def drops_the_hour_on_messages(request, provider):
    return provider(request | {"messages": without("ttl", request["messages"])})


def marks_the_system_prompt(request, provider):
    system = parts(request.get("system"))
    last = [block | {"cache_control": {"type": "ephemeral"}} for block in system[-1:]]
    return provider(request | {"system": system[:-1] + last})


def joins_system_blocks(request, provider):
    system = parts(request.get("system"))
    joined = [last | {"text": "\n".join(block["text"] for block in system)} for last in system[-1:]]
    return provider(request | {"system": joined})


def _opened_with(opening, request):
    return request | {"system": parts(opening) + parts(request.get("system"))}


def adds_a_request_id(request, provider):
    return provider(_opened_with(f"{provider.calls:07} ", request))


def adds_instructions(tokens):
    return lambda request, provider: provider(_opened_with(text(tokens, "Be polite. "), request))


# Changes to which cache answers


def own_account(request, provider):
    return provider(request, cache="own")


def misses(request, provider):
    return provider(request, cache=uuid4())


def scatters(caches, named=False):
    """Send each call to one of several caches at random. If `named`, the answer says which."""

    def gateway(request, provider):
        cache = provider.random.randrange(caches)
        return provider(request, cache=cache) | ({"provider": f"secret-host-{cache}"} if named else {})

    return gateway


def rotates(caches):
    """Send calls to each of several caches in turn."""
    counter = count()
    return lambda request, provider: provider(request, cache=next(counter) % caches)


def evicted_before(*numbers):
    """A faithful gateway whose provider loses every entry before these calls, counting from 0."""
    counter = count()

    def gateway(request, provider):
        call = next(counter)
        return provider(request, cache=sum(number <= call for number in numbers))

    return gateway


# Changes to the answer


def reports(edit):
    """Replace the usage of each answer by `edit(usage)`. Usage in Chat's spelling makes a Chat answer."""

    def gateway(request, provider):
        whole = provider(request)
        said = whole["choices"][0]["message"]["content"] if "choices" in whole else whole["content"][0]["text"]
        return answer(whole["model"], edit(whole["usage"]), said)

    return gateway


def prompt_tokens(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


def in_chat(usage, inclusive=True):
    """Claude's usage in Chat, with no split by lifetime. LiteLLM's `prompt_tokens` is inclusive; Portkey's is not."""
    counts = chat_usage(prompt_tokens(usage), usage["cache_read_input_tokens"], output=usage["output_tokens"])
    counts |= {name: usage[name] for name in ("cache_read_input_tokens", "cache_creation_input_tokens")}
    return counts if inclusive else counts | {"prompt_tokens": usage["input_tokens"]}


def without_counters(usage):
    return chat_usage(prompt_tokens(usage), output=usage["output_tokens"])


def with_zero_counters(usage):
    zeros = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return without("cache_creation", usage) | zeros | {"input_tokens": prompt_tokens(usage)}


def charges(factor=1.0, digits=9, **rates):
    """Report a cost for each call to Claude: list prices, or these rates, times a factor."""

    def with_cost(usage):
        tokens = {
            "input": usage["input_tokens"],
            "cache_read": usage["cache_read_input_tokens"],
            "cache_write": usage["cache_creation_input_tokens"],
            "output": usage["output_tokens"],
        }
        return usage | {"cost": round(factor * cost_usd(tokens, PRICES[CLAUDE] | rates), digits)}

    return reports(with_cost)
