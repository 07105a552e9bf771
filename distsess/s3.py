"""An S3 bucket as whole-object operations that wait out an outage and raise `OSError`."""

import logging
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as CannotConnectError
from botocore.loaders import Loader, create_loader
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError, S3ValidationError

from distsess.errors import InputError, suggestion

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

OUTAGE_SECONDS = 60.0
"""How long a run tries each request again, counted from that request's first failure."""
BRIEF_SECONDS = 3.0
"""The same where a person waits for the answer, or nothing depends on it."""
STALL_SECONDS = 20.0
"""A connection on which nothing moves for this long has failed."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
PART_BYTES = 16 * 2**20
PARALLEL_PARTS = 8
_GAP_BYTES = 16 * 1024  # reading this much in vain costs less than another request
_TRIES = 5  # for a request that was answered, but whose bytes did not arrive
_ANSWERS = {404, 412, 416}  # no such object; it exists already; it is shorter than that
_LOST = CannotConnectError, HTTPClientError
# Those that pyarrow's S3 URIs may have. The last five change nothing here.
_OPTIONS = (
    "region",
    "scheme",
    "endpoint_override",
    "tls_ca_file_path",
    "tls_ca_dir_path",
    "tls_verify_certificates",
    "allow_bucket_creation",
    "allow_bucket_deletion",
    "allow_delayed_open",
    "check_directory_existence_before_creation",
    "smart_defaults",
)


@dataclass(frozen=True)
class Stat:
    size: int
    version: str
    age: float
    """Seconds since it was written, by the server's clock alone."""


