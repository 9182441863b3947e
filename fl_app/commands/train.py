"""fl-app train [-m] [--detach] [--config-dir DIR] [setting=value ...]

Train one federated model and save it in a run folder. With -m, sweep over the values that
commas separate (docs/sweeps.md). docs/settings.md lists every setting. A deployed run
ends with this command, unless it is started with --detach.

  fl-app train task=fraud data.path=payments.csv data.label=fraud data.client=bank
  fl-app train -m task=spam strategy=fedavg,fedprox num_clients=2,10 seed=0,1,2
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import Invocation, parse
from fl_app.errors import UserError
from fl_app.runtimes.launch import launch, launch_detached
from fl_app.server.summary import summary


def main(arguments: list[str]) -> None:
    """Train once, start a detached run, or sweep."""
    detached = "--detach" in arguments
    invocation = parse([argument for argument in arguments if argument != "--detach"])
    if detached and invocation.multirun:
        raise UserError("A sweep starts its runs one by one, so it cannot be detached.")
    if detached:
        _detach(invocation)
    elif invocation.multirun:
        _sweep(invocation)
    else:
        _train(invocation)


def _train(invocation: Invocation) -> None:
    with terminal.progress():
        folder, result = launch(invocation.settings())
    terminal.show_table(summary(result).items())
    terminal.say(f"Run folder: {folder}")


def _detach(invocation: Invocation) -> None:
    with terminal.progress():
        folder = launch_detached(invocation.settings())
    terminal.say("The run goes on by itself. fl-app status shows it, and fl-app stop ends it.")
    terminal.say(f"Run folder: {folder}")


def _sweep(invocation: Invocation) -> None:
    from fl_app.studies.sweep.multirun import Sweep

    sweep = Sweep(invocation.overrides, invocation.config_dir)

    from fl_app.reports.dispatch import write_report
    from fl_app.reports.sweep_findings import main_columns, table, verdict
    from fl_app.studies.sweep.sweep_results import write_results

    try:
        sweep.run(terminal.progress)
    finally:  # Ctrl-C keeps the table of the runs that have ended
        result = write_results(sweep)
        if result:
            header, rows = table(result, main_columns(result, tests=2))
            terminal.show_table(rows, header)
            for sentence in ["", *verdict(result), f"Sweep folder: {sweep.folder}"]:
                terminal.say(sentence)
            terminal.say(f"Report: {write_report(sweep.folder)}")
    runs = result["runs"] if result else []
    errors = [run["error"] for run in runs if run["error"]]
    if errors:
        raise UserError(f"{len(errors)} of {len(runs)} runs failed; the first: {errors[0]}")
