"""Cache delivery through real gateways, to the sandbox provider and to a real model."""

import secrets
import time

import pytest
from simulated.requests import as_rows, rows
from summaries import codes, gap, gap_range, investigate, losses

import capkit
from capkit.sandbox import serve_provider

SHORT_TTL_S = 3  # what five minutes take on the provider's clock, where a test waits for them


def replayed(sample, routes, **sections):
    summary = investigate(sample, routes=routes, **{"traffic": {"calls_per_day": 288}} | sections)
    assert not any(route["errors"] for route in summary["routes"].values())
    return summary


def cache_codes(summary, route):
    return {(code, severity) for code, severity in codes(summary, route) if code.startswith("cache")}


def through_portkey(portkey, provider):
    headers = portkey.headers(provider.url)
    return {
        "direct": {"api": "messages", "base_url": provider.url},
        "chat": {"api": "chat", "base_url": f"{portkey.url}/v1", "headers": headers},
        "messages": {"api": "messages", "base_url": portkey.url, "headers": headers},
    }


def test_portkey_chat_never_passes_a_one_hour_marker_as_fine(portkey):
    with serve_provider(pace=0) as provider:
        routes = through_portkey(portkey, provider)
        summary = replayed(rows(8, prefix=3000, ttl="1h"), routes, replay={"wait_for_expiry": False})
    assert cache_codes(summary, "chat") == {("cache_ttl_unverified", "review")}
    assert gap_range(summary, "chat")[1] > 20  # what a downgrade would cost at this traffic
    assert not codes(summary, "messages")


def test_waiting_shows_that_portkey_chat_drops_the_hour_and_what_that_costs(portkey, tmp_path):
    sample, traffic = rows(10, prefix=11_000, ttl="1h"), {"calls_per_day": 160, "ttl_s": SHORT_TTL_S}
    with serve_provider(pace=0, clock=lambda: time.monotonic() * 300 / SHORT_TTL_S) as provider:
        routes = through_portkey(portkey, provider)
        summary = replayed(sample, routes, folder=tmp_path, traffic=traffic)
    assert cache_codes(summary, "chat") == {("cache_ttl_downgraded", "loss")}
    assert not codes(summary, "messages")
    found = capkit.investigate(None, capkit.load_config(tmp_path / "capkit.toml"), tmp_path / "run")
    gaps_usd = found.what_if(ttl_s=300).gaps["gap_usd"]
    # At random, 160 calls a day write 91.9 times under five minutes, and 1.2 times under an hour.
    true_usd = 30 * 11_000 * (91.9 * (3.75 - 0.3) - 1.2 * (6 - 0.3)) / 1e6
    assert (gaps_usd["chat"], gaps_usd["messages"]) == (pytest.approx(true_usd, rel=0.01), 0)


def test_litellm_keeps_the_cache_and_charges_what_we_work_out(litellm, upstream_port):
    with serve_provider(port=upstream_port, pace=0) as provider:
        routes = {
            "direct": {"api": "messages", "base_url": provider.url},
            "chat": {"api": "chat", "base_url": f"{litellm.url}/v1", "key_env": litellm.key_env, "model": "claude"},
        }
        sample = rows(8, prefix=3000, ttl="1h")
        summary = replayed(sample, routes)
        routes["chat"]["prices"] = {"output": 150.0}
        mispriced = replayed(sample, routes)
    assert (codes(summary), gap(summary, "chat")) == (set(), 0)
    assert codes(mispriced) == {("cost_mispriced", "review")}  # so its charges were read


def test_portkey_hoisting_a_late_system_message_is_a_loss_on_a_real_model(portkey, llama):
    history = [{"role": "system", "content": f"Be brief. {secrets.token_hex(4)}"}]
    for turn in range(4):
        history.append({"role": "user", "content": f"Note {turn}: " + "the parcel left the depot at dawn. " * 9})
        history.append({"role": "assistant", "content": "Noted."})
    bodies = []
    for number in range(5):
        ending = [{"role": "system", "content": f"{number} minutes are left."}, {"role": "user", "content": "When?"}]
        bodies.append({"model": llama.model, "max_tokens": 2, "messages": history + ending})
    routes = {
        "direct": {"api": "chat", "base_url": f"{llama.url}/v1"},
        "hoisting": {"api": "chat", "base_url": f"{portkey.url}/v1", "headers": portkey.headers(llama.url)},
    }
    summary = replayed(as_rows(bodies), routes, prices={"input": 3.0, "cache_read": 0.3, "output": 15.0})
    assert losses(summary) == {"cache_partial"}
    assert gap(summary, "hoisting") > 0
    assert not codes(summary, "direct")
