"""fl-app train [-m] [--config-dir DIR] [setting=value ...]

Train one federated model and save it in a run folder. With -m, sweep over the values that
commas separate (docs/sweeps.md). docs/settings.md lists every setting.

  fl-app train task=fraud data.path=payments.csv data.label=fraud data.client=bank
  fl-app train -m task=spam strategy=fedavg,fedprox num_clients=2,10 seed=0,1,2
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import Invocation, parse
from fl_app.errors import UserError
from fl_app.runtimes.launch import launch
from fl_app.server.summary import summary


def main(arguments: list[str]) -> None:
    invocation = parse(arguments)
    if invocation.multirun:
        return _sweep(invocation)
    with terminal.progress():
        folder, result = launch(invocation.settings())
    terminal.show_table(summary(result).items())
    terminal.say(f"Run folder: {folder}")


def _sweep(invocation: Invocation) -> None:
    from fl_app.studies.sweep.run import Sweep

    sweep = Sweep(invocation.overrides, invocation.config_dir)

    from fl_app.reports.report import write_report
    from fl_app.reports.sweep import verdict
    from fl_app.studies.sweep.results import collect, main_columns, table

    try:
        sweep.run(terminal.progress)
    finally:  # Ctrl-C keeps the table of the runs that have ended
        if result := collect(sweep):
            header, rows = table(result, main_columns(result, tests=2))
            terminal.show_table(rows, header)
            for sentence in ["", *verdict(result), f"Sweep folder: {sweep.folder}"]:
                terminal.say(sentence)
            terminal.say(f"Report: {write_report(sweep.folder)}")
    if result and (errors := [run["error"] for run in result["runs"] if run["error"]]):
        raise UserError(
            f"{len(errors)} of {len(result['runs'])} runs failed; the first: {errors[0]}"
        )
