"""Every recipe through fit, test and predict on a second device, with and without float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_atlas.recipes.finding import is_recipe, shipped_configs


def test_every_recipe_runs_and_planted_faults_are_caught(tmp_path):
    for library in ("timm", "transformers"):
        pytest.importorskip(library)
    command = [sys.executable, "-m", "tests.gpu.simulated_runs", tmp_path]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=one_thread, check=True)
    outcomes = json.loads((tmp_path / "outcomes.json").read_bytes())

    assert all("mixes the device with the CPU" in each for each in outcomes.pop("MixesDevices"))
    assert all("cannot become an array" in each for each in outcomes.pop("MakesAnArray"))
    with_float64, without = outcomes.pop("NeedsFloat64")
    assert with_float64["predicted"] > 0
    assert "has no float64" in without

    assert set(outcomes) == {name for name, path in shipped_configs().items() if is_recipe(path)}
    errors = [f"{n}: {each}" for n, both in outcomes.items() for each in both if type(each) is str]
    assert not errors, "\n".join(errors)
    for recipe, (with_float64, without) in outcomes.items():
        assert without == pytest.approx(with_float64, rel=1e-4, abs=1e-6, nan_ok=True), recipe
