"""Programs that must end with the command that started them."""

import socket
import subprocess
import sys

import psutil
import pytest

from fl_app.deployment import serving
from fl_app.errors import UserError
from fl_app.runtimes import services, supervisor

# As nginx does, it leaves a listening socket to workers that outlive it.
MASTER = """
import os, socket, sys, time
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
for _ in range(20):
    if os.fork() == 0:
        time.sleep(60)
        os._exit(0)
print(os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("killed", ["command", "master"])
def test_no_worker_keeps_the_port(killed):
    port = services.free_port()
    command = [sys.executable, "-P", supervisor.__file__, sys.executable, "-c", MASTER, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(command, start_new_session=True, **pipes) as process:
        master = psutil.Process(int(process.stdout.readline()))
        family = process.children(recursive=True)
        try:
            if killed == "command":
                process.stdin.close()  # as the system does after kill -9
            else:
                master.kill()
            process.wait()
            assert not any(map(services.is_alive, family))
            socket.create_server((services.LOOPBACK, port)).close()
        finally:
            supervisor.kill_sessions([process])


@pytest.mark.parametrize("version", ["1.14.1", "1.18.0"])
def test_nginx_gets_only_what_its_version_knows(version, tmp_path, monkeypatch):
    program = tmp_path / "nginx"
    program.write_text(f"#!/bin/sh\necho 'nginx version: nginx/{version} (Ubuntu)' >&2\n")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    addresses = "127.0.0.1:8443", "127.0.0.1:9000"
    if version == "1.14.1":
        with pytest.raises(UserError, match=r"needs nginx 1\.15\.3 or later; .* is 1\.14\.1"):
            serving._nginx_command(tmp_path, *addresses)
    else:
        assert "-e" not in serving._nginx_command(tmp_path, *addresses)
