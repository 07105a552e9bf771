import pytest

from tests.support.mlflow_server import Relay, mlflow_server


@pytest.fixture(scope="session")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow-server")


@pytest.fixture(scope="session")
def server_port(server_folder):
    with mlflow_server(server_folder) as port:
        yield port


@pytest.fixture
def relay(server_port):
    relay = Relay(server_port)
    yield relay
    relay.close()
