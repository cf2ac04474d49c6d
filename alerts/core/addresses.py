"""Which addresses an alert may be sent to."""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

# These carry an IPv4 address in their last 32 bits: NAT64, and the mapped and compatible forms.
_EMBEDDING = tuple(map(ip_network, ("64:ff9b::/96", "::ffff:0:0/96", "::/96")))


def is_permitted(host: str, address: str, allowed: str) -> bool:
    """Whether `host`, which resolved to `address`, is public or among the comma-separated list."""
    target = ip_address(address.partition("%")[0])
    inner = _embedded(target)
    if _is_public(inner or target):
        return True
    for entry in filter(None, (part.strip().lower() for part in allowed.split(","))):
        if entry.rstrip(".") == host.lower().rstrip("."):
            return True
        with suppress(ValueError):  # a host name, and not this one
            network = ip_network(entry.strip("[]"), strict=False)
            if target in network or (inner is not None and inner in network):
                return True
    return False


def _embedded(address: IPv4Address | IPv6Address) -> IPv4Address | None:
    if isinstance(address, IPv4Address):
        return None
    if any(address in network for network in _EMBEDDING):
        return IPv4Address(int(address) & 0xFFFF_FFFF)
    return address.sixtofour


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_multicast or address.is_reserved or site_local)
