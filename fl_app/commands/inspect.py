"""fl-app inspect [--config-dir DIR] [setting=value ...]

Show how a file is read, without training: its rows, each column's type and use, the classes, and
the clients' sizes and label mix. It takes the settings of train. With data.path alone it shows
the columns, and which roles to name.

  fl-app inspect task=fraud data.path=payments.csv data.label=fraud data.client=bank
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import parse

_NAME_THE_ROLES = """\
To see the rest, name the columns' roles:
  a table        data.label=COLUMN, and data.client=COLUMN if one says who owns a row
  texts          the same, and data.text=COLUMN
  an event log   data.case=COLUMN data.activity=COLUMN data.order=COLUMN"""


def main(arguments: list[str]) -> None:
    """Show the columns and, once their roles are named, the rows, classes and clients."""
    with terminal.progress():
        settings = parse(arguments).settings()

    from fl_app.studies import inspection
    from fl_app.tasks.population import load_population

    with terminal.progress():
        has_roles = inspection.names_its_roles(settings)
        if has_roles:
            population = load_population(settings)
            tables = [
                inspection.overview(settings, population),
                inspection.columns(settings, population.dataset.roles),
                inspection.classes(population),
                inspection.clients(population),
            ]
        else:
            tables = [inspection.columns(settings, None)]
        suggestions = inspection.suggestions(settings)
    for table in tables:
        terminal.show_table(*table)
        print()
    if not has_roles:
        print(_NAME_THE_ROLES)
    for line in suggestions:
        terminal.say(line)
