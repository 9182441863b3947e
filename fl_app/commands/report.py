"""fl-app report run=FOLDER

Write report.html into the folder of a run, a comparison, a sweep or an audit. It is one file
that needs no network, so it can be mailed. Neither the data nor the model's code is needed.

  fl-app train task=fraud output=outputs/fraud
  fl-app report run=outputs/fraud
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import options, path_of


def main(arguments: list[str]) -> None:
    """Write the report."""
    folder = path_of(options(arguments, ["run"])["run"])
    from fl_app.reports.dispatch import write_report

    terminal.say(f"Report: {write_report(folder)}")
