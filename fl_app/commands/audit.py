"""fl-app audit [--config-dir DIR] [dp=record|client] [dp.epsilon=1,4,16] [setting=value ...]

Train in simulation with no protection, with the secure sum and with differential privacy added at
each epsilon, and attack every run with what the server, another site and a model's holder see.
dp is record by default, or client where each case is a client. Writes result.json and report.html.
docs/privacy.md explains the attacks.

  fl-app audit dataset=sms num_clients=5
  fl-app audit task=fraud data.path=payments.csv data.label=fraud dp.epsilon=0.5,2
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import Invocation, parse
from fl_app.config.compose import compose
from fl_app.config.fields import names
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import choose_folder

DEFAULTS = {"dp": "", "dp.epsilon": "1,4,16", "secure_sum": "true"}


def main(arguments: list[str]) -> None:
    """Run the audit, show its overview and write its report."""
    invocation = parse(arguments)
    if invocation.multirun:
        raise UserError("audit has no -m; it takes a list of budgets, as in dp.epsilon=1,4.")
    with terminal.progress():
        runs = protections(invocation)
    folder = choose_folder(runs[0].output, f"audit-{runs[0].task.name}")

    from fl_app.reports.audit import audit_report
    from fl_app.reports.dispatch import write_report
    from fl_app.studies.audit import attack_runs

    options = ["--config-dir", invocation.config_dir] if invocation.config_dir else []
    with terminal.progress():
        result = attack_runs.run(runs, folder, [*options, *invocation.overrides])
    table = audit_report.overview(result)
    terminal.show_table(table.rows, table.header)
    terminal.say(audit_report.NO_PROOF)
    terminal.say(f"Report: {write_report(folder)}")


def protections(invocation: Invocation) -> list[Settings]:
    """The settings with no protection, with the secure sum, and at each epsilon."""
    shared = []
    chosen = dict(DEFAULTS)
    for override in invocation.overrides:
        key, _, value = override.partition("=")
        if key in chosen:
            chosen[key] = value
        else:
            shared.append(override)
    kinds = [kind for kind in names(chosen["dp"]) if kind != "none"]
    epsilons = names(chosen["dp.epsilon"])
    if (chosen["dp"] and len(kinds) != 1) or not epsilons:
        raise UserError("An audit takes dp=record or dp=client, and a list like dp.epsilon=1,4.")

    def settings(*protection: str, quiet: bool = True) -> Settings:
        return compose([*shared, *protection], invocation.config_dir, sweep=quiet)

    plain = settings("secure_sum=false")
    if plain.runtime != "local" or plain.resume or plain.refit or plain.num_nodes:
        raise UserError(
            "An audit runs its own simulations; leave out runtime, resume, refit and num_nodes."
        )
    _refuse_quantity(plain)
    kind = kinds[0] if kinds else _default_dp(plain)
    # A deployment insists on the secure sum under dp=client.
    masked = "true" if kind == "client" else chosen["secure_sum"]
    private = set()
    for place, epsilon in enumerate(epsilons):
        protection = f"dp={kind}", f"dp.epsilon={epsilon}", f"secure_sum={masked}"
        private.add(settings(*protection, quiet=place > 0))  # unused settings are named once
    weakest_first = sorted(private, key=lambda run: run.dp.epsilon or 0, reverse=True)
    return [plain, settings("secure_sum=true"), *weakest_first]


def _refuse_quantity(plain: Settings) -> None:
    from fl_app.tasks.numeric_labels import has_quantity
    from fl_app.tasks.population import load_population

    if has_quantity(load_population(plain).dataset.roles):
        raise UserError("The audit's attacks are on models of classes, and this label is a number.")


def _default_dp(plain: Settings) -> str:
    """dp=record would deal the cases out to two clients, which is another federation."""
    from fl_app.tasks.population import load_population

    return "client" if load_population(plain).cases_are_clients else "record"
