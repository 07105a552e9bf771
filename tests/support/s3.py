"""SeaweedFS, a real S3 server, and a proxy that stands before it and misbehaves on request."""

import http.client
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.outside import program

SECRET = "s3cr3t-s3cr3t"


def uri(path, port):
    query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    return f"s3://key:{SECRET}@{path}?{query}"


class Server:
    """`files` is pyarrow's client, which shares no code with the product's."""

    def __init__(self, folder):
        with ExitStack() as stack:  # held together, so that all differ
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            ports = iter([listener.getsockname()[1] for listener in held])
        self.command = [program("weed"), "server", f"-dir={folder}", "-s3", "-s3.port.iceberg=0"]
        self.command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self.command += ["-master.volumeSizeLimitMB=64", "-volume.max=0"]
        for part in ("master", "volume", "filer", "s3"):
            self.port = next(ports)
            self.command += [f"-{part}.port={self.port}", f"-{part}.port.grpc={next(ports)}"]

    def uri(self, path):
        return uri(path, self.port)

    def start(self):
        from pyarrow import fs  # every test session loads this module

        environment = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": SECRET}
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(self.command, env=environment, stdout=quiet, stderr=quiet)
        self.files, _ = fs.FileSystem.from_uri(self.uri("bucket") + "&allow_bucket_creation=true")
        deadline = time.monotonic() + 120
        while True:
            try:
                self.files.create_dir("bucket")
                with self.files.open_output_stream("bucket/ready") as stream:
                    return stream.write(b"yes")
            except OSError:
                assert time.monotonic() < deadline and self.process.poll() is None
                time.sleep(0.3)

    def kill(self):
        self.process.kill()
        self.process.wait()


@dataclass
class Request:
    kind: str
    """S3's name for the operation."""
    key: str
    """For a listing, its prefix."""
    headers: dict
    size: int
    answered: int = 0


@dataclass(frozen=True)
class Refuse:
    """Answers in the server's place."""

    status: int = 403
    code: str = "AccessDenied"


@dataclass(frozen=True)
class Cut:
    """Hangs up: before the `request` is passed on, before the `answer`, or half way through it."""

    before: str


@dataclass(frozen=True)
class Delay:
    """Passes the request on late, even if the client has given up by then."""

    seconds: float


THROTTLE = Refuse(503, "SlowDown")


class Proxy(ThreadingHTTPServer):
    """`fault(request)` returns what to do to each request, or None to pass it on."""

    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.log, self.fault = server.port, [], lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def uri(self, path):
        return uri(path, self.server_port)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, http.client.HTTPException):  # either side may be gone
            super().handle()

    def relay(self):
        body = self._read_body()
        self.server.log.append(request := self._described(body))
        fault = self.server.fault(request)
        self.close_connection |= isinstance(fault, Cut)
        if isinstance(fault, Refuse):
            text = f"<Error><Code>{fault.code}</Code><Message>by the proxy</Message></Error>"
            text = b"" if self.command == "HEAD" else text.encode()
            self._answer(fault.status, {"Content-Length": len(text)}, text)
        elif fault != Cut("request"):
            time.sleep(fault.seconds if isinstance(fault, Delay) else 0)
            status, headers, data = self._ask_upstream(body)
            request.answered = len(data)
            if fault != Cut("answer"):
                self._answer(
                    status, headers, data[: len(data) // 2 if fault == Cut("end") else None]
                )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Transfer-Encoding"]
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _ask_upstream(self, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        try:
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            data, headers = answer.read(), dict(answer.getheaders())
        finally:
            upstream.close()
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(data)
        return answer.status, headers, data

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def _described(self, body):
        url = urlsplit(self.path)
        query, key = parse_qs(url.query, True), unquote(url.path).lstrip("/").partition("/")[2]
        part, copy = "uploadId" in query, "x-amz-copy-source" in self.headers
        kind = {
            "HEAD": "HeadObject" if key else "HeadBucket",
            "GET": "GetObject" if key else "ListObjects",
            "PUT": ("UploadPart" + "Copy" * copy)
            if part
            else "CopyObject"
            if copy
            else "PutObject",
            "POST": "CompleteMultipartUpload" if part else "CreateMultipartUpload",
            "DELETE": "AbortMultipartUpload" if part else "DeleteObject",
        }[self.command]
        return Request(kind, key or query.get("prefix", [""])[0], dict(self.headers), len(body))

    def log_message(self, *_):
        pass
