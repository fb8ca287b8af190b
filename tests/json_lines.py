"""Write and read JSON Lines without the code under test."""

import json
from pathlib import Path


def as_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def write_lines(path, values):
    Path(path).write_text(as_lines(values), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
