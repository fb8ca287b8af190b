"""Redaction's error rates: `redaction_errors.py [FILE.jsonl of recorded exchanges | FOLDER of source code]...`"""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from labelled_text import errors, examples, redacted

from capkit.logs.redact import Redactor

FILES_PER_FOLDER, CHARS_PER_FILE = 600, 60_000


def labelled(name):
    texts = examples(name)
    results = [errors(text) for text in texts]
    missed, values = sum(len(missed) for missed, _ in results), sum(text.count("«") for text in texts)
    harmless = [garbled for text, (_, garbled) in zip(texts, results, strict=True) if "«" not in text]
    print(f"{name}: missed {missed} of {values} values; changed {sum(harmless)} of {len(harmless)} harmless texts;")
    print(f"  changed something unmarked in {sum(garbled for _, garbled in results)} of all {len(texts)} texts")


def recorded(path):
    bodies = [json.loads(line)["request"] for line in path.read_text(encoding="utf-8").split("\n") if line]
    redactor = Redactor()
    for body in bodies:
        redactor.learn(body)
    changed = sum(redactor.request(body) != body for body in bodies)
    print(f"{path}: changed {changed} of {len(bodies)} requests; distinct values {dict(redactor.replaced)}")


def source_code(folder):
    """Evenly spaced files, each as a prompt of its own. Every changed line is printed, for judging."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".js", ".sh") and path.is_file())
    paths = [path for path in paths if "site-packages" not in path.relative_to(folder).parts]
    lines, changed, kinds = 0, 0, Counter()
    for path in paths[:: max(1, len(paths) // FILES_PER_FOLDER)]:
        text, redactor = path.read_text(encoding="utf-8", errors="replace")[:CHARS_PER_FILE], Redactor()
        for before, after in zip(text.split("\n"), redacted(text, redactor).split("\n"), strict=True):
            lines += 1
            if before != after:
                changed += 1
                print(f"  {path.name}: {before.strip()[:150]}")
        kinds += redactor.replaced
    print(f"{folder}: changed {changed:,} of {lines:,} lines; distinct values {dict(kinds)}")


if __name__ == "__main__":
    labelled("tuning")
    labelled("held_out")
    for given in map(Path, sys.argv[1:]):
        (source_code if given.is_dir() else recorded)(given)
