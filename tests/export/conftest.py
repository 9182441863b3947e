import numpy as np
import onnx
import pytest

import fl_app
from fl_app.export.exporting import Exported


@pytest.fixture
def exported(tmp_path):
    """Trains on a DataFrame, and returns the model's graph once it has passed its own check."""

    def train(frame, *settings):
        run = fl_app.train(*settings, f"output={tmp_path / 'run'}", data=frame)
        graph = Exported.of(fl_app.load(run))
        graph.checked_vectors()
        onnx.checker.check_model(graph.content, full_check=True)
        return graph

    return train


@pytest.fixture
def agrees():
    """Checks that every row which is not flagged scores as in `predict`, and returns the flags."""

    def check(graph, feed, predicted):
        found = graph.run(feed)
        is_sure = ~found["unsure"]
        for name, output in graph.outputs.items():
            expected = predicted[list(output.columns)].to_numpy().reshape(found[name].shape)
            tolerance = {
                "rtol": output.tolerance,
                "atol": output.tolerance * output.unit,
                "equal_nan": False,
            }
            np.testing.assert_allclose(found[name][is_sure], expected[is_sure], **tolerance)
            assert np.ptp(expected[is_sure], axis=0).max() > 0.01  # or any graph would agree
        return found["unsure"]

    return check
