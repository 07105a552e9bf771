"""Runs a command on a Ray cluster through its Jobs API, and follows its log."""

import asyncio
import http.client
import logging
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from distsess.errors import InputError, RunError

CONNECT_SECONDS = 10


@dataclass
class SubmittedJob:
    client: JobSubmissionClient
    id: str
    verbose: bool = False
    characters_shown: int = 0

    def follow(self, show: Callable[[str], None]) -> int | None:
        """Shows the log until the job ends. Gives its exit status, or None if it was stopped."""

        async def tail() -> None:
            received = 0  # each connection starts at the top of the log
            async for lines in self.client.tail_job_logs(self.id):
                show(lines[max(0, self.characters_shown - received) :])
                received += len(lines)
                self.characters_shown = max(self.characters_shown, received)

        with self._connected(), _quiet():
            asyncio.run(tail())
            info = self.client.get_job_info(self.id)
            if not info.status.is_terminal():
                raise ConnectionError
        if info.status == JobStatus.STOPPED:
            return None
        if info.driver_exit_code is None:
            raise RunError(f"job {self.id} failed: {self._cause(info.message or '')}")
        return int(info.driver_exit_code)

    def _cause(self, message: str) -> str:
        """Ray buries pip's words in a traceback. Its last warning tells why an index failed."""
        errors = re.findall(r"^\s*ERROR: (.*)", message, re.MULTILINE)
        warnings = re.findall(r"^\s*WARNING: (.*)", message, re.MULTILINE)
        if self.verbose or not errors:
            return message
        said = ". ".join(line.rstrip(".") for line in [*warnings[-1:], *dict.fromkeys(errors)])
        return f"--pip: {said}. --verbose shows more"

    def stop(self) -> None:
        with self._connected():
            self.client.stop_job(self.id)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, aiohttp.ClientError):
            address = self.client.get_address()
            raise RunError(
                f"lost the connection to {address}, where the job may still be running; "
                f"see `ray job logs --follow --address {address} {self.id}`"
            ) from None


def submit(
    address: str, job_id: str, entrypoint: str, runtime: Mapping[str, Any], verbose: bool = False
) -> SubmittedJob:
    """`runtime` is Ray's runtime environment."""
    url = _dashboard_url(address)
    _check_that_ray_answers(url)
    # Ray's client lets these two override the address that it is given.
    for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(variable, None)
    try:
        client = JobSubmissionClient(url)
        with nullcontext() if verbose else _quiet():
            client.submit_job(entrypoint=entrypoint, submission_id=job_id, runtime_env={**runtime})
    except AuthenticationError:
        raise InputError(
            f"{url}: the token is missing or wrong. Put the cluster's token in RAY_AUTH_TOKEN, "
            "or set RAY_AUTH_MODE=disabled if the cluster has none"
        ) from None
    except (OSError, RuntimeError) as error:
        raise RunError(f"{url} did not take the job: {error}") from None
    return SubmittedJob(client, job_id, verbose)


def _dashboard_url(address: str) -> str:
    url = (address if "://" in address else f"http://{address}").rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in url or "?" in url:
        raise InputError(
            "--address: expected the URL of Ray's dashboard, such as http://head:8265, with no "
            "password or query; the token goes in RAY_AUTH_TOKEN"
        )
    return url


def _check_that_ray_answers(url: str) -> None:
    """Ray's client has no time limit, and asks for a token before it looks at the address."""
    hint = "--address takes the URL of Ray's dashboard, usually on port 8265"
    try:
        with urllib.request.urlopen(f"{url}/api/version", timeout=CONNECT_SECONDS) as answer:
            is_ray = b"ray_version" in answer.read(4096)
    except urllib.error.HTTPError as error:
        is_ray = error.code in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN)
    except http.client.HTTPException:
        is_ray = False
    except OSError as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        raise InputError(f"cannot reach {url}: {reason}; {hint}") from None
    if not is_ray:
        raise InputError(f"{url} answers, but not as Ray's Jobs API; {hint}")


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray's client logs each step, and logs its errors as well as raising them."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
