"""fl-app refresh run=RUN_DIR [data.path=FILES] [connection=NAME] [deadline=S] [num_nodes=N]

Renew the shared risk of a run with share_risk=true, without training again. The counterparties'
daily counts are summed anew from what the sites' files hold now, and replace those in the run's
model and at every site. A run that was not deployed reads data.path again, or the one given here.

  fl-app refresh run=outputs/payments
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.config.compose import compose
from fl_app.runtimes.launch import launch


def main(arguments: list[str]) -> None:
    """Renew the table, in the runtime that the run had."""
    given = options(arguments, ["run"], ["data.path", "connection", "deadline", "num_nodes"])
    run = given.pop("run")
    settings = compose([f"resume={run}", *(f"{key}={value}" for key, value in given.items())])
    with terminal.progress():
        folder, _ = launch(settings.but(refresh=True))
    terminal.say(f"Renewed the shared risk in {folder}")
