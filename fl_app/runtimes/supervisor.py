"""Run a program, and end it and all its descendants when standard input closes.

The system closes that pipe even if the command that holds it is killed outright.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

KILL_SECONDS = 10


def kill_sessions(leaders: list[psutil.Process]) -> None:
    """Kill every other process in the sessions of these processes and of their descendants.

    Flower and Ray leave processes behind when asked to stop, and an orphan keeps its session.
    """
    sessions = {leader.pid for leader in leaders}
    for leader in leaders:
        with suppress(psutil.NoSuchProcess):
            sessions.update(child.pid for child in leader.children(recursive=True))
    deadline, found = time.monotonic() + KILL_SECONDS, True
    while found and time.monotonic() < deadline:
        found = False
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(OSError, psutil.NoSuchProcess):
                if os.getsid(pid) in sessions:
                    member = psutil.Process(pid)
                    found |= member.status() != psutil.STATUS_ZOMBIE
                    member.kill()


def _end_with_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_sessions([psutil.Process()])
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    sys.exit(subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL))
