"""What a replay finds in the answers of LiteLLM and Portkey, with the sandbox provider behind them."""

from capkit import investigate
from capkit.checks import response_findings
from capkit.config import Config, Route
from capkit.notebook import example
from capkit.sandbox import serve_provider


def test_only_portkeys_default_chat_loses_part_of_an_answer(litellm, portkey, upstream_port, tmp_path):
    upstream = f"http://127.0.0.1:{upstream_port}"

    def route(server, api, **more):
        return Route(api=api, base_url=server.url if api == "messages" else f"{server.url}/v1", **more)

    routes = {"direct": Route(api="messages", base_url=upstream)}
    for api in ("messages", "chat", "responses"):
        routes[f"litellm-{api}"] = route(litellm, api, key_env=litellm.key_env, model="claude")
    for name, api in (("messages", "messages"), ("chat", "chat"), ("lax", "chat")):
        headers = portkey.headers(upstream, lax=name == "lax") | {"authorization": "Bearer dummy"}
        routes[f"portkey-{name}"] = route(portkey, api, headers=headers)
    with serve_provider(upstream_port):
        found = investigate(example("s.jsonl"), Config(routes=routes), tmp_path / "run")

    findings = response_findings(found.run, found.diffs)
    assert {(f.route, f.code) for f in findings if f.severity == "loss"} == {("portkey-chat", "signature_lost")}
    signatures = found.diffs[found.diffs["path"] == "root['content'][0]['signature']"]
    moved = set(signatures[signatures["verdict"] == "moved"]["route"])
    assert moved == {"litellm-chat", "litellm-responses", "portkey-lax"}
