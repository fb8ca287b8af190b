import json

QUESTIONS = [
    ("What is the capital of France?", "contains", "Paris"),
    ("What is the capital of Italy?", "regex", r"(?i)\brome\b"),
    ("What is the capital of Japan?", "contains", "Tokyo"),
    ("What is 4871 times 3319?", "contains", "16166849"),  # beyond this model, so the grader has to fail it
]


def test_tasks_run_three_times_directly_and_behind_litellm(llama, litellm, run_notebook, tmp_path):
    tasks = [
        {
            "request": {
                "model": llama.model,
                "max_tokens": 12,
                "temperature": 0,
                "messages": [{"role": "user", "content": text}],
            },
            "grader": grader,
            "expected": expected,
        }
        for text, grader, expected in QUESTIONS
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)), encoding="utf-8")
    config = f"""
        routes.direct = {{ api = "chat", base_url = "{llama.url}/v1" }}
        routes.gateway = {{ api = "chat", base_url = "{litellm.url}/v1", key_env = "{litellm.key_env}" }}
        prices = {{ input = 1, output = 1, cache_read = 0.1 }}
        rule = {{ margin_points = 5 }}
    """
    (tmp_path / "capkit.toml").write_text(config, encoding="utf-8")

    run_notebook("eval", tmp_path, tasks="tasks.jsonl", run_dir="run")

    summary = json.loads((tmp_path / "run" / "summary.json").read_bytes())
    assert (summary["simulated"], summary["rule"]["timing"]) == (False, "before")
    for route in summary["routes"].values():
        assert (route["calls"], route["errors"], route["cached"]) == (12, 0, 0)
        assert [run["pass_rate"] for run in route["runs"]] == [0.75] * 3
    # At temperature 0 every run gives the same words, which must not be taken for a response cache.
    assert summary["findings"] == []
    assert (summary["routes"]["gateway"]["gap"], summary["routes"]["gateway"]["decision"]) == (0, "inconclusive")
