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
    deadline = time.monotonic() + KILL_SECONDS
    while _kill_members(sessions) and time.monotonic() < deadline:
        pass  # a dying process may have started another


def _kill_members(sessions: set[int]) -> bool:
    """Returns whether any of them was still alive."""
    found = False
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) in sessions:
                member = psutil.Process(pid)
                if member.status() != psutil.STATUS_ZOMBIE:
                    found = True
                member.kill()
    return found


def _end_with_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_sessions([psutil.Process()])
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    sys.exit(subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL))
