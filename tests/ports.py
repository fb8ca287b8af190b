"""Ports for servers that must be told theirs before they start."""

import atexit
import socket


def reserved_port():
    """A loopback port that a server may listen on, and that the system gives to nobody else while the tests run.

    One that was only found free can be handed to a parallel test before its server starts.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
