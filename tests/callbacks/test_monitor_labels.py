import pytest
import torch

from lightning_atlas.callbacks import AtlasMonitor, FeatureMonitor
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
