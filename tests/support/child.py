"""A noisy child with a child of its own. As a program, its parent, which also has a fork."""

import os
import subprocess
import sys
import time
from pathlib import Path

from distsess.children import Child


def echo(parent):
    parent.send(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
    while True:
        message = parent.receive()
        os.write(1, b"noise\n")
        parent.send(message)


def start(way, scratch=None):
    if way == "spawn":
        paths = {"PYTHONPATH": str(Path(__file__).parents[2])}
        return Child.spawn("tests.support.child:echo", os.environ | paths, scratch=scratch)
    return Child.fork(echo, scratch) if way == "fork" else Child.preloaded(echo)


if __name__ == "__main__":
    child = start(sys.argv[1], Path(sys.argv[2]))
    if fork := os.fork():
        print("ids", fork, child.pid, child.receive(), flush=True)
    time.sleep(300)
