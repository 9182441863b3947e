"""fl-app inspect [--config-dir DIR] [setting=value ...]

Show how a file is read, without training: its rows, each column's type and use, the classes, and
the clients' sizes and label mix. It takes the settings of train.

  fl-app inspect task=fraud data.path=payments.csv data.label=fraud data.client=bank
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import parse


def main(arguments: list[str]) -> None:
    with terminal.progress():
        settings = parse(arguments).settings()

    from fl_app.studies import inspection
    from fl_app.tasks.population import load_population

    with terminal.progress():
        if not inspection.names_its_roles(settings):
            terminal.show_table(*inspection.columns(settings, None))
            terminal.say("Name the columns' roles, such as data.label=, to see the rest.")
            for line in inspection.suggestions(settings):
                terminal.say(line)
            return
        population = load_population(settings)
        suggested = inspection.suggestions(settings)
        tables = [
            inspection.overview(settings, population),
            inspection.columns(settings, population.dataset.roles),
            inspection.classes(population),
            inspection.clients(population),
        ]
    for table in tables:
        terminal.show_table(*table)
        print()
    for line in suggested:
        terminal.say(line)
