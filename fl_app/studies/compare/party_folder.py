"""One client's model of a comparison, as a run folder that `predict` and `report` take."""

from dataclasses import replace
from pathlib import Path

from fl_app.config.alone import to_go_on_with
from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.folder import write_config
from fl_app.inference.evaluation import evaluate
from fl_app.server.card import with_own_scores
from fl_app.server.outcome import Outcome, describe_training
from fl_app.server.party import PartyModel
from fl_app.server.rounds import Choice
from fl_app.tasks.population import Population, describe


def save_party_model(
    made: PartyModel, population: Population, settings: Settings, folder: Path
) -> None:
    """Write the model as it was tested. Its settings and curves are those of the own part."""
    model, own = made.model, made.own
    validation, test = (
        evaluate(model, population.rows_of(split)) for split in (Split.VALIDATION, Split.TEST)
    )
    choice = Choice(0, {}, model.spec.margin, validation.scores, test.scores)
    history = own.history if own else ()
    if own:
        settings, choice = own.settings, replace(choice, round=own.choice.round)

    classes = model.spec.agreed.classes
    party = describe(population, 0, classes)
    result = describe_training(settings, classes, history, choice) | {
        "origin": "blend" if own else "federated",
        "data": f"the rows of {party['name']}",
        "rows": party["rows"],
        "clients": 1,
        "per_client": [party],
        "test": test.metrics(model.spec.margin) or None,
    }
    write_config(to_go_on_with(settings).but(output=str(folder)), folder)
    Outcome(settings, with_own_scores(model, population), result, history, test.scores).save(folder)
