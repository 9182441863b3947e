"""fl-app refresh run=RUN_DIR [data.path=FILES] [data.cutoff=DAY] [connection=NAME] [deadline=S]
    [num_nodes=N]

Renew the shared risk of a run with share_risk=true, without training again. The counterparties'
daily counts are summed anew from what the sites' files hold now, and replace those in the run's
model and at every site. A run that was not deployed reads data.path again, or the one given here.
Under dp the days that have settled since are added, up to data.cutoff or the end of the files.

  fl-app refresh run=outputs/payments
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.config.compose import compose
from fl_app.runtimes.launch import launch


def main(arguments: list[str]) -> None:
    """Renew the table, in the runtime that the run had."""
    keys = ["data.path", "data.cutoff", "connection", "deadline", "num_nodes"]
    given = options(arguments, ["run"], keys)
    cutoff = given.pop("data.cutoff", None)  # the run's own is in the past
    run = given.pop("run")
    settings = compose([f"resume={run}", *(f"{key}={value}" for key, value in given.items())])
    with terminal.progress():
        folder, _ = launch(settings.but(refresh=True, data=settings.data.but(cutoff=cutoff)))
    terminal.say(f"Renewed the shared risk in {folder}")
