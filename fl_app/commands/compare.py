"""fl-app compare [--config-dir DIR] [setting=value ...]

Would federating help? Train the federated model, the same model on pooled data and each client
alone, over several seeds, and give a verdict and a report. It takes the settings of `train`
(docs/settings.md) and needs all the data on this machine.

  fl-app compare task=fraud data.path=payments.csv data.label=fraud data.client=bank
  fl-app compare dataset=bank_marketing num_clients=20 threshold.alert_rate=0.05 seeds=10
"""

import shutil
import sys
import textwrap

from fl_app.commands import terminal
from fl_app.commands.arguments import parse


def main(arguments: list[str]) -> None:
    """Run the comparison, show its table and verdict, and write its report."""
    invocation = parse(arguments)
    with terminal.progress():
        invocation.settings()  # a mistake is reported before the heavy imports
        from fl_app.studies.compare.comparison_run import compare
        from fl_app.studies.compare.setup import Setup

        folder, result = compare(Setup.of(invocation.overrides, invocation.config_dir))
    from fl_app.reports.compare_report import arms_table, subtitle
    from fl_app.reports.dispatch import write_report

    table = arms_table(result)
    terminal.say(subtitle(result))
    print()
    terminal.show_table(table.rows, table.header)
    print()
    _show_verdict(*result["verdict"])
    print()
    terminal.say(f"Report: {write_report(folder)}")


def _show_verdict(headline: str, *sentences: str) -> None:
    width = 10_000  # a file or a pipe has no width to wrap at
    if sys.stdout.isatty():
        width = min(100, shutil.get_terminal_size().columns)
    paragraphs = [f"Verdict: {headline}"] + [f"- {sentence}" for sentence in sentences]
    for paragraph in paragraphs:
        for line in textwrap.wrap(paragraph, width, subsequent_indent="  "):
            terminal.say(line)
