"""The `fl-app` command."""

import gc
import os
import sys
from importlib import import_module

from fl_app.errors import UserError
from fl_app.log import printable

HELP = """\
fl-app: federated learning for text, tables and event logs

  fl-app train      train one federated model, or a sweep with -m
  fl-app compare    federated against pooled data and each client alone
  fl-app audit      measure what leaks, and what privacy costs
  fl-app inspect    show how a file is read, without training
  fl-app predict    score new rows with a trained model
  fl-app report     write report.html for a run or a sweep
  fl-app provision  write the kits for a deployment
  fl-app serve      run a deployment's server from its kit
  fl-app site       run one site from its kit, on its own file

Each command has --help. For example:
  fl-app compare task=fraud data.path=payments.csv data.label=fraud data.client=bank"""
COMMANDS = [line.split()[1] for line in HELP.splitlines()[2:-3]]


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(HELP)
        return 0
    if name == "--version":
        print("fl-app", import_module("importlib.metadata").version("fl-app"))
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f'There is no command "{name}"; choose from {", ".join(COMMANDS)}.')
        command = import_module(f"fl_app.commands.{name}")
        if {"-h", "--help"} & set(rest):
            print(str(command.__doc__).strip())
        else:
            command.main(rest)
    except UserError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def program() -> None:
    """`main` as a process of its own, which spends no time collecting what imports made."""
    gc.set_threshold(100_000)
    try:
        code = main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the exit flushes again
        code = 141
    gc.freeze()  # or the exit would walk every object once more
    sys.exit(code)


if __name__ == "__main__":
    program()
