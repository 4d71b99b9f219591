"""The address rule, as pure functions: nothing here is resolved or connected to."""

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.notify.addresses import admit_callback, may_reach
from tests.service.receiver import CALLBACK_SECRET

PRIVATE = """
    127.0.0.1 127.8.8.8 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.1.1
    100.64.0.1 192.0.0.100 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00::1 fec0::1 ff0e::1
    ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::
    2001:0:4136:e378:8000:63bf:3fff:fdd2
""".split()
PUBLIC = (
    "93.184.216.34 172.32.0.1 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822".split()
)


@pytest.mark.parametrize("address", PRIVATE)
def test_a_private_address_is_reached_only_under_a_listed_host(address):
    assert not may_reach("ci.example.com", [address], ["example.com", "other.example.com"])
    assert not may_reach("ci.example.com", [PUBLIC[0], address], [])
    assert may_reach("CI.example.com.", [address], ["ci.example.com"])


@pytest.mark.parametrize("address", PUBLIC)
def test_a_public_address_needs_no_listing(address):
    assert may_reach("ci.example.com", [address], [])


@pytest.mark.parametrize(
    "host", ["localhost", "a.LOCALHOST.", "10.0.0.1", "[::1]", "2130706433", "0x7f.1", "127.1"]
)
def test_what_the_url_alone_shows_is_refused_at_once(host):
    url = f"http://{host}:9/"
    with pytest.raises(KilnError, match="ONNXKILN_CALLBACK_HOSTS"):
        admit_callback(url, Settings(callback_secret=CALLBACK_SECRET))
    admit_callback(url, Settings(callback_secret=CALLBACK_SECRET, callback_hosts=host))


def test_without_a_secret_no_callback_is_admitted():
    with pytest.raises(KilnError, match="ONNXKILN_CALLBACK_SECRET"):
        admit_callback("https://ci.example.com/", Settings())
