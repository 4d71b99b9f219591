import socket

import pytest

from onnxkiln.api.listener import require_guarded
from onnxkiln_workers.contract.errors import KilnError
from tests.service.processes import assert_refused, onnxkiln


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_an_address_beyond_loopback_needs_keys_or_consent(address):
    require_guarded(address, may_be_public=True)
    with pytest.raises(KilnError, match="ONNXKILN_API_KEYS"):
        require_guarded(address, may_be_public=False)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2", "::1"])
def test_loopback_needs_neither(address):
    assert require_guarded(address, may_be_public=False) is None


def test_serve_refuses_every_interface_without_keys_before_it_touches_anything(tmp_path):
    result = onnxkiln("serve", "--host=0.0.0.0", "--port=0", ONNXKILN_HOME=tmp_path / "home")
    assert_refused(result, 2, "invalid_setting")
    assert list(tmp_path.iterdir()) == []


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = onnxkiln("serve", "--port", taken.getsockname()[1], ONNXKILN_HOME=tmp_path)
    assert_refused(result, 2, "cannot_listen")
