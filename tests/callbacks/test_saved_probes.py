"""`test` on other data, from Python."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import KernelPCA, LinearProbe
from lightning_atlas.contracts import Variable
from lightning_atlas.errors import AtlasWarning, InputError
from tests.callbacks.strangers import Labelled, Stranger, pairs, samples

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
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)
    model = Stranger()
    make_trainer(max_epochs=1, callbacks=callbacks()).fit(model, Named())
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}
    assert len(files) == 7

    def test(data):
        (metrics,) = make_trainer(callbacks=callbacks()).test(model, data, verbose=False)
        assert {path: path.read_bytes() for path in files} == files
        return {name.removeprefix("test/"): value for name, value in metrics.items()}

    test.model = model
    return test


def test_on_other_data_the_plain_scores_are_of_the_runs_own_fits(run):
    own = run(Named())
    assert not any("refitted" in name or "shift" in name for name in own)
    other = run(Named(sign=-1))
    assert other[ACCURACY] < 0.2 < 0.7 < other[f"refitted/{ACCURACY}"]
    assert other["refitted/eigenfunction_probe/accuracy"] != other["eigenfunction_probe/accuracy"]
    assert other["spectrum/eigenvalue_02"] == own["spectrum/eigenvalue_02"]
    for name in (ACCURACY, "spectrum/held_out_mean", "refitted/spectrum/held_out_mean"):
        assert f"untrained/{name}" in other
    assert "shift/alignment" in other


def test_classes_are_matched_by_name(run):
    own, reordered = run(Named()), run(Named("cab"))
    for name in (ACCURACY, "eigenfunction_probe/accuracy", "majority/accuracy"):
        assert reordered[name] == own[name]
    assert f"refitted/{ACCURACY}" in reordered
    assert reordered[f"untrained/{ACCURACY}"] == own[f"untrained/{ACCURACY}"]
    assert run(Named("bc"))[ACCURACY] > 0.7
    with pytest.warns(AtlasWarning, match=r"never saw count as wrong.*class \(\d\d.\d% of rows"):
        assert run(Named("xab"))[ACCURACY] < own[ACCURACY] - 0.2


@pytest.mark.parametrize("order", [1, -1])
def test_true_and_false_are_the_classes_one_and_zero(make_trainer, order):
    spelt, digits = Named("ab"), Named("ab")
    spelt.names, digits.names = ("False", "TRUE"), ("0", "1")
    (trained, other), model = [spelt, digits][::order], Stranger()
    trainer = make_trainer(max_epochs=1, callbacks=LinearProbe("whitened", 4))
    trainer.fit(model, trained)
    assert trainer.test(model, other, verbose=False)[0][f"test/{ACCURACY}"] > 0.7


def test_other_labels_get_a_warning_and_no_plain_score(run):
    with pytest.warns(AtlasWarning, match=r"predict other labels: class \(classification\)"):
        metrics = run(Named(sign=-1, variable="mood"))
    assert ACCURACY not in metrics
    assert {"spectrum/held_out_mean", f"refitted/{ACCURACY}"} <= set(metrics)


def test_a_fit_that_never_validated_still_has_its_own_probe(make_trainer):
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, callbacks=LinearProbe("whitened", 4))
    trainer.fit(model := Stranger(), Named())
    (metrics,) = trainer.test(model, Named(sign=-1), verbose=False)
    assert metrics[f"test/{ACCURACY}"] < 0.2 < 0.7 < metrics[f"test/refitted/{ACCURACY}"]


def test_other_weights_of_a_run_get_only_refitted_scores(make_trainer, tmp_path):
    trainer = make_trainer(max_epochs=1, callbacks=LinearProbe("whitened", 4))
    trainer.fit(model := Stranger(), Named())
    model.layers[0].weight.data *= 2
    trainer.save_checkpoint(path := tmp_path / "checkpoints" / "other.ckpt")
    trainer = make_trainer(callbacks=LinearProbe("whitened", 4))
    with pytest.warns(AtlasWarning, match="only refitted/ scores"):
        (metrics,) = trainer.test(model, Named(sign=-1), path, verbose=False)
    assert all("refitted/" in name for name in metrics)


def test_other_weights_get_the_fits_of_their_test_on_the_training_data(make_trainer, tmp_path):
    def trainer(name, **options):
        probe = LinearProbe("whitened", 4, **options)
        return make_trainer(max_epochs=1, callbacks=probe, default_root_dir=tmp_path / name)

    (first := trainer("run")).fit(model := Stranger(), Named())
    model.layers[0].weight.data *= 2
    first.save_checkpoint(path := tmp_path / "run" / "checkpoints" / "other.ckpt")
    trainer("another").test(Stranger(), Named("cab"), path, verbose=False)
    (before,) = trainer("before").test(Stranger(), Named(sign=-1), path, verbose=False)
    assert f"test/{ACCURACY}" not in before
    (own,) = trainer("own", whitened_ridge=1e3).test(Stranger(), Named(), path, verbose=False)
    (after,) = trainer("after").test(Stranger(), Named(sign=-1), path, verbose=False)
    assert after[f"test/{ACCURACY}"] < 0.2 < 0.7 < after[f"test/refitted/{ACCURACY}"]
    # The same test rows as other data: the model's and the control's probes are both the test's.
    (same := Named()).splits["train"] = Named(sign=-1).splits["train"]
    (again,) = trainer("again").test(Stranger(), same, path, verbose=False)
    for name in (f"test/{ACCURACY}", f"test/untrained/{ACCURACY}"):
        assert again[name] == own[name]


def test_a_file_of_a_later_release_is_left_alone(make_trainer, tmp_path):
    (path := tmp_path / "probes" / "whitened_probe.pt").parent.mkdir()
    torch.save({"format": 2}, path)
    with pytest.raises(InputError, match="has format 2"):
        make_trainer(callbacks=LinearProbe("whitened", 1)).test(Stranger(), Named(), verbose=False)
    assert torch.load(path) == {"format": 2}


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_refit_is_named_even_if_the_fit_saved_no_probe(make_trainer, tmp_path, from_checkpoint):
    model, path = Stranger(), tmp_path / "last.ckpt" if from_checkpoint else None
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, callbacks=[LinearProbe("whitened")])
    trainer.fit(model, Named())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    tester = make_trainer(callbacks=[LinearProbe("whitened")])
    (metrics,) = tester.test(Stranger() if path else model, Named(sign=-1), path, verbose=False)
    assert f"test/refitted/{ACCURACY}" in metrics
    assert f"test/{ACCURACY}" not in metrics


def test_the_training_rows_in_another_order_and_batching_are_no_other_data(make_trainer):
    class Rearranged(Named):
        def labelled_batches(self, split):
            inputs, labels = (part.flip(0).split(7) for part in self.splits[split])
            return list(zip(inputs, labels, strict=True))

    model = Stranger()
    make_trainer(max_epochs=1, callbacks=[LinearProbe("whitened")]).fit(model, Named())
    (metrics,) = make_trainer(callbacks=[LinearProbe("whitened")]).test(model, Rearranged())
    assert f"test/{ACCURACY}" in metrics
    assert not any("refitted" in name for name in metrics)


@pytest.mark.parametrize("is_other", [False, True])
def test_pairs_are_known_by_all_their_rows_at_any_batch_size(make_trainer, is_other):
    def spectrum(has_other_end, batch_size):
        inputs = samples(600, 0)[0]
        inputs[500:] += has_other_end
        loader = DataLoader(TensorDataset(inputs, inputs + 0.1 * samples(600, 7)[0]), batch_size)
        return KernelPCA(num_components=2, train_loader=loader, test_loader=loader)

    make_trainer(max_steps=1, callbacks=[spectrum(False, 64)]).fit(model := Stranger(), pairs())
    tester = make_trainer(callbacks=[spectrum(is_other, 50)])
    (metrics,) = tester.test(model, pairs(), verbose=False)
    assert "test/spectrum/held_out_mean" in metrics
    assert ("test/refitted/spectrum/held_out_mean" in metrics) == is_other
