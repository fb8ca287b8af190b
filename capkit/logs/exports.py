"""Exports that hold bodies: Helicone's, Bedrock's, Vertex's, Claude Code's, HAR entries and batch results."""

import base64
import re
from pathlib import Path
from typing import Any

from capkit.apis import api_of_url
from capkit.apis.requests import is_request
from capkit.apis.values import Body, as_dict, dicts
from capkit.errors import CapkitError
from capkit.files import read_json
from capkit.logs.counts import read_counters
from capkit.logs.entry import ASSET_CUT, ELSEWHERE, RESULT_ONLY, THINKING_CUT, Entry, damage, inside, parsed

CLAUDE_INDEX = "index.jsonl"
CLAUDE_BODY = re.compile(r"([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|req_\w+)\.(request|response)\.json")
_NO_CACHE_REFERENCE = "00000000-0000-0000-0000-000000000000"
_BEDROCK_ACTIONS = {
    "Converse": "converse",
    "ConverseStream": "converse-stream",
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
}


def read_helicone(value: Body) -> Entry | None:
    """Read a row of Helicone's request query or export tool."""
    url = value.get("target_url") or value.get("request_path")
    request = parsed(value.get("request_body"))
    whole = is_request(request)
    if not whole and url and not api_of_url(str(url)):
        return None
    given = as_dict(parsed(value.get("request_properties") or value.get("properties")))
    properties = {name.lower(): item for name, item in given.items()}
    return Entry(
        id=value.get("request_id"),
        url=url,
        request=request if whole else None,
        response=value.get("response_body"),
        # Helicone's own prompt count leaves the cached tokens out. It writes zero for a count that it never saw.
        counters=_counters(
            value.get("prompt_tokens"),
            value.get("completion_tokens"),
            value.get("prompt_cache_read_tokens") or None,
            value.get("prompt_cache_write_tokens") or None,
            value.get("total_tokens"),
        ),
        model=value.get("request_model") or value.get("response_model") or value.get("model"),
        time=value.get("request_created_at"),
        workload=properties.get("workload"),
        step=properties.get("step"),
        conversation=properties.get("helicone-session-id"),
        status=value.get("response_status"),
        ttft_ms=value.get("time_to_first_token") or None,
        cost_usd=value.get("costUSD", value.get("cost")),
        response_cached=value.get("cache_reference_id") not in (None, "", _NO_CACHE_REFERENCE),
        problem=damage(request, [ASSET_CUT]) if whole else ELSEWHERE,
        unique_id=True,
    )


def _counters(uncached: Any, output: Any, read: Any, written: Any, total: Any = None) -> Body:
    counts = {"inputTokens": uncached, "outputTokens": output, "totalTokens": total}
    counts |= {"cacheReadInputTokens": read, "cacheWriteInputTokens": written}
    # ClickHouse writes 64-bit numbers as text.
    return {name: parsed(count) for name, count in counts.items() if count is not None}


def read_bedrock(value: Body, path: Path) -> Entry | None:
    """Read a model invocation log. A body over 100 KB is looked for in the `data` folder beside the log."""
    model = str(value.get("modelId")).rpartition("/")[2]  # an ARN would put the account's number in reports
    sent, received = as_dict(value.get("input")), as_dict(value.get("output"))
    request = parsed(sent.get("inputBodyJson")) or _offloaded(sent.get("inputBodyS3Path"), path)
    whole = is_request(request)
    action = _BEDROCK_ACTIONS.get(str(value.get("operation") or "InvokeModel"))
    if action is None:
        return None
    labels = as_dict(value.get("requestMetadata"))
    return Entry(
        id=value.get("requestId"),
        api="messages" if whole and "anthropic_version" in request else None,
        url=f"https://bedrock-runtime.{value.get('region', 'region')}.amazonaws.com/model/{model}/{action}",
        request=request if whole else None,
        response=received.get("outputBodyJson"),
        counters=_counters(
            sent.get("inputTokenCount"),
            received.get("outputTokenCount"),
            sent.get("cacheReadInputTokenCount"),
            sent.get("cacheWriteInputTokenCount"),
        ),
        model=model,
        time=value.get("timestamp"),
        workload=labels.get("workload"),
        step=labels.get("step"),
        conversation=labels.get("conversation") or labels.get("session_id"),
        error=value.get("errorCode"),
        problem=ELSEWHERE if not request and sent.get("inputBodyS3Path") else None,
        unique_id=True,
    )


