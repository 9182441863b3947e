"""The arm that tells what `share_risk` adds from what the federated model adds."""

from fl_app.runtimes.local import grid_for
from fl_app.server.run import coordinate
from fl_app.studies.compare.entries import Entry
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Trial


def federation(setup: Setup) -> list[Entry]:
    """The federated model on each client's own counts."""
    settings = setup.federated.but(share_risk=False)
    outcome = coordinate(grid_for(settings), settings)
    entry = Trial(settings, setup.population, setup.alone).enter_model(
        "unshared",
        outcome.model,
        client=None,
        method=outcome.settings.model.name,
        history=list(outcome.history),
        best_round=outcome.result["best_round"],
        capped=outcome.result["still_improving"],
    )
    return [entry]
