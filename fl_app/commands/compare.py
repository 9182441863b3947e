"""fl-app compare [--config-dir DIR] [setting=value ...]

Would federating help? Find what each client gets on its own rows alone, after a default
deployment, with exact sums and with pooled data, and give a verdict and a report. It takes the
settings of `train` (docs/settings.md) and needs all the data on this machine.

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
    from fl_app.reports.compare_report import arms_table, party_tables, subtitle
    from fl_app.reports.dispatch import write_report

    headline, *sentences = result["decision"]
    _show_paragraphs([f"Verdict: {headline}"])
    for table in party_tables(result):
        print()
        terminal.show_table(table.rows, table.header)
    print()
    _show_paragraphs([f"- {sentence}" for sentence in sentences])

    print()
    terminal.say(f"{subtitle(result)}. On everyone's test rows:")
    table = arms_table(result)
    terminal.show_table(table.rows, table.header)
    print()
    _show_paragraphs([f"- {sentence}" for sentence in result["verdict"][1 + len(sentences) :]])
    print()
    terminal.say(f"Report: {write_report(folder)}")


def _show_paragraphs(paragraphs: list[str]) -> None:
    width = 10_000  # a file or a pipe has no width to wrap at
    if sys.stdout.isatty():
        width = min(100, shutil.get_terminal_size().columns)
    for paragraph in paragraphs:
        for line in textwrap.wrap(paragraph, width, subsequent_indent="  "):
            terminal.say(line)
