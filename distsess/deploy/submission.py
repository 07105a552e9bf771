"""Makes a Ray job of a configuration, the current folder, variables and packages."""

import os
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distsess.config.keys import Config
from distsess.deploy import ray_settings
from distsess.deploy.archive import write_archive
from distsess.deploy.entrypoint import entrypoint
from distsess.deploy.names import job_name
from distsess.deploy.requirements import Packages
from distsess.deploy.variables import job_variables
from distsess.provenance import variables_for_job

if TYPE_CHECKING:
    from distsess.launch.ray.jobs import SubmittedJob


def send_job(
    config: Config, address: str, env: Iterable[str], pip: Iterable[str], verbose: bool
) -> "SubmittedJob":
    packages, job_id = Packages(pip), f"{job_name(config.run_dir)}-{os.urandom(3).hex()}"
    variables = ray_settings.STOP | variables_for_job(job_id) | job_variables(env)
    runtime: dict[str, Any] = {"env_vars": variables}
    if packages.for_ray:
        # The `distsess` script would start the node's own Python, which lacks the packages.
        runtime["pip"], program = packages.for_ray, "python -P -m distsess"
    else:
        # A Ray that was started from this environment without activating it lacks it on its PATH.
        variables["PATH"] = f"{variables.get('PATH', '${PATH}')}:{sysconfig.get_path('scripts')}"
        program = "distsess"
    command = entrypoint(config, f"{program} train /dev/stdin" + " --verbose" * verbose)
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(archive := Path(scratch, "job.zip"), packages.files, packages.texts)

        from distsess.launch.ray import jobs  # slow, so after all that can be refused

        runtime["working_dir"] = str(archive)
        return jobs.submit(address, job_id, command, runtime, verbose)
