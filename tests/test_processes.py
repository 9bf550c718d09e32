import os
import subprocess
import sys

from live import eventually, is_alive

from rungway.common.processes import ProcessTree

# One child ignores SIGTERM, one leaves the group, and one forgets its environment.
FAMILY = """
import subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
children = [
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"]),
    subprocess.Popen(sleep, start_new_session=True),
    subprocess.Popen(["/bin/sleep", "300"], env={}),
]
print(*(child.pid for child in children), flush=True)
time.sleep(300)
"""


def test_kill_returns_when_the_whole_tree_is_gone():
    tree = ProcessTree([sys.executable, "-c", FAMILY], os.environ, stdout=subprocess.PIPE)
    pids = [int(pid) for pid in tree.root.stdout.readline().split()]
    assert len(pids) == 3 and all(map(is_alive, pids))
    tree.kill(grace=1)
    assert not any(map(is_alive, pids))


def test_the_tree_dies_when_its_owner_is_killed():
    owner = subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import os, sys; from rungway.common.processes import ProcessTree\n"
            "from subprocess import PIPE\n"
            "tree = ProcessTree([sys.executable, '-c', sys.argv[1]], os.environ, stdout=PIPE)\n"
            "os.write(1, tree.root.stdout.readline())\n"  # Only now does the guard know the group.
            "tree.root.wait()",
            FAMILY,
        ],
        stdout=subprocess.PIPE,
    )
    pids = [int(pid) for pid in owner.stdout.readline().split()]
    assert len(pids) == 3 and all(map(is_alive, pids))
    owner.kill()
    owner.wait()
    eventually(lambda: not any(map(is_alive, pids)))
