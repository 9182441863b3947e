"""The `fl-app` command."""

import gc
import os
import signal
import sys
from importlib import import_module

from fl_app.errors import OUT_OF_MEMORY, UserError, is_out_of_memory
from fl_app.garbage import collecting_seldom
from fl_app.log import printable
from fl_app.runtimes.signals import exit_on_sigterm

# Each is a module of fl_app.commands, whose docstring is its --help.
COMMANDS = {
    "train": "train one federated model, or a sweep with -m",
    "compare": "federated against pooled data and each client alone",
    "audit": "measure what leaks, and what privacy costs",
    "inspect": "show how a file is read, without training",
    "predict": "score new rows with a trained model",
    "refresh": "renew a run's shared risk, without training again",
    "endpoint": "score rows over HTTP",
    "export": "write a model as an ONNX file, which runs without Python",
    "report": "write report.html for a run or a sweep",
    "provision": "write the kits for a deployment",
    "serve": "run a deployment's server from its kit",
    "site": "run one site from its kit, on its own file",
    "check": "ask the sites whether they allow a run, without training",
    "approve": "at a site, show and accept a run that waits for its owner",
    "promote": "at a site, make a run's model the current one, or go back",
    "status": "show a deployment's sites and runs, or a site's budget and model",
    "stop": "stop a deployed run, or a site",
    "console": "pages in a browser for a site's owner, the server's operator, or outputs/",
}

_HELP = """\
fl-app: federated learning for text, tables and event logs

{commands}

Each command has --help. For example:
  fl-app compare task=fraud data.path=payments.csv data.label=fraud data.client=bank"""


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    name, *rest = arguments or ["--help"]
    try:
        with exit_on_sigterm():
            _run(name, rest)
    except UserError as error:
        lines = [printable(line) for line in str(error).split("\n")]
        print("Error:", "\n".join(lines), file=sys.stderr)
        return error.exit_status
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        print("Error:", OUT_OF_MEMORY, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def program() -> None:
    """`main` as a process of its own."""
    try:
        with collecting_seldom():
            code = main()
            gc.freeze()  # or the exit would search every object for garbage
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the exit flushes again
        code = 141
    sys.exit(code)


def _run(name: str, arguments: list[str]) -> None:
    if name in ("-h", "--help"):
        lines = [f"  fl-app {command:<10} {purpose}" for command, purpose in COMMANDS.items()]
        print(_HELP.format(commands="\n".join(lines)))
    elif name == "--version":
        from importlib.metadata import version

        print("fl-app", version("fl-app"))
    elif name in COMMANDS:
        command = import_module(f"fl_app.commands.{name}")
        if "-h" in arguments or "--help" in arguments:
            print(str(command.__doc__).strip())
        else:
            command.main(arguments)
    else:
        raise UserError(f'There is no command "{name}"; choose from {", ".join(COMMANDS)}.')


if __name__ == "__main__":
    program()
