import numpy as np
import pytest
import torch

from lightning_atlas.benchmark import estimator, four_wells
from lightning_atlas.errors import AtlasError
from lightning_atlas.estimators.training import Training


def test_the_walk_has_the_exact_spectrum_and_tica_cannot_see_it():
    cells, rows = four_wells.simulate(20_000, seed=7)
    exact = four_wells.exact_eigenvalues(4)
    assert estimator._tica(np.eye(four_wells.NUM_CELLS)[cells]) == pytest.approx(exact, abs=0.015)
    assert estimator._tica(rows)[1] < 0.2 < exact[3]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_every_peer_is_reported_and_a_wrong_answer_fails(monkeypatch):
    monkeypatch.setattr(Training, "run", lambda *_: ({}, True))
    small = {"device": torch.device("cpu"), "num_rows": 1500, "seeds": [7], "epochs": 1}
    with pytest.raises(AtlasError, match="from the exact eigenvalues"):
        estimator.run(**small)
    monkeypatch.setattr(estimator, "TOLERANCE", 1)
    (row,) = estimator.run(**small)
    assert all(name in row.remark for name in ("VAMPnet", "TICA", "untrained control"))
