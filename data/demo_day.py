"""Write the demo's log: a working day of the example's four workloads, with a long price list in two of the prompts."""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

OPENING_S, HOURS = 1_797_235_200, 10  # a Monday, from eight in the morning
CONVERSATIONS = {"triage": 2400, "support": 160, "agent": 60, "drafting": 300}
PARTS = ("brake pad", "chain", "inner tube", "saddle", "lamp", "mudguard", "battery", "lock", "bell", "rack")
# With this, the system prompt has about 12,000 tokens.
PRICE_LIST = "".join(
    f"\nPart {number}, a {PARTS[number % 10]}, costs {5 + number % 83} and is fitted within {1 + number % 4} days."
    for number in range(600)
)


def conversations():
    """The example sample's conversations, by workload."""
    turns = defaultdict(list)
    for line in Path(__file__).with_name("s.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        if row["workload"] in ("support", "agent"):
            row["request"]["system"][0]["text"] += PRICE_LIST
        turns[row["workload"], row.get("conversation", row["id"])].append(row["request"])
    return {name: [own for (workload, _), own in turns.items() if workload == name] for name in CONVERSATIONS}


def calls(chance):
    for workload, examples in conversations().items():
        for number in range(CONVERSATIONS[workload]):
            time_s = OPENING_S + chance.uniform(0, HOURS * 3600)
            for request in chance.choice(examples):
                # Each conversation opens with words of its own, as real ones do.
                opening = {"role": "user", "content": f"I am member {number}."}
                request = request | {"messages": [opening, *request["messages"]]}
                yield {
                    "timestamp": time_s,
                    "workload": workload,
                    "conversation": f"{workload}-{number}",
                    "request": request,
                }
                time_s += chance.uniform(5, 60)


if __name__ == "__main__":
    day = sorted(calls(random.Random(0)), key=lambda call: call["timestamp"])
    Path(sys.argv[1]).write_text("".join(json.dumps(call) + "\n" for call in day), encoding="utf-8")
