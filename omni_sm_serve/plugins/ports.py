"""Keeps the port on which the engine's workers meet on loopback. torch would listen on every interface."""

import socket
from collections.abc import Callable
from typing import Any

from torch.distributed import TCPStore

_LOOPBACK = "127.0.0.1"
# The ports on which this process hosts a store. torch shares one server among all stores of a port.
_hosted: dict[int, Any] = {}


def meet_on_loopback(
    create: Callable[..., Any], hostname: str, port: int, rank: int, world_size: int, timeout: Any, *more: Any
) -> Any:
    if hostname not in ("localhost", _LOOPBACK):  # the workers are on several hosts
        return create(hostname, port, rank, world_size, timeout, *more)
    if rank == 0 and port not in _hosted:
        listener = socket.create_server((_LOOPBACK, port)).detach()
        options = {"multi_tenant": True, "wait_for_workers": False, "master_listen_fd": listener}
        _hosted[port] = TCPStore(_LOOPBACK, port, None, True, timeout, **options)
    return create(_LOOPBACK, port, rank, world_size, timeout, *more)
