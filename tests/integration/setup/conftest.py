import socket

import pytest

from support.workstation import Workstation


@pytest.fixture
def workstation(tmp_path, monkeypatch):
    with Workstation(tmp_path / "workstation", monkeypatch) as workstation:
        yield workstation


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