def _offloaded(s3_path: Any, log: Path) -> Any:
    if not isinstance(s3_path, str):
        return None
    body = log.parent / "data" / s3_path.rpartition("/")[2]
    return read_json(body) if is_offloaded_body(body) and body.is_file() else None


def is_offloaded_body(path: Path) -> bool:
    """Whether a file is a body that Bedrock stored apart from its log."""
    return path.parent.name == "data" and path.name.endswith(("_input.json.gz", "_output.json.gz"))


def read_vertex(value: Body) -> Entry | None:
    """Read a row of Vertex AI's request-response log. A partner's model has its bodies in the `payload` columns."""
    method = str(value.get("api_method") or "generateContent").rpartition(".")[2]
    model = str(value.get("model") or "").rpartition("/")[2] or None
    url = f"https://aiplatform.googleapis.com/models/{model}:{method}"
    if not api_of_url(url):
        return None
    bodies = (parsed(value.get("full_request")), parsed(inside(value, ("request_payload", "0"))))
    request = next(filter(is_request, bodies), None)
    if request and model:  # the body names the project too
        request = {name: item for name, item in request.items() if name != "model"}
    pieces = parsed(value.get("response_payload"))
    payload = "".join(map(str, pieces)) if isinstance(pieces, list) else None
    return Entry(
        id=value.get("request_id"),
        url=url,
        request=request,
        response=parsed(value.get("full_response")) or (payload if isinstance(parsed(payload), dict) else pieces),
        model=model,
        time=value.get("logging_time"),
        workload=inside(request, ("labels", "workload")),
        unique_id=True,
    )


def read_claude_bodies(value: Body, index: Path) -> Entry:
    """Read a line of the index that Claude Code keeps of its raw bodies, which are in files beside it."""
    request, response = (_beside(index, value.get(name)) for name in ("request_file", "response_file"))
    usage, doubt = read_counters(as_dict(response))
    session, source = value.get("session_id"), value.get("query_source")
    return Entry(
        id=value.get("request_id"),
        api="messages",
        request=request if is_request(request) else None,
        response=response,
        model=value.get("model"),
        time=value.get("timestamp"),
        workload="claude-code",
        conversation=session and f"{session} {source}",
        problem=damage(request, [THINKING_CUT]),
        key=(str(value["request_id"]), usage.input_tokens) if value.get("request_id") else None,
        usage=usage,
        doubt=doubt,
    )


def _beside(index: Path, name: Any) -> Any:
    body = index.parent / re.split(r"[/\\]", str(name))[-1]
    try:
        return read_json(body) if body.name.endswith(".json") and body.is_file() else None
    except (CapkitError, OSError):
        return None


def read_har(value: Body) -> Entry | None:
    """Read one entry of a HAR file. None for traffic that is not a call to a model."""
    sent, received = as_dict(value.get("request")), as_dict(value.get("response"))
    request = parsed(_har_text(sent.get("postData")))
    whole, known_url = is_request(request), api_of_url(str(sent.get("url")))
    body_left_out = request is None and sent.get("method") == "POST" and known_url
    if not (body_left_out or (whole and (known_url or "model" in request))):
        return None
    headers: dict[str, list[Any]] = {}
    for header in dicts(sent.get("headers")):
        headers.setdefault(str(header.get("name")).lower(), []).append(header.get("value"))
    return Entry(
        url=sent.get("url"),
        request=request if whole else None,
        headers=headers,
        response=_har_text(received.get("content")),
        time=value.get("startedDateTime"),
        status=received.get("status"),
    )


def _har_text(content: Any) -> Any:
    text = as_dict(content).get("text")
    if not (isinstance(text, str) and content.get("encoding") == "base64"):
        return text
    try:
        return base64.b64decode(text).decode(errors="replace")
    except ValueError:
        return None


def is_batch_result(value: Any) -> bool:
    """Whether an entry is a line of an OpenAI or Anthropic batch's output."""
    return (
        isinstance(value, dict)
        and "custom_id" in value
        and ("result" in value or "response" in value)
        and value.keys().isdisjoint(("body", "params", "request"))
    )


def read_batch_result(value: Body) -> Entry:
    """Read a line of a batch's output."""
    result, response = as_dict(value.get("result")), as_dict(value.get("response"))
    return Entry(
        id=value["custom_id"],
        response=result.get("message") or response.get("body"),
        status=response.get("status_code"),
        error=value.get("error") or result.get("type", "succeeded") != "succeeded",
        problem=RESULT_ONLY,
    )
