"""The picture of a log's paths."""

from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from fl_app.jobs.journeys.journey_report import BOX, duration, lay_out, map_chart


@pytest.mark.parametrize("seed", range(5))
def test_nothing_runs_through_a_box(seed):
    pairs = np.random.default_rng(seed).integers(12, size=(30, 2)).astype(str).tolist()
    arrows = [("top", "0"), ("11", "bottom"), *dict.fromkeys((a, b) for a, b in pairs if a != b)]
    layout = lay_out(arrows, "top", "bottom")
    by_layer = sorted(layout.boxes, key=lambda name: layout.boxes[name][1])
    assert (by_layer[0], by_layer[-1]) == ("top", "bottom")
    for first, second in combinations(layout.boxes.values(), 2):
        assert first[1] != second[1] or abs(first[0] - second[0]) > BOX - 1e-9
    for (source, target), route in layout.routes.items():
        assert [tuple(route[0]), tuple(route[-1])] == [layout.boxes[source], layout.boxes[target]]
        for across, layer in layout.boxes.values():
            assert (abs(route[1:-1][route[1:-1, 1] == layer, 0] - across) > BOX / 2).all()


def test_hundreds_of_activities_give_a_picture_of_the_most_frequent_with_names_as_text():
    names = ["<start>", "<script>$x$", *(f"step {number}" for number in range(298)), "<end>"]
    paths = [
        {"from": names[place], "to": names[place + 1], "count": 1000 - place, "median_days": 0.25}
        for place in range(300)
    ]
    found = {"noised": False, "steps": 255_150, "activities": 299, "paths": paths}
    drawn = map_chart(found | {"visits": dict.fromkeys(names, 1)})
    texts = {text.strip() for text in ElementTree.fromstring(drawn.svg).itertext()}
    assert {"<script>$x$", "step 0", "<end>", "999", "6 h"} <= texts
    assert 15 < len(texts & set(names)) < 30
    assert "of 299 activities" in drawn.caption


def test_a_wait_is_told_in_a_handy_unit():
    days = [0, 30 / 86_400, 1 / 24, 1, 400]
    assert list(map(duration, days)) == ["0 s", "30 s", "60 min", "24 h", "400 d"]


@pytest.mark.parametrize(
    ("question", "texts"),
    [
        ("next", ["The most frequent paths", "&lt;start&gt; → file", "Top-3 accuracy"]),
        ("remaining_time", ["Of the trivial guess", "Within the 80% interval"]),
    ],
)
def test_a_runs_report_has_the_map_or_the_errors_in_days(cli, train_claims, question, texts):
    run = train_claims(f"task.predict={question}", "rounds=2")
    cli("report", f"run={run.folder}")
    page = (run.folder / "report.html").read_text("utf-8")
    assert [text for text in texts if text not in page] == []
