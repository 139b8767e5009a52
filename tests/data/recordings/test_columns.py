import numpy as np
import pytest

from lightning_atlas.data.recordings.clocks import order_doubts
from lightning_atlas.data.recordings.collection import centre_and_scale
from lightning_atlas.data.recordings.columns import assign_roles
from lightning_atlas.data.recordings.formats.arrays import table_of
from lightning_atlas.data.recordings.labels import near_duplicates, read_labels
from lightning_atlas.errors import InputError

NOISE = np.random.default_rng(0).normal(size=100)
COUNT = np.arange(100)
DATES = np.datetime64("2024-01-01T00:00:00") + COUNT


def table(**columns):
    return table_of({"signal": NOISE, **columns}, "mine")


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("Zeit", (COUNT / 120).round(4), "time"),
        ("Zeit", (COUNT / 360).round(3), "time"),
        ("Time (s)", np.cumsum(abs(NOISE)), "time"),
        ("timestamp", COUNT // 10, "time"),
        ("trial_time", COUNT % 50, "time"),
        ("when", DATES, "time"),
        ("when", DATES.astype(str), "time"),
        ("reaction_time", abs(NOISE), "features"),
        ("T", 37 + NOISE, "features"),
        ("distance", np.cumsum(abs(NOISE)), "features"),
        ("note", ["fine"] * 100, "unused"),
        ("note", [""] * 100, "unused"),
    ],
)
def test_clocks_and_text_are_left_out_and_lookalikes_are_kept(name, values, role):
    assert name in getattr(assign_roles(table(**{name: values}), [], None, None), role)


def test_named_columns_win_and_are_matched_loosely():
    mine = table(eeg=np.stack([NOISE, COUNT], 1), beat_phase=COUNT % 8)
    roles = assign_roles(mine, ["Beat Phase"], None, ["eeg_*"])
    assert (roles.features, roles.labels) == (["eeg_0", "eeg_1"], ["beat_phase"])
    assert roles.unused == ["signal"]
    with pytest.raises(InputError, match="Did you mean 'beat_phase'"):
        assign_roles(mine, ["beat_fase"], None, None)
    with pytest.raises(InputError, match="named twice"):
        assign_roles(mine, ["signal"], None, ["signal"])


@pytest.mark.parametrize("clock", [COUNT / 3, COUNT.astype("uint8"), DATES, DATES.astype(str)])
def test_a_gap_or_a_step_back_in_time_is_found(clock):
    def jump(values):
        return next(order_doubts(table_of({"t": values}, "mine"), ["t"]), None)

    assert jump(clock) is None
    assert "index 40, column 't': time jumps" in jump(np.delete(clock, 40))
    assert "index 100" in jump(np.tile(clock, 2))


@pytest.mark.parametrize(
    ("values", "task", "expected_task", "classes"),
    [
        (COUNT % 3 * 5.0, None, "classification", ["0", "5", "10"]),
        (COUNT % 2 > 0, None, "classification", ["0", "1"]),
        (["W", "REM", "None", "W"] * 25, None, "classification", ["None", "REM", "W"]),
        (np.array(["W", 2] * 50, dtype=object), None, "classification", ["2", "W"]),
        (NOISE, None, "regression", []),
        (COUNT, None, "regression", []),
        (COUNT % 3, "regression", "regression", []),
        (COUNT, "classification", "classification", list(map(str, COUNT))),
    ],
)
def test_labels_are_classes_or_targets(values, task, expected_task, classes):
    labels = read_labels([table(y=values)], "y", task)
    assert (labels.task, labels.classes) == (expected_task, classes)
    assert len(set(zip(labels.values, values, strict=True))) == len(set(values))
    assert len(set(labels.values)) == len(set(values))


def test_doubtful_labels_are_reported():
    with pytest.raises(InputError, match="index 1, column 'y': the value is missing"):
        read_labels([table(y=["a", "NA"] * 50)], "y", None)
    with pytest.raises(InputError, match="index 0, column 'y': 'oops' is not a plain number"):
        read_labels([table(y=np.array(["oops", *NOISE[1:]], dtype=object))], "y", None)
    assert "'Rest' and 'rest'" in near_duplicates("y", ["Rest", "rest", "run"])
    assert near_duplicates("y", ["rest", "run"]) is None


def test_scaling_finds_a_normal_distribution_under_outliers():
    values = np.random.default_rng(0).normal(3, 2, size=20_000)
    values[:100] = 1e12
    assert centre_and_scale(values) == pytest.approx((3, 2), abs=0.06)
    assert centre_and_scale(np.array([0.0] * 97 + [2, 2, 1e9])) == (0, 2)
    assert centre_and_scale(np.full(9, 5.0)) == (5, 1)
