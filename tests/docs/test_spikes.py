import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_atlas.cli import main
from tests import tiny
from tests.docs import pages
from tests.docs.examples import checks, run

SCRIPT = str(pages.ROOT / "examples/hippocampus.py")
TRIPS = np.arange(2700) / 100


def positions():
    is_outward = TRIPS % 1 < 0.5
    return np.c_[0.8 - 0.8 * np.cos(2 * np.pi * TRIPS), is_outward, ~is_outward]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@checks("guides/spikes.md")
def test_place_cells_are_decoded(name, monkeypatch):
    rates = np.exp(3 * np.cos(2 * np.pi * (TRIPS[:, None] + np.arange(8) / 8)) - 3)
    np.savez("rat_buddy.npz", spikes=np.random.default_rng(0).poisson(rates), position=positions())
    monkeypatch.setattr(sys, "argv", [SCRIPT, "table", "rat_buddy.npz", "rat.csv"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert main([*pages.commands(name)[0], *tiny.FEW_STEPS]) == 0
    page = run(name)
    assert len(page["functions"]) == len(page["position"])
    assert np.median(np.abs(page["decoded"] - page["position"][page["test"]])) < 15
    assert Path("runs/rat/figures/spectrum_embedding.png").exists()


@pytest.mark.parametrize("fold", range(3))
def test_the_splits_take_whole_round_trips_once_each(fold):
    script = runpy.run_path(SCRIPT)
    trials = script["trials_of"](positions())
    assert trials.max() == 26
    rows = [np.concatenate(own) for own in script["stretches_of"](trials, fold).values()]
    assert sorted(np.concatenate(rows)) == list(range(len(trials)))
    assert [len(set(trials[own])) for own in rows] == [18, 3, 6]
