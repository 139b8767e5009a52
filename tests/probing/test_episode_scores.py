import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.scores import episode_scores, score_variables


def scikit_learns(predictions, labels, weights=None):
    f1 = f1_score(labels, predictions, average="weighted", sample_weight=weights, zero_division=0)
    accuracy = accuracy_score(labels, predictions, sample_weight=weights)
    return {"f1_by_episode": f1, "accuracy_by_episode": accuracy}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(-2, 3)] * 3), min_size=1, max_size=30))
def test_they_are_scikit_learns_with_sample_weights(rows):
    predictions, labels, episodes = zip(*rows, strict=True)
    expected = scikit_learns(predictions, labels, [1 / episodes.count(e) for e in episodes])
    assert episode_scores(*torch.tensor(rows).T) == pytest.approx(expected)


def test_they_are_the_limit_of_drawing_an_episode_and_then_a_frame():
    rng, lengths = np.random.default_rng(0), np.array([7, 20, 65, 400])
    episodes = np.arange(4).repeat(lengths)
    labels = rng.integers(5, size=len(episodes))
    predictions = np.where(rng.random(len(labels)) < (episodes + 1) / 4, labels, 0)
    drawn = rng.integers(4, size=200_000)
    frames = (lengths.cumsum() - lengths)[drawn] + rng.integers(lengths[drawn])
    expected = scikit_learns(predictions[frames], labels[frames])
    found = episode_scores(*map(torch.from_numpy, (predictions, labels, episodes)))
    assert found == pytest.approx(expected, abs=0.004)
    assert found != pytest.approx(scikit_learns(predictions, labels), abs=0.1)


def test_unlabelled_rows_take_none_of_an_episodes_weight():
    labels, episodes = (
        torch.tensor([[1], [-1], [-1], [0], [0], [-1]]),
        torch.tensor([0, 0, 0, 1, 1, 2]),
    )
    (scores,) = score_variables([torch.tensor(1)], labels, [Variable("x")], -1, episodes)
    assert scores["accuracy_by_episode"] == 0.5
