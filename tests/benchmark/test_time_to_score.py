import pytest
import torch

from lightning_atlas.benchmark import time_to_score
from lightning_atlas.contracts import Benchmark
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.methods import DIMUA
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("goal", "ending"), [(0, "after 2 steps"), (2, "4 steps, short of 2")])
def test_training_stops_at_the_first_score_past_the_goal(goal, ending, atari_cache, monkeypatch):
    published = Benchmark("Boxing", scores={"ST-DIM": goal})
    monkeypatch.setattr(AtariARIDataModule, "benchmark", lambda _: published)
    sizes = tiny.BOXING | {"data_dir": atari_cache, "batch_size": 8}
    model = DIMUA(2, 8, foreground=True)
    seconds, text = time_to_score._train(model, sizes, 4, 2, torch.device("cpu"))
    assert text.endswith(ending)
    assert seconds > 0
