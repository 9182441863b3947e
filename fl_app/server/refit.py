"""`refit=true`: once a model is chosen and tested, it is trained anew on all rows."""

import json
import shutil
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.config.validation import read_config, validate
from fl_app.folder import write_json
from fl_app.inference.model import Model, ModelSpec
from fl_app.server import alone
from fl_app.server.best import ALONE, FINE_TUNED
from fl_app.tasks.population import Population

RUN_SUFFIX = "-refit"  # to the nodes it is a run of its own


def on_all_rows(settings: Settings, classes: tuple[str, ...]) -> Settings:
    """The settings of the second training. Its positive class must stay the tested model's."""
    positive = classes[1] if len(classes) == 2 else None
    return settings.but(
        split=settings.split.but(hold_out=False),
        data=settings.data.but(positive=positive),
        resume=None,
    )


def refit_best(tested: Path, folder: Path, population: Population, shared: Model) -> None:
    """Make a party's best model in `tested` again, from all its rows and the refitted `shared`."""
    result = json.loads((tested / "result.json").read_bytes())
    settings = validate(read_config(tested))
    spec = ModelSpec.load(tested / "model")
    rounds = result["best_round"]
    model = shared
    if result["origin"] == FINE_TUNED:
        model = alone.train(settings, population, shared.spec.agreed, shared, rounds).model
    elif result["origin"] == ALONE:
        schema = alone.own_schema(settings, population, spec.agreed.classes) or spec.agreed
        model = alone.train(settings, population, schema, limit=rounds).model
    shutil.copytree(tested, folder, dirs_exist_ok=True)
    Model(model.spec.but(margin=spec.margin), model.module).save(folder / "model")
    write_json(folder / "result.json", result | {"refit": True})
