"""What differs on Windows: the console's encoding and the quoting of commands."""

import os
import subprocess
import sys
from pathlib import Path

from capkit import notebook


def test_a_name_outside_the_consoles_encoding_is_still_printed():
    command = [sys.executable, "-m", "capkit", "init", "調査"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert rb"wrote  \u8abf\u67fb" in done.stdout


def test_the_resume_command_is_quoted_for_the_command_prompt(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert notebook.resume_command("replay", Path("my runs")).endswith('-p run_dir "my runs"')
