import numpy as np
import pytest

from fl_app.config.compose import compose
from fl_app.data.labels import class_indices
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.tasks.population import load_population

PREFIX = "partition._target_=flwr_datasets.partitioner."


def label_counts(partitioner, *settings):
    """(clients, classes) over all the splits."""
    population = load_population(compose(["data.size=2000", PREFIX + partitioner, *settings]))
    labels = class_indices(population.rows.labels, population.dataset.classes)
    counts = np.zeros((population.clients, 2), int)
    for client in range(population.clients):
        for part in Split:
            np.add.at(counts[client], labels[population.span(part, range(client, client + 1))], 1)
    return counts


def test_it_gets_the_number_of_clients_alpha_and_the_seed():
    skewed = "DirichletPartitioner", "num_clients=4", "partition.alpha=0.3"
    counts = label_counts(*skewed)
    assert counts.shape == (4, 2)
    assert counts.sum() == 2000
    assert not np.array_equal(label_counts(*skewed, "seed=1"), counts)
    np.testing.assert_array_equal(label_counts(*skewed), counts)
    even = label_counts("DirichletPartitioner", "num_clients=4", "partition.alpha=1000")
    assert even.sum(1).std() < 50 < counts.sum(1).std()


def test_it_gets_settings_of_its_own():
    own = "+partition.num_classes_per_partition=1", "+partition.class_assignment_mode=deterministic"
    counts = label_counts("PathologicalPartitioner", "num_clients=4", *own)
    assert (np.count_nonzero(counts, axis=1) == 1).all()


@pytest.mark.filterwarnings("ignore:The sum of partition sizes")
def test_it_may_choose_the_clients_and_leave_rows_out():
    counts = label_counts("SizePartitioner", "+partition.partition_sizes=[100,200,300]")
    assert counts.sum(1).tolist() == [100, 200, 300]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([PREFIX + "IidPartitioner", "+partition.sized=3"], "partition.sized"),
        ([PREFIX + "PathologicalPartitioner"], "num_classes_per_partition"),
        ([PREFIX + "DirichletPartitioner", "+partition.partition_by=age"], "cannot cut"),
        ([PREFIX + "IidPartitioner", "dp=record", "dp.epsilon=1"], "voids dp"),
        (["partition._target_=argparse.Namespace"], "not a flwr-datasets"),
        (["+partition.sized=3"], "partition._target_"),
    ],
)
def test_mistakes_are_named(settings, said):
    with pytest.raises(UserError, match=said):
        load_population(compose(["data.size=500", *settings]))
