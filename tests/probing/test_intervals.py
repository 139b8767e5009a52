import numpy as np
import pytest
from scipy import stats

from lightning_atlas.probing import intervals
from lightning_atlas.probing.intervals import mean_interval


def students(values):
    return stats.ttest_1samp(values, 0).confidence_interval()


def test_two_seeds_get_students_interval():
    assert mean_interval([[0.5, 0.6]])[:2] == pytest.approx(students([0.5, 0.6]))


@pytest.mark.parametrize("shape", [(1, 3), (1, 5), (2, 1), (3, 4), (19, 1), (19, 3)])
def test_no_interval_is_narrower_than_students(shape):
    scores = np.random.default_rng(0).exponential(size=shape)
    low, high = students(scores[0] if len(scores) == 1 else scores.mean(1))
    found = mean_interval(scores)
    assert found.low <= low + 1e-9
    assert found.high >= high - 1e-9


@pytest.mark.parametrize("shape", [(1, 200), (200, 1)])
def test_many_units_give_scipys_bootstrap_interval(shape):
    scores = np.random.default_rng(0).exponential(size=shape)
    low, high = stats.bootstrap(
        [scores.ravel()], np.mean, method="percentile", random_state=0
    ).confidence_interval
    assert mean_interval(scores)[:2] == pytest.approx((low, high), abs=0.05 * (high - low))


def test_seeds_are_resampled_within_their_game():
    # The games' means are equal, so only the seeds can give the interval a width.
    found = mean_interval([[-1.0, 1.0]] * 100)
    assert found.high == pytest.approx(1.96 * np.sqrt(1 / 200), rel=0.1)


@pytest.mark.parametrize(
    ("seeds", "resampled"),
    [
        ([2], "seeds"),
        ([3], "seeds"),
        ([5], "seeds"),
        ([1] * 3, "games"),
        ([1] * 19, "games"),
        ([3] * 4, "games and seeds"),
        ([3] * 3 + [1] * 16, "games and seeds"),
    ],
)
def test_intervals_cover_the_true_mean(seeds, resampled, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 500)
    generator = np.random.default_rng(0)
    found = []
    for _ in range(500):
        games = generator.normal(size=len(seeds)) * (len(seeds) > 1)
        found.append(mean_interval(map(generator.normal, games, [0.5] * len(seeds), seeds)))
    assert 0.93 <= np.mean([low < 0 < high for low, high, _ in found]) <= 0.99
    assert {interval.resampled for interval in found} == {resampled}


@pytest.mark.parametrize("scores", [[[0.5]], [[0.0, 0.0]], [[1.0], [1.0]], [[0.3, 0.1 + 0.2]]])
def test_scores_that_do_not_vary_have_no_interval(scores):
    assert mean_interval(scores) is None


def test_the_interval_is_repeatable_in_any_order():
    scores = np.random.default_rng(0).exponential(size=(6, 3))
    first = mean_interval(scores)
    intervals._interval.cache_clear()
    assert mean_interval(scores[::-1, ::-1]) == first
