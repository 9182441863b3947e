"""`fl-app check`: would the sites take part in a run? They are greeted, and asked for no sum."""

import logging
from collections.abc import Mapping

from flwr.serverapp import Grid

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.learners.learner import learner_class
from fl_app.log import log_event
from fl_app.protocol.messages import Plan
from fl_app.server.federation import Federation
from fl_app.server.handshake import settle


def check(grid: Grid, settings: Settings, sites: Mapping[int, str]) -> None:
    """Log each site's answer, and fail unless all agree and their files fit together."""
    learner_class(settings).check(settings)
    federation = Federation(grid, Plan(settings=settings, run="check"), sites)
    objections = federation.nodes.objections()
    if not any(objections.values()):
        settle(federation, dry=True)
    for name, objection in objections.items():
        if objection:
            log_event(objection, logging.WARNING)
        else:
            log_event(f"{name} is ready.")
    unready = [name for name, objection in objections.items() if objection]
    if unready:
        raise UserError(f"This run cannot start with {', '.join(unready)}.")
