"""The rule alone: nothing here opens a socket."""

import pytest

from alerts.core.addresses import is_permitted


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.0.7", "100.64.0.1"),
        *("0.0.0.0", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%eth0", "fd00::1"),
        *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_what_is_not_public_is_refused(address):
    assert not is_permitted("hooks.example", address, "")


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"])
def test_public_addresses_need_no_listing(address):
    assert is_permitted("hooks.example", address, "")


@pytest.mark.parametrize(
    ("allowed", "address", "permitted"),
    [
        ("other, Chat.Internal.", "10.0.0.9", True),
        ("10.0.0.0/24", "10.0.0.9", True),
        ("10.0.0.0/24", "::ffff:10.0.0.9", True),
        ("10.0.0.9", "10.0.0.9", True),
        ("::1", "::1", True),
        ("10.0.0.0/24", "10.0.1.9", False),
        ("internal, , nonsense/99", "10.0.0.9", False),
    ],
)
def test_the_list_takes_hosts_addresses_and_networks(allowed, address, permitted):
    assert is_permitted("chat.internal", address, allowed) == permitted
