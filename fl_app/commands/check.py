"""fl-app check [--config-dir DIR] [setting=value ...]

Ask every site of a deployment whether its file and its policy allow a run with these settings.
Nothing is trained, and no privacy budget is spent. Run it on the server, as you would train.

  fl-app check task=fraud data.classes=0,1
"""

from dataclasses import replace

from fl_app.commands import terminal
from fl_app.commands.arguments import parse
from fl_app.errors import UserError


def main(arguments: list[str]) -> None:
    """Check the sites, and fail unless all are ready."""
    invocation = parse(arguments)
    invocation = replace(invocation, overrides=["runtime=deployment", *invocation.overrides])
    with terminal.progress():
        settings = invocation.settings()
        if settings.runtime != "deployment":
            raise UserError("check asks a deployment's sites; for a file here, use inspect.")
        from fl_app.runtimes.flower import submission

        submission.check(settings)
    terminal.say("Every site is ready for this run.")
