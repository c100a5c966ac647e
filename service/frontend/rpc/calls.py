"""Two ways to end a gRPC call early: with a status, or with its connection."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

import grpc

from service.errors import ApiError, Unavailable

Context = grpc.aio.ServicerContext[bytes, bytes]

_LONGEST_DETAILS = 2000
"""Clients drop a status whose text is over 8 KiB once escaped."""


async def abort(context: Context, error: ApiError) -> NoReturn:
    trailers = (("retry-after", str(error.retry_after)),) if isinstance(error, Unavailable) else ()
    details = error.message.encode()[:_LONGEST_DETAILS].decode(errors="ignore")
    try:
        await context.abort(grpc.StatusCode[error.grpc_code], details, trailers)
    except grpc.aio.InternalError:  # The client has gone.
        raise asyncio.CancelledError from None


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for gRPC's logger, which prints a traceback whenever a client leaves while its answer is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def disconnect(context: Context) -> None:
    """Close the connection of a client that does not read, which frees the answer that is on its way.

    A status would wait behind that answer, and `grpc.aio` has no way to cancel a call or to reach its socket.
    """
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError, ValueError):
            if entry.is_socket():
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    peer = connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername()
                    if peer and peer[1] == int(port) and _plain(peer[0]) == _plain(host.strip("[]")):
                        connection.shutdown(socket.SHUT_RDWR)


def _plain(host: str) -> object:
    """A socket that takes both families sees an IPv4 address inside an IPv6 one."""
    address = ip_address(host.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
