"""A real `mlflow server` on loopback, and a relay in front of it that can misbehave."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.support.outside import free_port


@contextmanager
def mlflow_server(folder):
    """Yields the port."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/server.db"]
    command += [f"--artifacts-destination={folder}/artifacts"]
    environment = os.environ | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    log = folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output, process_group=0
        )
    try:
        while not _healthy(port):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _healthy(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


class Relay:
    """Passes bytes to a port. Set `mode` at any time.

    "down" drops connections, "slow" delays each answer by two seconds, and "hung" holds requests
    back until the mode changes, so they may arrive after their sender has given up.
    """

    def __init__(self, port):
        self.mode = "up"
        self.connections, self.requests = 0, b""
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.uri = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.mode = "down"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        asked = threading.Event()
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            threading.Thread(target=self._answer, args=(server, client, asked), daemon=True).start()
            while (data := client.recv(1 << 16)) and self.mode != "down":
                while self.mode == "hung":
                    time.sleep(0.05)
                self.requests += data
                asked.set()
                server.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client, asked):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                if asked.is_set() and self.mode == "slow":
                    time.sleep(2)
                asked.clear()
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
