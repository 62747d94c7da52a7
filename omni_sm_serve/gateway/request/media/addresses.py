"""Decides which addresses a caller's URL may lead to, so that no caller reaches the network around the endpoint."""

import asyncio
import ipaddress
import socket

# These carry an IPv4 address in their last 32 bits, which is where a NAT64 gateway connects.
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Python calls these global in some of its releases.
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "64:ff9b:1::/48", "2002::/16", "fec0::/10")))


async def resolve(host: str) -> list[str]:
    """Returns the host's addresses, or none if it is unknown."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = ipaddress.IPv4Address(address.packed[-4:])
    is_special = address.is_multicast or address.is_reserved or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not is_special
