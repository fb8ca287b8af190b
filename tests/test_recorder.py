"""`capkit record` between real clients and servers on loopback. Vendors' own hosts are only parsed, never called."""

import asyncio
import gzip
import http.client
import json
import re
import stat
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import anthropic
import openai
import pytest
import yaml
from aiohttp import web
from click.testing import CliRunner
from json_lines import read_lines

from capkit.cli import main
from capkit.errors import CapkitError
from capkit.logs import read_logs
from capkit.notebook import STARTER
from capkit.recorder import Log, parse_upstream, recording, sdk_variables
from capkit.sandbox import serve_provider
from capkit.sandbox.serving import in_background, listening

KEY, LOG = "sk-dummy-0123456789", Path("calls.jsonl")
USER = [{"role": "user", "content": "Où est la commande 17 ?"}]
REQUEST = {"model": "claude-sonnet-4-6", "max_tokens": 50, "messages": USER}
START = b'data: {"type": "message_start", "message": {"type": "message", "content": [], "usage": {}}}\n\n'


@pytest.fixture(scope="module")
def provider():
    with serve_provider(pace=0) as served:
        yield served


@contextmanager
def recorder(upstream_url):
    @asynccontextmanager
    async def serving(log):
        async with recording([parse_upstream(upstream_url)], log) as urls:
            yield next(iter(urls.values()))

    with closing(Log(LOG)) as log, in_background(serving(log)) as url:
        yield url


@contextmanager
def in_front_of(handler):
    with in_background(listening(handler, "127.0.0.1", 0)) as upstream, recorder(upstream) as url:
        yield url


@contextmanager
def posted(url, body=REQUEST, path="/v1/messages", **headers):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=20)) as connection:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, data, {name.replace("_", "-"): value for name, value in headers.items()})
        yield connection.getresponse()


def status_of(*arguments, **headers):
    with posted(*arguments, **headers) as response:
        response.read()
        return response.status


def test_the_official_sdks_get_their_answers_and_the_log_has_the_same_usage(provider):
    with recorder(f"{provider.url}/v1") as url:
        claude, gpt = anthropic.Anthropic(api_key=KEY, base_url=url), openai.OpenAI(api_key=KEY, base_url=f"{url}/v1")
        chat, asked = {"model": "gpt-5.4", "messages": USER}, {"model": "gpt-5.4", "input": USER}
        outputs = [claude.messages.create(**REQUEST, extra_headers={"x-capkit-step": "plan"}).usage.output_tokens]
        with claude.messages.stream(**REQUEST) as stream:
            outputs.append(stream.get_final_message().usage.output_tokens)
        outputs.append(gpt.chat.completions.create(**chat).usage.completion_tokens)
        chunks = list(gpt.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True}))
        outputs += [chunks[-1].usage.completion_tokens, gpt.responses.create(**asked).usage.output_tokens]
        outputs.append(list(gpt.responses.create(**asked, stream=True))[-1].response.usage.output_tokens)
    calls = sorted(read_logs(LOG), key=lambda call: call.started_s)
    assert [call.usage.output_tokens for call in calls] == outputs
    assert [(call.api, call.stream, call.error) for call in calls] == [
        (api, stream, None) for api in ("messages", "chat", "responses") for stream in (False, True)
    ]
    assert (calls[0].request, calls[0].step, calls[1].ttft_s > 0) == (REQUEST, "plan", True)
    assert KEY not in LOG.read_text(encoding="utf-8")


