import pytest

from tests.support.s3 import Proxy, Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def proxy(server):
    yield (proxy := Proxy(server))
    proxy.close()
