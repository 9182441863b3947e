import numpy as np

from fl_app.learners.network import network_scoring
from fl_app.learners.network.network_scoring import distinct_inputs


def test_scoring_each_distinct_input_once_changes_no_metric(federate, monkeypatch):
    settings = "task=journey", "data.size=500", "rounds=4"
    kept = []

    def watched(shard, rows):
        kept.append(distinct_inputs(shard, rows))
        return kept[-1]

    monkeypatch.setattr(network_scoring, "distinct_inputs", watched)
    found = federate(*settings)
    assert any(len(one.inputs) < len(one.places) for one in kept if one)

    monkeypatch.setattr(network_scoring, "distinct_inputs", lambda shard, rows: None)
    expected = federate(*settings)
    for name in "validation_loss", "validation_accuracy":
        curves = ([row[name] for row in outcome.history] for outcome in (found, expected))
        np.testing.assert_allclose(*curves, rtol=1e-6)
