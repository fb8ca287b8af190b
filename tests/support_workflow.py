"""A support workflow for the gate's tests: its contract, its requests, and a log of them as an application keeps it."""

import json
import urllib.request

from click.testing import CliRunner
from json_lines import write_lines

from capkit.cli import main

CONTRACT = {
    "contract_id": "support_summary_cache_2026_09",
    "workflow": "support_summary",
    "owner": "platform-ai",
    "client_surface": "openai-compatible-chat",
    "requested_model": "deepseek-v4-pro",
    "resolved_model_family": "DeepSeek",
    "pricing_source": "https://prices.example/api/pricing",
    "pricing_version": "a42d372ccf0b5dd13ecf71203521f9d2",
    "effective_group": "vip",
    "stable_segments": ["system_policy", "tool_schema", "knowledge_pack"],
    "variable_segments": ["user_question", "conversation_tail"],
    "minimum_cached_input_ratio": 0.70,
    "maximum_output_tokens": 1800,
    "maximum_retry_count": 1,
}
APPROVAL = [
    "--reason",
    "First.",
    "--expected-effect",
    "None.",
    "--approved-by",
    "owner",
    "--rollback-signal",
    "A fall.",
]
POLICY = " ".join(f"Rule {n}: refunds above {10 * n} euros need a second signature." for n in range(1, 34))
DOCUMENTS = [" ".join(f"Article {name}{n}: parcels ship within {n} days." for n in range(1, 23)) for name in "ABC"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"ledger_{n}",
            "description": f"Reads ledger {n}, which lists invoices, credits and disputes by account. " * 5,
            "parameters": {
                "type": "object",
                "properties": {"month": {"type": "string"}, "account": {"type": "string"}},
            },
        },
    }
    for n in range(9)
]


def request(number, *, policy=POLICY, documents=DOCUMENTS, model="deepseek-v4-pro"):
    """One Chat request: tools, the policy, the knowledge pack, then a question of its own."""
    messages = [
        {"role": "system", "content": policy},
        {"role": "system", "content": "\n".join(documents)},
        {"role": "user", "content": f"Ticket {number}: summarise it in 20 words."},
    ]
    return {"model": model, "max_tokens": 300, "tools": TOOLS, "messages": messages}


def post(url, body):
    """Send one request to a server on loopback."""
    call = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call, timeout=120) as answer:
        return json.load(answer)


def write(path, *values):
    """Save values as JSON Lines."""
    return write_lines(path, values)


def capkit(*arguments):
    """Run a command; the result's `json` is what it printed."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    result.json = json.loads(result.stdout) if result.stdout else None
    return result


def codes(report):
    """The codes of a report's issues."""
    return {issue["code"] for issue in report["issues"]}
