"""fl-app train [-m] [--config-dir DIR] [setting=value ...]

Train one federated model and save it in a run folder. With -m, sweep over the values that
commas separate. docs/settings.md lists every setting.

  fl-app train task=fraud data.path=payments.csv data.label=fraud data.client=bank
  fl-app train -m task=spam strategy=fedavg,fedprox num_clients=2,10 seed=0,1,2
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import parse
from fl_app.federation.summary import summary
from fl_app.runtimes.launch import launch


def main(arguments: list[str]) -> None:
    settings = parse(arguments).settings()
    with terminal.progress():
        folder, result = launch(settings)
    terminal.show_table(summary(result).items())
    terminal.say(f"Run folder: {folder}")
