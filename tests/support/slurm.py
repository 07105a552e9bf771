"""A real Slurm on two of a `Cluster`'s machines, with no authentication and no control groups."""

import shutil
import subprocess

import pytest

from tests.support.waiting import wait_until

_SETTINGS = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillOnBadExit=1
StateSaveLocation={local}
SlurmdSpoolDir={local}
SlurmctldPidFile={local}/slurmctld.pid
SlurmdPidFile={local}/slurmd.pid
NodeName=machine-[{numbers}] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, cluster, machines):
        if not shutil.which("slurmctld"):
            pytest.skip("needs Debian's packages slurmctld, slurmd and slurm-client")
        self.login, settings = machines[0], cluster.root / "slurm.conf"
        numbers = ",".join(machine.name.removeprefix("machine-") for machine in machines)
        settings.write_text(
            _SETTINGS.format(controller=self.login.name, local=cluster.local, numbers=numbers)
        )
        (cluster.root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or it would look
        self._env = {"SLURM_CONF": str(settings)}
        for machine, daemon in [(self.login, "slurmctld"), *((m, "slurmd") for m in machines)]:
            machine.shell("mount -t tmpfs tmpfs /sys/fs/cgroup")  # hides the real machine's
            with (machine.disk / f"{daemon}.log").open("w") as log:
                machine.start(daemon, "-D", env=self._env, stdout=log, stderr=subprocess.STDOUT)

        def states():
            return self.run("sinfo", "--noheader", "--Node", "--format=%t").stdout.split()

        wait_until(lambda: states() == ["idle"] * len(machines), "Slurm's nodes", 60)

    def run(self, *command, **options):
        return self.login.run(*command, env=self._env, **options)

    def start(self, *command, **options):
        return self.login.start(*command, env=self._env, stderr=subprocess.PIPE, **options)

    def job(self, number):
        """Its fields, such as JobState and Restarts."""
        words = self.run("scontrol", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)