def test_an_event_passes_at_once_and_a_cut_stream_stays_cut():
    received = threading.Event()

    async def cut_short(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(START)
        await asyncio.to_thread(received.wait, 30)
        request.transport.close()
        return response

    with in_front_of(cut_short) as url, posted(url) as response:
        assert response.read(len(START)) == START
        received.set()
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    assert [call.error for call in read_logs(LOG)] == ["failed"]


def test_keys_reach_the_upstream_but_not_the_log_even_compressed_and_echoed():
    secrets = [f"SECRET-{number}-0123456789" for number in range(5)]
    body = REQUEST | {"api_key": secrets[2], "mcp_servers": [{"authorization_token": secrets[3]}], "system": secrets[0]}

    async def echo(request):
        heard = f"{request.headers['authorization']} {request.path_qs} {await request.text()}"
        response = web.json_response({"type": "message", "content": [{"type": "text", "text": heard}]})
        response.enable_compression(web.ContentCoding.gzip)
        return response

    LOG.write_text('{"torn', encoding="utf-8")
    LOG.chmod(0o644)
    headers = {"authorization": f"Bearer {secrets[0]}", "content_encoding": "gzip", "cookie": secrets[4]}
    sent = gzip.compress(json.dumps(body).encode())
    with in_front_of(echo) as url, posted(url, sent, f"/v1/messages?key={secrets[1]}", **headers) as response:
        assert all(secret in json.dumps(answer) for answer in [json.load(response)] for secret in secrets[:4])
    (call,) = read_logs(LOG, on_skip=lambda reason, where: None)
    assert call.request["messages"] == USER and "SECRET" not in LOG.read_text(encoding="utf-8")
    assert sys.platform == "win32" or stat.S_IMODE(LOG.stat().st_mode) == 0o600


def test_web_pages_and_redirects_to_other_hosts_get_nowhere(provider):
    paths = []

    async def redirect(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"location": provider.url if "away" in request.path else "/here"})

    with in_front_of(redirect) as url:
        assert [status_of(url, origin="https://page.example"), status_of(url, host="page.example")] == [403, 403]
        assert status_of(url, path="/away/messages") == 502
        with posted(url, path="/v1/embeddings") as response:
            assert response.headers["location"] == f"{url}/here"
    assert (paths, len(read_lines(LOG))) == (["/away/messages", "/v1/embeddings"], 1)


@pytest.mark.parametrize(
    ("upstreams", "variables"),
    [
        (["https://api.anthropic.com"], {"ANTHROPIC_BASE_URL": "0"}),
        (["https://API.openai.com./v1"], {"OPENAI_BASE_URL": "0/v1"}),
        (["https://generativelanguage.googleapis.com"], {"GOOGLE_GEMINI_BASE_URL": "0"}),
        (["https://api.deepseek.com"], {}),
        (["https://gateway.example/team/openai"], {"ANTHROPIC_BASE_URL": "0", "OPENAI_BASE_URL": "0"}),
        (
            ["http://gateway.example", "https://api.anthropic.com"],
            {"ANTHROPIC_BASE_URL": "1", "OPENAI_BASE_URL": "0/v1"},
        ),
        (["http://one.example", "http://two.example"], {}),
    ],
)
def test_an_sdk_is_pointed_only_at_its_own_vendor_or_a_gateway(upstreams, variables):
    assert sdk_variables({parse_upstream(url): str(number) for number, url in enumerate(upstreams)}) == variables


def test_one_vendors_key_is_kept_from_another():
    urls = ["https://api.openai.com", "https://api.anthropic.com", "https://gateway.example"]
    assert [parse_upstream(url).is_sent_anothers_key(["sk-ant-dummy"]) for url in urls] == [True, False, False]


@pytest.mark.parametrize("url", ["gateway.example", "https://me:SECRET@a.example", "https://a.example?key=SECRET"])
def test_a_bad_upstream_is_refused_without_being_repeated(url):
    with pytest.raises(CapkitError, match="--upstream") as caught:
        parse_upstream(url)
    assert "SECRET" not in str(caught.value)


def test_the_workflow_templates_line_records_a_command_and_exits_as_it_does(provider):
    steps = yaml.safe_load((STARTER / "docs" / "cache-gate.yml").read_bytes())["jobs"]["gate"]["steps"]
    [line] = [step["run"] for step in steps if "capkit record" in step.get("run", "")]
    arguments = re.sub(r"https://\S+", provider.url, line).partition("python")[0].split()[1:]
    program = (
        "import os, sys, urllib.request as u;"
        "u.urlopen(os.environ['ANTHROPIC_BASE_URL'] + '/v1/messages', sys.argv[1].encode()).read(); sys.exit(7)"
    )
    assert CliRunner().invoke(main, [*arguments, sys.executable, "-c", program, json.dumps(REQUEST)]).exit_code == 7
    assert [call.request for call in read_logs(LOG)] == [REQUEST]
    absent = CliRunner().invoke(main, [*arguments, "./absent"])
    assert absent.exit_code == 2 and "cannot be run" in absent.output


def test_a_killed_recorder_leaves_every_answered_call(provider):
    command = [sys.executable, "-m", "capkit", "record", "--upstream", provider.url, "-o", LOG]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            assert [status_of(url, REQUEST | {"stream": stream}) for stream in (False, True)] == [200, 200]
        finally:
            process.kill()
    assert [call.usage.input_tokens > 0 for call in read_logs(LOG)] == [True, True]
