"""The workflow template's comment step, run against a stand-in for GitHub's command."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from capkit.notebook import STARTER

GH = """gh() { if [ "$3" = --paginate ]; then jq -r "$5" comments.json; else echo "$*" >> writes; fi; }\n"""
MARKER = "<!-- capkit: Cache gate, gate -->"
OTHERS = [
    {"id": 2, "user": {"type": "Bot"}, "body": "Coverage fell."},
    {"id": 3, "user": {"type": "User"}, "body": f"{MARKER}\nA person's copy."},
]


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
@pytest.mark.parametrize(
    ("own", "target"),
    [
        ([], "repos/o/r/issues/7/comments"),
        ([{"id": 1, "user": {"type": "Bot"}, "body": f"{MARKER}\nOld."}], "--method PATCH repos/o/r/issues/comments/1"),
    ],
)
def test_the_gate_edits_only_its_own_comment(own, target):
    steps = yaml.safe_load((STARTER / "docs" / "cache-gate.yml").read_bytes())["jobs"]["gate"]["steps"]
    [script] = [step["run"] for step in steps if step.get("name") == "Comment on the pull request"]
    Path("evidence").mkdir()
    Path("evidence/comment.md").write_text("New.", encoding="utf-8")
    Path("comments.json").write_text(json.dumps(own + OTHERS), encoding="utf-8")
    names = {"GITHUB_WORKFLOW": "Cache gate", "GITHUB_JOB": "gate", "GITHUB_REPOSITORY": "o/r", "NUMBER": "7"}
    subprocess.run(["bash", "-ec", GH + script], env=os.environ | names, check=True)
    assert Path("writes").read_text(encoding="utf-8") == f"api --silent {target} --field body=@comment.md\n"
    assert Path("comment.md").read_text(encoding="utf-8") == f"{MARKER}\nNew."
