import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_atlas.callbacks import AtlasMonitor, FeatureMonitor, LinearProbe
from lightning_atlas.errors import InputError
from tests.callbacks.strangers import Labelled, TwoCharts


@pytest.mark.parametrize(
    ("monitor", "options", "metric"),
    [
        (FeatureMonitor, {}, "knn/accuracy"),
        (AtlasMonitor, {"label": "class"}, "atlas/adjusted_rand_index"),
    ],
)
def test_unlabelled_rows_are_left_out_or_refused(make_trainer, monitor, options, metric):
    def score(data, **more):
        trainer = make_trainer(callbacks=monitor(**options, **more))
        return trainer.test(TwoCharts(), data, verbose=False)[0][f"test/{metric}"]

    padded, junk = Labelled(), (torch.randn(500, 6), torch.full((500, 2), -1.0))
    for split, tensors in padded.splits.items():
        padded.splits[split] = tuple(map(torch.cat, zip(junk, tensors, strict=True)))
    assert score(padded, ignore_label=-1) == pytest.approx(score(Labelled()))
    with pytest.raises(InputError, match="ignore_label=-1"):
        score(padded)


class SelfShuffling(IterableDataset):
    def __init__(self, *tensors):
        self.rows, self.order = list(zip(*tensors, strict=True)), random.Random(0)

    def __iter__(self):
        return iter(self.order.sample(self.rows, len(self.rows)))


@pytest.mark.parametrize("after_probe", [False, True])
def test_a_stream_that_shuffles_itself_loses_no_labelled_row(make_trainer, after_probe):
    def score(data):
        probes = [LinearProbe("converged", ignore_label=-1, baseline=False)] * after_probe
        monitor = FeatureMonitor(ignore_label=-1, baseline=False)
        trainer = make_trainer(callbacks=[*probes, monitor])
        (found,) = trainer.test(TwoCharts(), data, verbose=False)
        return found["test/knn/accuracy"], found["test/effective_rank"]

    padded, junk = Labelled(), (torch.randn(500, 6), torch.full((500, 2), -1.0))
    streams = {
        split: DataLoader(SelfShuffling(*map(torch.cat, zip(junk, own, strict=True))), 64)
        for split, own in padded.splits.items()
    }
    padded.labelled_batches = streams.get
    assert score(padded) == pytest.approx(score(Labelled()), rel=1e-5)
