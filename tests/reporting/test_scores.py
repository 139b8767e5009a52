from math import nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lightning_atlas.reporting.scores import interval_note, score_table, verdict
from lightning_atlas.results import Difference, Score


def paired(ours, theirs, higher_is_better=True):
    difference = Difference(stats.sem(ours - theirs), "people", len(ours))
    return Score(ours.mean(), "", higher_is_better, None, theirs.mean(), difference)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(2, 30), st.floats(-2, 2), st.booleans())
def test_a_verdict_is_a_paired_t_test_at_five_percent(seed, count, shift, higher_is_better):
    ours, theirs = np.random.default_rng(seed).normal([[shift], [0]], size=(2, count))
    test = stats.ttest_rel(ours, theirs)
    claim = "better" if (test.statistic > 0) == higher_is_better else "worse"
    expected = claim if test.pvalue < 0.05 else "within noise"
    assert verdict(paired(ours, theirs, higher_is_better)) == expected


def test_one_score_of_noise_in_twenty_gets_a_verdict():
    noise = np.random.default_rng(0).normal(size=(600, 2, 5))
    claims = sum(verdict(paired(*pair)) != "within noise" for pair in noise)
    assert 15 <= claims <= 45


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (Score(0.9, "", None, 0, 0.1, Difference(0.01, "people", 9)), ""),
        (Score(0.9, "", True), ""),
        (Score(0.9, "", True, 0, 0.1), "no interval"),
        (Score(0.9, "", True, 0, 0.1, Difference(None, "people", 3)), "too few people"),
        (Score(0.9, "", True, 0, 0.1, Difference(0.0, "people", 1)), "too few people"),
        (Score(0.9, "", True, 0, nan, Difference(0.01, "people", 9)), "no interval"),
        (Score(0.9 + 1e-8, "", True, 0, 0.9, Difference(0.0, "people", 9)), "within noise"),
        (Score(0.5, "", True, 0, 0.3, Difference(0.01, "people", 9, 0.19)), "within chance"),
        (Score(0.3, "", True, 0, 0.5, Difference(0.01, "people", 9, -0.25)), "within chance"),
        (Score(0.998, "", True, 0, 0.995, Difference(0.001, "people", 9, 0.001)), "within noise"),
    ],
)
def test_what_cannot_be_judged_is_not(score, expected):
    assert verdict(score) == expected


def test_the_difference_is_from_the_harder_rival_though_the_other_is_noisier():
    near, noisy = Difference(0.02, "blocks", 10), Difference(0.048, "blocks", 10)
    score = Score(0.882, "", True, 1, 0.893, near, baseline=0.876, baseline_difference=noisy)
    assert "0.011 ±" in str(score_table("", [""], {("accuracy",): score}, "control").rows)


def test_a_score_without_a_control_is_still_below_its_baseline():
    score = Score(0.5, "", True, baseline=0.9, baseline_difference=Difference(0.01, "blocks", 10))
    assert score_table("", [""], {("f1",): score}, "").rows[0][-1] == "below baseline"
    assert "10 blocks" in interval_note([score])
