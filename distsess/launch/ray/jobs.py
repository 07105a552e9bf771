"""Runs a command on a Ray cluster through its Jobs API, in a copy of the current folder."""

import asyncio
import http.client
import logging
import os
import sysconfig
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from ray._private import ray_constants
from ray._private.runtime_env import packaging
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from distsess.errors import InputError, RunError

CONNECT_SECONDS = 10
_NEVER_SHIPPED = [".env*", "*.env"]  # on top of Ray's own list; they are where people keep keys


@dataclass
class SubmittedJob:
    client: JobSubmissionClient
    id: str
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
            raise RunError(f"job {self.id} failed: {info.message}")
        return int(info.driver_exit_code)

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
    address: str, name: str, entrypoint: str, environment: Mapping[str, str]
) -> SubmittedJob:
    url = _dashboard_url(address)
    _check_size(Path.cwd())
    _check_that_ray_answers(url)
    # Ray's client lets these two override the address that it is given.
    for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(variable, None)
    # A Ray that was started from this environment without activating it lacks it on its PATH.
    path = f"${{PATH}}:{sysconfig.get_path('scripts')}"
    runtime = {
        "working_dir": str(Path.cwd()),
        "excludes": _NEVER_SHIPPED,
        "env_vars": {**environment, "PATH": path},
    }
    try:
        client = JobSubmissionClient(url)
        job_id = f"{name}-{os.urandom(3).hex()}"
        with _quiet():
            client.submit_job(entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime)
    except AuthenticationError:
        raise InputError(
            f"{url}: the token is missing or wrong. Put the cluster's token in RAY_AUTH_TOKEN, "
            "or set RAY_AUTH_MODE=disabled if the cluster has none"
        ) from None
    except (OSError, RuntimeError) as error:
        raise RunError(f"{url} did not take the job: {error}") from None
    return SubmittedJob(client, job_id)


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


def _check_size(folder: Path) -> None:
    """Ray would hash, zip and send a whole data set before finding it too large."""
    sizes: Counter[str] = Counter()
    limit = ray_constants.DASHBOARD_CLIENT_MAX_SIZE

    def add(path: Path) -> None:
        if path.is_file():
            sizes[path.relative_to(folder).parts[0]] += path.stat().st_size
        if sizes.total() > limit:
            raise InputError(
                f"the current folder is sent with the job, and holds more than the limit of "
                f"{limit // 2**20} MiB. Name large things such as {sizes.most_common(1)[0][0]!r} "
                "in a .rayignore file, and read data from storage that the nodes share"
            )

    excluded = [*ray_constants.get_runtime_env_default_excludes(), *_NEVER_SHIPPED]
    use_gitignore = os.environ.get(ray_constants.RAY_RUNTIME_ENV_IGNORE_GITIGNORE) != "1"
    try:
        with _quiet():
            skip = [packaging._get_excludes(folder, excluded)]
            packaging._dir_travel(folder, skip, add, use_gitignore)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be sent: {error.strerror}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray's client logs each step, and logs its errors as well as raising them."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
