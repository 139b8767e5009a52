"""`test` on other data, from Python."""

import pytest
import torch

from lightning_atlas.callbacks import KernelPCA, LinearProbe
from lightning_atlas.contracts import Variable
from lightning_atlas.errors import AtlasWarning
from tests.callbacks.strangers import Labelled, Stranger

pytestmark = pytest.mark.filterwarnings("ignore")
ACCURACY = "whitened_probe/accuracy"


class Named(Labelled):
    """Numbers its classes in the order of `names`. The true ones are a, b and c."""

    def __init__(self, names="abc", sign=1, variable="class"):
        super().__init__()
        self.names, self.variable = tuple(names), variable
        numbers = torch.tensor([names.replace("x", "c").find(name) for name in "abc"])
        for split, (inputs, labels) in self.splits.items():
            classes = numbers[labels[:, :1].long()]
            self.splits[split] = sign * inputs[classes[:, 0] >= 0], classes[classes[:, 0] >= 0]

    def label_variables(self):
        return [Variable(self.variable, classes=self.names)]


def callbacks():
    return [KernelPCA(num_components=3), LinearProbe("whitened", 4, eigenfunctions=3)]


@pytest.fixture
def run(make_trainer, tmp_path, monkeypatch):
    """Tests a trained model on some data, with a new Trainer in the training run's folder."""
    monkeypatch.setattr(KernelPCA, "draw_figures", lambda *_: None)
    model = Stranger()
    make_trainer(max_epochs=1, callbacks=callbacks()).fit(model, Named())
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}
    assert len(files) == 6

    def test(data):
        (metrics,) = make_trainer(callbacks=callbacks()).test(model, data, verbose=False)
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.pt")} == files
        return {name.removeprefix("test/"): value for name, value in metrics.items()}

    test.model = model
    return test


def test_only_other_data_gets_saved_scores_and_a_loss_is_warned_of(run):
    own = run(Named())
    assert not any("transfer" in name or "shift" in name for name in own)
    with pytest.warns(AtlasWarning, match="saved probe does not carry over"):
        other = run(Named(sign=-1))
    assert other[f"transfer/{ACCURACY}"] < 0.2 < 0.7 < other[ACCURACY]
    assert other["transfer/eigenfunction_probe/accuracy"] != other["eigenfunction_probe/accuracy"]
    for name in (f"transfer/{ACCURACY}", "transfer/spectrum/held_out_mean", "shift/alignment"):
        assert f"untrained/{name}" in other


def test_classes_are_matched_by_name(run):
    own, reordered = run(Named()), run(Named("cab"))
    for name in (ACCURACY, "eigenfunction_probe/accuracy", "majority/accuracy"):
        assert reordered[f"transfer/{name}"] == own[name]
    assert reordered[f"untrained/transfer/{ACCURACY}"] == own[f"untrained/{ACCURACY}"]
    assert run(Named("bc"))[f"transfer/{ACCURACY}"] > 0.7
    with pytest.warns(AtlasWarning, match=r"never saw count as wrong.*class \(\d\d.\d% of rows"):
        assert run(Named("xab"))[f"transfer/{ACCURACY}"] < own[ACCURACY] - 0.2


def test_other_labels_or_weights_get_a_warning_and_no_saved_score(run):
    with pytest.warns(AtlasWarning, match=r"predict other labels: class \(classification\)"):
        metrics = run(Named(sign=-1, variable="mood"))
    assert f"transfer/{ACCURACY}" not in metrics
    assert "transfer/spectrum/held_out_mean" in metrics
    run.model.layers[0].weight.data *= 2
    with pytest.warns(AtlasWarning, match="is of other weights"):
        assert not any("transfer" in name for name in run(Named(sign=-1)))


def test_a_file_of_a_later_release_is_left_alone(make_trainer, tmp_path):
    (path := tmp_path / "probes" / "whitened_probe.pt").parent.mkdir()
    torch.save({"format": 2}, path)
    with pytest.warns(AtlasWarning, match="has format 2"):
        make_trainer(callbacks=LinearProbe("whitened", 1)).test(Stranger(), Named(), verbose=False)
    assert torch.load(path) == {"format": 2}
