"""Serve TensorZero's embedded gateway, which takes a free port on 127.0.0.1, and write its address to a file."""

import signal
from pathlib import Path

from tensorzero.tensorzero import _start_http_gateway

gateway = _start_http_gateway(
    config_file="config.toml", clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
Path("url.part").write_text(gateway.base_url, encoding="utf-8")
Path("url.part").rename("url")
signal.pause()
