"""A real SLURM: a controller and two nodes, each with a network, a name and a /tmp of its own."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from live import eventually
from stack import PATH, ROOT, own_network

NODES = {"node1": "10.77.0.11", "node2": "10.77.0.12"}
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=login(10.77.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=20
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeAddr=10.77.0.11 CPUs=8 Gres=gpu:2
NodeName=node2 NodeAddr=10.77.0.12 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def lacking():
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
    missing = [program for program in programs if not shutil.which(program, path=PATH)]
    return ", ".join(missing + ["root"] * bool(os.geteuid()))


class Slurm:
    def __init__(self):
        with contextlib.ExitStack() as cleanup:
            self._cleanup = cleanup
            shared = tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True)
            self.folder = folder = Path(cleanup.enter_context(shared))
            self.env = {"PATH": PATH, "HOME": str(folder), "SLURM_CONF": f"{folder}/slurm.conf"}
            (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
            (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
            names = {"localhost": "127.0.0.1", "login": "10.77.0.1", **NODES}
            (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in names.items()))
            (folder / "munge.key").write_bytes(os.urandom(64))
            cleanup.enter_context(own_network())
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
            self._start("login", f"munged -Ff --socket={folder}/munge.socket {' '.join(files)}")
            eventually((folder / "munge.socket").exists)
            self.login = self._start("login", "slurmctld -D")
            self.nodes = {name: self._start(name, "slurmd -D") for name in NODES}
            eventually(lambda: self.run("sinfo", "-hNo%t", check=False).split() == ["idle"] * 2)
            self._mount_points = set(folder.glob("tmp-*/*"))
            self._cleanup = cleanup.pop_all()

    def _own_tmp(self, host):
        """Return the commands that replace /tmp, but for a checkout or a Python that lies there."""
        own, mounts = self.folder / f"tmp-{host}", []
        own.mkdir()
        for path in (Path(each).resolve() for each in (ROOT, sys.prefix, sys.base_prefix)):
            if path.is_relative_to("/tmp"):
                target = own / path.relative_to("/tmp")
                target.mkdir(parents=True, exist_ok=True)
                mounts.append(shlex.join(["mount", "--bind", str(path), str(target)]))
        return "; ".join([*mounts, f"mount --rbind {own} /tmp"])

    def _start(self, host, program):
        """Its processes have ids of their own too, so they all end with it."""
        setup = f"hostname {host}; mount --bind {self.folder}/hosts /etc/hosts"
        unshare = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
        if address := NODES.get(host):
            unshare.append("--net")
            setup += f"; {self._own_tmp(host)}; echo; read cable"
            setup += (
                f"; ip link set lo up; ip link set eth0 up; ip address add {address}/24 dev eth0"
            )
        log = self.folder / f"{host}.log"
        process = subprocess.Popen(
            [*unshare, "sh", "-ec", f"{setup}; {program} >> {log} 2>&1; true"],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._cleanup.callback(process.communicate)
        self._cleanup.callback(process.kill)
        if address:
            process.stdout.readline()
            cable = f"link add {host} master hub up type veth peer eth0 netns {process.pid}"
            subprocess.run(["ip", *cable.split()], env=self.env, check=True)
            os.write(process.stdin.fileno(), b"\n")
        return process

    def run(self, *command, cwd=None, check=True, **variables):
        """Run a command on the login node."""
        entering = ["nsenter", "-t", str(self.login.pid), "-u"]
        done = subprocess.run(
            [*entering, *map(str, command)],
            env=self.env | variables,
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def state(self, job):
        return self.run("squeue", "-ho%T", "-tall", f"-j{job}").strip()

    def temporary_files(self):
        return sorted(set(self.folder.glob("tmp-*/rungway*")) - self._mount_points)

    def close(self):
        for log in [*self.folder.glob("*/slurm-*.out"), *self.folder.glob("*/.rungway/*/*.log")]:
            print(log, log.read_text()[-3000:], sep="\n")  # pytest shows this if the test failed.
        self._cleanup.close()
