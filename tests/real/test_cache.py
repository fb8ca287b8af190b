"""Cache delivery through real gateways, to the sandbox provider and to a real model."""

import secrets

from cache_runs import codes, rows, settings
from msgspec.structs import replace

from capkit import send
from capkit.calls import Row
from capkit.config import Replay, Route
from capkit.cost.study import study
from capkit.sandbox import serve_provider


def replayed(sample, folder, **routes):
    config = replace(settings(calls_per_day=288), routes=routes, replay=Replay(concurrency=1))
    run = send(sample, config, folder / "run")
    assert not [call.error for call in run.calls if call.error]
    return study(run, config)


def test_portkey_chat_never_passes_a_one_hour_marker_as_fine(portkey, tmp_path):
    with serve_provider(pace=0) as provider:
        headers = portkey.headers(provider.url)
        found = replayed(
            rows(8, prefix=3000, ttl="1h"),
            tmp_path,
            direct=Route("messages", provider.url),
            chat=Route("chat", f"{portkey.url}/v1", headers=headers),
            messages=Route("messages", portkey.url, headers=headers),
        )
    assert ("cache_ttl_unverified", "review") in codes(found, "chat")
    assert found.routes["chat"]["monthly_gap_usd_range"][1] > 20  # what a downgrade would cost at this traffic
    assert not codes(found, "messages")


def test_litellm_keeps_the_cache_and_charges_what_we_work_out(litellm, upstream_port, tmp_path):
    with serve_provider(port=upstream_port, pace=0) as provider:
        found = replayed(
            rows(8, prefix=3000, ttl="1h"),
            tmp_path,
            direct=Route("messages", provider.url),
            chat=Route("chat", f"{litellm.url}/v1", key_env=litellm.key_env, model="claude"),
        )
    assert all(call.charged_usd for call in found.calls["chat"])
    assert not found.findings
    assert found.routes["chat"]["monthly_gap_usd"] == 0


def test_portkey_hoisting_a_late_system_message_is_a_loss_on_a_real_model(portkey, llama, tmp_path):
    history = [{"role": "system", "content": f"Be brief. {secrets.token_hex(4)}"}]
    for turn in range(4):
        history.append({"role": "user", "content": f"Note {turn}: " + "the parcel left the depot at dawn. " * 9})
        history.append({"role": "assistant", "content": "Noted."})
    sample = []
    for number in range(5):
        ending = [{"role": "system", "content": f"{number} minutes are left."}, {"role": "user", "content": "When?"}]
        sample.append(Row(str(number), "chat", {"model": llama.model, "max_tokens": 2, "messages": history + ending}))
    found = replayed(
        sample,
        tmp_path,
        direct=Route("chat", f"{llama.url}/v1"),
        hoisting=Route("chat", f"{portkey.url}/v1", headers=portkey.headers(llama.url)),
    )
    assert {code for code, severity in codes(found) if severity == "loss"} == {"cache_partial"}
    assert found.routes["hoisting"]["monthly_gap_usd"] > 0
    assert not codes(found, "direct")
