"""Model-labelled texts for redaction: one a line, with «each sensitive value» marked and ⏎ for a line break."""

import re
from pathlib import Path

from capkit.logs.redact import Redactor

FOLDER = Path(__file__).parent / "fixtures" / "redaction"


def examples(name):
    return (FOLDER / f"{name}.txt").read_text(encoding="utf-8").replace("⏎", "\r").split("\n")[:-1]


def asking(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def redacted(text, redactor=None):
    return (redactor or Redactor()).request(asking(text))["messages"][0]["content"]


def errors(example):
    """The marked values that are left, whole or in part, and whether anything unmarked changed."""
    parts = re.split("[«»]", example.replace("\r", "\n"))
    edited, start, missed, garbled = redacted("".join(parts)), 0, [], False
    for index, part in enumerate(parts):
        after = edited[start : start + len(part)]
        start += len(part)
        if index % 2 == 0:
            garbled |= after != part
        elif after == part or any(
            run[0] == after[run.start() : run.end()] for run in re.finditer("[0-9A-Za-z]{6}", part)
        ):
            missed.append(part)
    return missed, garbled