class Bucket:
    """The bucket that `uri` points into. `key` is the rest of its path."""

    def __init__(self, uri: str, patient: bool = False) -> None:
        if not uri.startswith("s3://"):
            raise InputError(f"{uri}: give a local path or an s3:// URI")
        try:
            self._uri = urlsplit(uri)
        except ValueError as error:
            raise InputError(f"{uri}: {error}") from None
        self.name, self.key = (
            self._uri.netloc.rpartition("@")[2],
            unquote(self._uri.path).strip("/"),
        )
        if not self.name:
            raise InputError(f"{uri}: expected s3://BUCKET/PATH")
        self._options = dict(parse_qsl(self._uri.query))
        for option in self._options.keys() - _OPTIONS:
            raise InputError(f"{uri}: unknown option {option!r}; {suggestion(option, _OPTIONS)}")
        self._patient, self._may_write = patient, False

    def keys(self, prefix: str) -> list[str]:
        return [key for key, _, _ in self.objects(prefix)]

    def objects(self, prefix: str) -> list[tuple[str, int, str]]:
        """Each one's key, size and version."""
        pages = self._client.get_paginator("list_objects_v2")
        with _as_os_error():
            return [
                (each["Key"], each["Size"], _version(each))
                for page in pages.paginate(Bucket=self.name, Prefix=prefix)
                for each in page.get("Contents", ())
                if not each["Key"].endswith("/")  # some clients mark folders so
            ]

    def first_key(self, prefix: str) -> str | None:
        """Asks only about `prefix`, which is all that a role may be allowed."""
        with _as_os_error():
            page = self._client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1)
        return next((entry["Key"] for entry in page.get("Contents", ())), None)

    def is_down(self) -> bool:
        """A store that refuses a request is not: it has answered."""
        try:
            self._client.list_objects_v2(Bucket=self.name, Prefix=self.key, MaxKeys=1)
        except ClientError as error:
            return _may_pass(error.response["ResponseMetadata"]["HTTPStatusCode"])
        except (BotoCoreError, OSError) as error:
            return isinstance(error, _LOST)
        return False

    def stat(self, key: str) -> Stat:
        with _as_os_error():
            head = self._client.head_object(Bucket=self.name, Key=key)
        written, now = head["LastModified"], head["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - written).total_seconds() if now else 0.0
        return Stat(head["ContentLength"], _version(head), age)

    def read(self, key: str, span: range | None = None) -> bytes:
        part: Any = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        with _as_os_error():
            for _ in range(_TRIES):
                body = self._client.get_object(Bucket=self.name, Key=key, **part)["Body"]
                try:
                    return body.read()
                except (HTTPClientError, IncompleteReadError) as error:
                    cut_short = error
            raise cut_short

    def read_into(self, key: str, spans: Sequence[tuple[int, memoryview]]) -> bool:
        """Fills each buffer from its offset, in parallel ranges. False if the object is short."""

        def fetch(request: list[tuple[int, memoryview]]) -> bool:
            span = range(request[0][0], max(at + len(buffer) for at, buffer in request))
            if len(data := memoryview(self.read(key, span))) != len(span):
                return False
            for at, buffer in request:
                buffer[:] = data[at - span.start :][: len(buffer)]
            return True

        self._client  # noqa: B018  # made once, and not by each thread
        with suppress(_PastTheEndError), ThreadPoolExecutor(PARALLEL_PARTS) as threads:
            return all(threads.map(fetch, _requests(spans)))
        return False

    def download(self, key: str, path: Path) -> None:
        """In parallel ranges."""
        try:
            with path.open("wb") as file, _as_os_error():
                self._client.download_fileobj(self.name, key, file, Config=_transfers())
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def upload(self, path: Path, key: str) -> None:
        """In parallel parts, each with a checksum and retries of its own."""
        for _ in self._until_stored(key, path.stat().st_size):
            with _as_os_error(), _unless_completed():
                self._client.upload_file(str(path), self.name, key, Config=_transfers())

    def copy(self, key: str, new_key: str) -> None:
        """In parts, because S3 copies at most 5 GB in one request."""
        source: Any = {"Bucket": self.name, "Key": key}
        for _ in self._until_stored(new_key, self.stat(key).size):
            with _as_os_error(), _unless_completed():
                self._client.copy(source, self.name, new_key, Config=_transfers())

    def create(self, key: str, data: bytes) -> bool:
        """Writes `key` unless it exists. No other writer may offer the same `data`."""
        with suppress(FileExistsError), _as_os_error():
            self._client.put_object(Bucket=self.name, Key=key, Body=data, IfNoneMatch="*")
        # A refusal may answer the repeat of a request that had succeeded, so the content decides.
        return self.read(key) == data

    def delete(self, key: str) -> None:
        with _as_os_error():
            self._client.delete_object(Bucket=self.name, Key=key)

    def _until_stored(self, key: str, size: int) -> Iterator[None]:
        """Yields for each try at writing `key`, until the store itself says that it is whole."""
        for _ in range(_TRIES):
            yield
            with suppress(FileNotFoundError):
                if self.stat(key).size == size:
                    self._may_write = True
                    return
        raise OSError("the store accepted the upload, but does not hold it")

    @cached_property
    def _client(self) -> "S3Client":
        options, uri = self._options, self._uri
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        verifies = options.get("tls_verify_certificates", "true").lower() not in ("false", "0")
        authorities = options.get("tls_ca_file_path") or options.get("tls_ca_dir_path")
        with _as_os_error(ValueError):
            user, password = (part and unquote(part) for part in (uri.username, uri.password))
            core = botocore.session.Session()
            core.register_component("data_loader", _descriptions())
            session = boto3.Session(user, password, None, options.get("region"), core)
            config = Config(
                # Without credentials, a public bucket can still be read.
                signature_version="s3v4" if session.get_credentials() else botocore.UNSIGNED,
                retries={"total_max_attempts": 1},  # they go by time instead: see _pause
                connect_timeout=STALL_SECONDS / 4,
                read_timeout=STALL_SECONDS,
                max_pool_connections=2 * PARALLEL_PARTS,
            )
            client = session.client(
                "s3", endpoint_url=endpoint, verify=verifies and authorities, config=config
            )
        client.meta.events.register("needs-retry.s3", self._pause)
        client.meta.events.register("before-parameter-build.s3.UploadPartCopy", _trust_the_source)
        return client

    def _pause(
        self,
        response: Any,
        caught_exception: Exception | None,
        operation: Any,
        attempts: int,
        request_dict: dict[str, Any],
        **_: Any,
    ) -> Any:
        """botocore asks this after each request: the seconds until its next try, or None."""
        status, context = response and response[0].status_code, request_dict["context"]
        lost = isinstance(caught_exception, _LOST)
        if not lost and (not status or status < 400 or status in _ANSWERS):
            return None
        if status == 403 and operation.name in ("GetObject", "HeadObject"):
            self._refuse_if_missing(context["input_params"]["Key"])
        # Until a write has gone through, a refusal most likely means wrong credentials.
        passing = lost or _may_pass(status) or self._may_write
        patient = self._patient and passing and operation.name != "AbortMultipartUpload"
        failing = time.monotonic() - context.setdefault("first_failure", time.monotonic())
        if attempts > 1 and failing >= (OUTAGE_SECONDS if patient else BRIEF_SECONDS):
            return None
        if failing > BRIEF_SECONDS and context.setdefault("warned_at", attempts) == attempts:
            logging.getLogger("distsess").warning(
                "S3 fails %s (%s); trying again for up to %.0f s",
                operation.name,
                caught_exception or response[1].get("Error", {}).get("Code", status),
                OUTAGE_SECONDS,
            )
        # The global generator is the task's, and a draw from this thread would change the run.
        jitter = random.SystemRandom().uniform(0.5, 1)
        return min(FIRST_PAUSE * 2 ** min(attempts - 1, 16), LONGEST_PAUSE) * jitter

    def _refuse_if_missing(self, key: str) -> None:
        """To a role that may not list the whole bucket, S3 answers 403 in place of 404."""
        try:
            missing = self.first_key(key) != key
        except OSError:
            return
        if missing:
            raise FileNotFoundError(f"there is no object {key}")


class _PastTheEndError(OSError):
    pass


def _may_pass(status: int) -> bool:
    return status >= 500 or status in (408, 409, 429)


def _version(described: Any) -> str:
    return f"{described.get('ETag')} {described['LastModified'].replace(microsecond=0)}"


def _requests(spans: Sequence[tuple[int, memoryview]]) -> list[list[tuple[int, memoryview]]]:
    """Cuts long spans, and joins neighbours, so that each request is for about one part."""
    requests: list[list[tuple[int, memoryview]]] = []
    first = end = 0
    for start, whole in spans:
        for offset in range(0, len(whole), PART_BYTES):
            at, buffer = start + offset, whole[offset : offset + PART_BYTES]
            near = first <= at <= end + _GAP_BYTES and at + len(buffer) - first <= PART_BYTES
            if not (requests and near):
                requests.append([])
                first = at
            requests[-1].append((at, buffer))
            end = at + len(buffer)
    return requests


def _trust_the_source(params: dict[str, Any], **_: Any) -> None:
    """What we copy never changes, and SeaweedFS fails this check for a source sent in parts."""
    params.pop("CopySourceIfMatch", None)


@cache
def _descriptions() -> Loader:
    """Shared, because each client would otherwise parse S3's whole API again."""
    return create_loader()


def _transfers() -> TransferConfig:
    return TransferConfig(
        multipart_threshold=PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_concurrency=PARALLEL_PARTS,
        num_download_attempts=_TRIES,
        preferred_transfer_client="classic",  # the other has retries of its own
    )


def _refusal(error: BaseException) -> tuple[str, str]:
    """S3's code and message, also from inside boto3's own exception."""
    cause = error if isinstance(error, ClientError) else error.__context__
    details = cause.response.get("Error", {}) if isinstance(cause, ClientError) else {}
    return details.get("Code", ""), details.get("Message", "")


@contextmanager
def _unless_completed() -> Iterator[None]:
    """If the answer to an upload's last request is lost, its repeat finds no such upload."""
    try:
        yield
    except (ClientError, Boto3Error) as error:
        if _refusal(error)[0] != "NoSuchUpload":
            raise


@contextmanager
def _as_os_error(*more: type[Exception]) -> Iterator[None]:
    kinds = {
        "404": FileNotFoundError,
        "NoSuchKey": FileNotFoundError,
        "403": PermissionError,
        "InvalidRange": _PastTheEndError,
        "PreconditionFailed": FileExistsError,
    }
    transfers = (Boto3Error, RetriesExceededError, S3DownloadFailedError, S3ValidationError)
    failures: tuple[type[Exception], ...] = (ClientError, BotoCoreError, *transfers, *more)
    try:
        yield
    except failures as error:
        code, message = _refusal(error)
        raise kinds.get(code, OSError)(f"{code}: {message}" if code else str(error)) from None
