"""What this process has put on the network, by the kernel's count. Linux only."""

import os
import socket
import struct

import psutil

from distsess.engine import chutes

_BYTES_SENT_AT = 200
"""Of `tcpi_bytes_sent` in `struct tcp_info`. `tcpi_bytes_retrans` follows."""


def bytes_sent():
    """Over the TCP connections that are open now, less what a busy machine made TCP repeat."""
    total = 0
    for found in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(found.fd)) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
        sent, repeated = struct.unpack_from("QQ", info, _BYTES_SENT_AT)
        total += sent - repeated
    return total


def pretend_to_be_remote():
    """Before this process joins a group, with which it will then share no memory."""
    chutes.machine = os.getpid
