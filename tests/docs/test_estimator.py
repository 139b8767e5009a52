import numpy as np
import pytest

from lightning_atlas.estimators.training import Training
from tests.docs.examples import checks, run


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@checks("reference/estimator.md")
def test_the_example_finds_the_hidden_state(name, monkeypatch):
    train, budgets = Training.run, iter([200])  # The later fits only have to run.
    monkeypatch.setattr(
        Training, "run", lambda self, model, _: train(self, model, next(budgets, 2))
    )
    page = run(name)
    assert page["pairs"].eigenvalues_ == pytest.approx([1, 0.9], abs=0.02)
    assert abs(np.corrcoef(page["functions"][:, 1], page["state"][6000:])[0, 1]) > 0.98
    assert page["search"].best_score_ == pytest.approx(1.9, abs=0.05)
