import gc

import numpy as np
import pytest
from flwr.app import Array

from fl_app.garbage import collecting_seldom
from fl_app.learners.network.private_rounds import ClippedGradients
from fl_app.learners.noised_evaluation import NoisedEvaluate
from fl_app.protocol import wire
from fl_app.protocol.messages import Refusal


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.zeros((0, 3), np.float32),
        np.arange(6, dtype=np.uint64).reshape(2, 3).T,
        np.array([True, False])[::-1],
    ],
)
def test_an_array_arrives_as_flower_would_decode_it(array):
    record = wire.to_record({"a": array})
    found = wire.from_record(record)["a"]
    np.testing.assert_array_equal(found, array, strict=True)
    np.testing.assert_array_equal(found, record["a"].numpy(), strict=True)


@pytest.mark.parametrize(
    "query",
    [
        ClippedGradients(np.zeros(3), rate=np.array([0.0, 1.0])),
        ClippedGradients(np.zeros(3), rate=np.array([0.5])),
        ClippedGradients([0.0, 0.0], rate=0.5),
        NoisedEvaluate({}, norms=[[1.0, 2.0]]),
        NoisedEvaluate({}, norms=[1.0], within_sites=7),
    ],
)
def test_a_field_of_another_type_than_declared_is_refused(query):
    (call,), arrays = wire.encode([query])
    with pytest.raises(Refusal, match="with such a type"):
        wire.decode(call, arrays)


def test_a_round_s_messages_are_freed_without_a_garbage_collection(federate):
    def arrays_left_by(rounds):
        gc.collect()
        federate("task=fraud", "data.size=1000", f"rounds={rounds}")
        return sum(type(found) is Array for found in gc.get_objects())

    with collecting_seldom():
        assert arrays_left_by(rounds=8) <= arrays_left_by(rounds=2)
