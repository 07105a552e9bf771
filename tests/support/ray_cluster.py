"""Real Ray nodes, each on a "machine" of its own: network, process, mount and host namespaces.

The machines share one switch that leads nowhere else, so nothing on them can reach the outside.
They end with the test process, because each one lives only while its standard input is open.
"""

import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from distsess.deploy import ray_settings
from tests.support.waiting import wait_until

SUBNET = "10.61.0"
MOST_MACHINES = 20
WORKER_SETTINGS = ray_settings.for_worker(ray_settings.GRACE_SECONDS)

# With multi-node off, no Ray process asks for the route to a public address to learn its own.
# Only `ray start` has to believe otherwise, and it is told the answer.
_RAY_START = """
import sys
from unittest import mock
from ray.scripts.scripts import cli
with (
    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    mock.patch("ray._private.services.node_ip_address_from_perspective", return_value=sys.argv[1]),
):
    cli(["start", "--block", f"--node-ip-address={sys.argv[1]}", *sys.argv[2:]])
"""
_DROP_EVERYTHING = """
table inet cut {
    chain in { type filter hook input priority 0; iifname eth0 drop; }
    chain out { type filter hook output priority 0; oifname eth0 drop; }
}
"""


class _Namespaces:
    def __init__(self):
        self._holder = subprocess.Popen(
            "unshare --net --uts --pid --fork --kill-child --mount-proc bash -c 'echo; read'",
            shell=True,
            executable="bash",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def inside(self, command, cwd="/"):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]
        return [*enter, "env", f"--chdir={cwd}", *map(str, command)]

    def shell(self, script):
        subprocess.run(self.inside(["bash", "-ec", script]), check=True)

    def power_off(self):
        """The kernel kills everything in a process namespace when its first process ends."""
        if self._holder.returncode is None:
            self._holder.communicate()


class Machine(_Namespaces):
    def __init__(self, cluster, number):
        super().__init__()
        self.cluster, self.address = cluster, f"{SUBNET}.{number}"
        self.name = f"machine-{number}"
        self.disk = cluster.root / self.name
        """What this machine alone sees as `cluster.local`."""
        self.disk.mkdir()
        # Without this file a head asks the cloud metadata addresses which provider it is on.
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        switch, port = cluster.switch.pid, f"port{number}"
        link = f"ip link add eth0 netns {self.pid} type veth peer name {port} netns {switch}"
        subprocess.run(["nsenter", f"--target={switch}", "--net", *link.split()], check=True)
        cluster.switch.shell(f"ip link set {port} master switch up")
        self.shell(f"""
            echo {self.name} > /proc/sys/kernel/hostname
            ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up
            mount --bind {cluster.root}/hosts /etc/hosts
            mount --bind {cluster.root}/resolv.conf /etc/resolv.conf
            mount --bind {self.disk} {cluster.local}
            mount -t tmpfs tmpfs /dev/shm
        """)

    def start(self, *command, cwd="/", env=(), **options):
        environment = {**self.cluster.environment, **dict(env)}
        return subprocess.Popen(self.inside(command, cwd), env=environment, text=True, **options)

    def run(self, *command, timeout=240, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        out, err = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def start_ray(self, *arguments, cwd="/", env=()):
        log = self.disk / "ray-start.log"
        small = ["--object-store-memory=80000000", "--disable-usage-stats"]
        with log.open("w") as file:
            self.ray = self.start(
                *[self.cluster.python, "-u", "-c", _RAY_START, self.address, *small, *arguments],
                cwd=cwd,
                env=env,
                stdout=file,
                stderr=file,
            )

        def started():
            assert self.ray.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        wait_until(started, "ray start")
        return self

    def workers(self):
        """Ray Train's processes here."""
        found = set()
        for process in psutil.Process(self.ray.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                    found.add(process)
        return found

    def cut_off(self):
        self.shell(f"nft -f - <<<'{_DROP_EVERYTHING}'")

    def drain(self):
        send_signal(self.ray, signal.SIGTERM)


def send_signal(process, number):
    """Signals the command that `Machine.start` ran, rather than the nsenter around it."""
    psutil.Process(process.pid).children()[0].send_signal(number)


class Cluster:
    """A context manager that skips the test where namespaces cannot be made."""

    def __enter__(self):
        for name in ("ip", "nft", "unshare", "nsenter"):
            if not shutil.which(name):
                pytest.skip(f"needs the program {name} to put Ray nodes in network namespaces")
        probe = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]
        if os.geteuid() != 0 or subprocess.run(probe, capture_output=True).returncode != 0:
            pytest.skip("needs root, and the right to make network namespaces")
        self.root = Path(tempfile.mkdtemp(prefix="ds"))  # short, because it holds Unix sockets
        self.local = self.root / "l"
        """A folder with other contents on each machine. Every other path is shared."""
        self.local.mkdir()
        hosts = [f"{SUBNET}.{n} machine-{n}\n" for n in range(1, MOST_MACHINES + 1)]
        (self.root / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        (self.root / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        inherited.pop("GLOO_SOCKET_IFNAME", None)  # it names an interface of the real machine
        self.environment = {
            **inherited,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.local),
            "DISTSESS_CACHE": str(self.local / "cache"),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.local),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # at Ray's 15, tests beside these would starve them
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # it reports once even when off
        }
        self.machines, self.python = [], sys.executable
        self.switch = _Namespaces()
        self.switch.shell("ip link add switch type bridge; ip link set switch up")
        return self

    def __exit__(self, *_):
        for namespaces in [*self.machines, self.switch]:
            namespaces.power_off()
        shutil.rmtree(self.root)

    def use_thin_environment(self):
        """For a job's packages Ray copies the one that it runs in, and ours takes gigabytes."""
        venv.create(thin := self.root / "venv", symlinks=True)
        lines = [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]
        (next(thin.glob("lib/*/site-packages")) / "ours.pth").write_text("\n".join(lines))
        self.python = thin / "bin/python"

    def machine(self):
        self.machines.append(Machine(self, len(self.machines) + 1))
        return self.machines[-1]

    def start_head(self, *arguments, env=ray_settings.HEAD, cwd="/"):
        self.head = self.machine()
        self.address = f"{self.head.address}:6379"
        self.dashboard = f"http://{self.head.address}:8265"
        listen = ["--head", "--port=6379", f"--dashboard-host={self.head.address}"]
        return self.head.start_ray(*listen, *arguments, env=env, cwd=cwd)

    def start_worker(self, *arguments, env=WORKER_SETTINGS):
        return self.machine().start_ray(f"--address={self.address}", *arguments, env=env)
