import math

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from lightning_atlas.probing.atlas_statistics import chart_similarity, chart_statistics, dead_share
from lightning_atlas.probing.neighbours import knn_predictions
from lightning_atlas.probing.rank import effective_rank
from lightning_atlas.probing.readout import Labelled


@pytest.mark.parametrize("width", [1, 8, 256, 16384])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_rank_one_features_have_effective_rank_one(width, scale):
    features = torch.randn(128, 1) * torch.randn(width) * scale
    assert effective_rank(features) == pytest.approx(1, abs=1e-3)


def test_effective_rank_of_known_singular_values():
    left, right = (torch.linalg.qr(torch.randn(size, 3)).Q for size in (40, 9))
    features = left * torch.tensor([2.0, 1.0, 1.0]) @ right.T
    assert effective_rank(features) == pytest.approx(2**1.5, rel=1e-5)
    assert effective_rank(features.T) == pytest.approx(2**1.5, rel=1e-5)
    assert effective_rank(torch.ones(40, 9)) == pytest.approx(1)
    assert effective_rank(torch.zeros(40, 9)) == 0


def test_neighbours_vote_as_in_scikit_learn():
    bank = Labelled(torch.randn(200, 6).double(), torch.randint(2, (200, 3)) * 50 - 7)
    queries = torch.randn(300, 6).double()
    expected = KNeighborsClassifier(7, metric="cosine").fit(*bank).predict(queries)
    assert knn_predictions(bank, queries, 7).tolist() == expected.tolist()


def test_equally_near_rows_do_not_vote_in_the_order_of_their_classes():
    for rare in range(10):
        bank = Labelled(torch.ones(1000, 2), (torch.arange(1000) // 100 == rare).long()[:, None])
        assert knn_predictions(bank, torch.ones(1, 2), 20) == 0


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e-15, 0)])
def test_neighbours_are_found_beside_an_offset_and_in_small_units(scale, offset):
    features = torch.randn(500, 6) * scale + offset
    bank, queries = Labelled(features[:200], torch.randint(2, (200, 1))), features[200:]
    reference = KNeighborsClassifier(7, metric="cosine")
    reference.fit(bank.features.double() / scale, bank.labels[:, 0])
    expected = reference.predict(queries.double() / scale)
    assert knn_predictions(bank, queries, 7)[:, 0].tolist() == expected.tolist()


def test_a_tied_vote_goes_to_the_nearer_neighbour():
    bank = Labelled(torch.eye(2), torch.tensor([[5], [3]]))
    assert knn_predictions(bank, torch.tensor([[2.0, 1], [1, 2]]), 20).tolist() == [[5], [3]]


def test_chart_statistics_worked_by_hand():
    membership = torch.tensor([[1.0, 0, 0], [0.25, 0.5, 0.25]])
    charts = torch.tensor([[[1.0, 0], [3, 0], [0, 1]], [[1, 1], [2, 2], [5, 5]]])
    expected = {"usage_0": 0.5, "usage_1": 0.5, "usage_2": 0, "charts_in_use": 2}
    expected |= {"entropy": 0.75 * math.log(2), "chart_similarity": (1 / 3 + 1) / 2}
    assert chart_statistics(membership, chart_similarity(charts)) == pytest.approx(expected)


def test_a_unit_is_dead_only_if_it_never_varies():
    units = torch.tensor([[0.0, -4, 1, 1e-9], [0, -4, 1, 2e-9], [0, -4, 2, 1e-9]])
    assert dead_share(units) == 0.5
