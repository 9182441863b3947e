import numpy as np
import pytest

from fl_app.protocol import wire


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
