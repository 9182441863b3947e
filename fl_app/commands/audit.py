"""fl-app audit [--config-dir DIR] [dp=record|client] [dp.epsilon=1,4,16] [setting=value ...]

Train in simulation with no protection, with the secure sum and with differential privacy at each
epsilon, and attack every run with what the server, another site and a holder of the model see.
Writes result.json and report.html. docs/privacy.md explains the attacks.

  fl-app audit dataset=sms num_clients=5
  fl-app audit task=fraud data.path=payments.csv data.label=fraud dp.epsilon=0.5,2
"""

from fl_app.commands import terminal
from fl_app.commands.arguments import Invocation, parse
from fl_app.configuration import compose, names
from fl_app.errors import UserError
from fl_app.federation.folder import choose_folder
from fl_app.settings import Settings

DEFAULTS = {"dp": "record", "dp.epsilon": "1,4,16", "secure_sum": "false"}


def main(arguments: list[str]) -> None:
    invocation = parse(arguments)
    runs = protections(invocation)
    folder = choose_folder(runs[0].output, f"audit-{runs[0].task.name}")

    from fl_app.study import audit, audit_report
    from fl_app.study.report import write_report

    with terminal.progress():
        result = audit.run(runs, folder, invocation.overrides)
    table = audit_report.overview(result)
    terminal.show_table(table.rows, table.header)
    terminal.say(audit_report.NO_PROOF)
    terminal.say(f"Report: {write_report(folder)}")


def protections(invocation: Invocation) -> list[Settings]:
    """The settings with no protection, with the secure sum, and at each epsilon."""
    shared, chosen = [], dict(DEFAULTS)
    for override in invocation.overrides:
        key, _, value = override.partition("=")
        if key in chosen:
            chosen[key] = value
        else:
            shared.append(override)
    kinds = [kind for kind in names(chosen["dp"]) if kind != "none"]
    if len(kinds) != 1 or not names(chosen["dp.epsilon"]):
        raise UserError("An audit takes dp=record or dp=client, and a list like dp.epsilon=1,4.")

    def settings(*protection: str) -> Settings:
        return compose([*shared, *protection], invocation.config_dir)

    plain = settings("secure_sum=false")
    if plain.runtime != "local" or plain.resume or plain.num_nodes:
        raise UserError(
            "An audit runs its own simulations; leave out runtime, resume and num_nodes."
        )
    # A deployment insists on the secure sum under dp=client.
    masked = "true" if kinds == ["client"] else chosen["secure_sum"]
    private = {
        settings(f"dp={kinds[0]}", f"dp.epsilon={epsilon}", f"secure_sum={masked}")
        for epsilon in set(names(chosen["dp.epsilon"]))
    }
    return [
        plain,
        settings("secure_sum=true"),
        *sorted(private, key=lambda s: -(s.dp.epsilon or 0)),
    ]
