"""Run a program, and leave none of its descendants once it ends or standard input closes.

The system closes that pipe even if the command that holds it is killed outright.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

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


def _supervise(command: list[str]) -> int:
    """The program's exit status, or 1 if the input closed first."""
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    statuses: SimpleQueue[int] = SimpleQueue()

    def await_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        statuses.put(1)

    threading.Thread(target=await_end_of_input, daemon=True).start()
    threading.Thread(target=lambda: statuses.put(program.wait()), daemon=True).start()
    status = statuses.get()
    # In the main thread, or the program's death would end us while its workers still live.
    kill_sessions([psutil.Process()])
    return status


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
