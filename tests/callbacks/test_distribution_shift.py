import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_atlas.callbacks import DistributionShift, Eigenbasis, KernelPCA, LinearProbe
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.spectral import FiniteChain, alignment
from lightning_atlas.spectral.spectrum import Spectrum
from tests.callbacks.rings import CHAIN, SIZE, VIEWS, GridRing, KernelTable, Ring, Table, draw_pairs
from tests.callbacks.strangers import Labelled, Stranger, Transparent, loaders, pairs
from tests.spectral.chains import listed_pairs, non_reversible_joint

pytestmark = pytest.mark.filterwarnings("ignore")

TARGET = FiniteChain((-torch.arange(SIZE) / 9.0).softmax(0), CHAIN.p_a_given_z)
SAVED, Q = CHAIN.leading_eigenfunctions(5), TARGET.p_a


def exact_pairs(joint):
    """Each pair as often as its probability says, so that only rounding is left as error."""
    anchor, positive = listed_pairs(joint, 40_000)
    return list(zip(VIEWS[anchor].split(10_000), VIEWS[positive].split(10_000), strict=True))


@pytest.fixture
def score(make_trainer, monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)

    def run(model, data, *callbacks):
        (metrics,) = make_trainer(callbacks=list(callbacks)).test(model, data, verbose=False)
        return {name.removeprefix("test/"): value for name, value in metrics.items()}

    return run


def test_every_diagnostic_is_that_of_the_exact_chains(score):
    source, target = exact_pairs(CHAIN.p_positive), exact_pairs(TARGET.p_positive)
    sizes = {"num_pairs": 50_000, "num_held_out_pairs": 50_000}
    spectrum = KernelPCA("rayleigh_ritz", 5, train_loader=source, test_loader=source, **sizes)
    shift = DistributionShift(train_loader=target, test_loader=target)
    metrics = score(Table(torch.eye(SIZE)), Ring(), spectrum, shift)

    centred = (SAVED - Q @ SAVED)[:, 1:]
    correlations = (centred * (TARGET.p_positive @ centred)).sum(0) / (Q @ centred**2)
    gram = SAVED.T @ Q.diag() @ SAVED
    on_span = torch.linalg.solve(*(centred.T @ p @ centred for p in (Q.diag(), TARGET.p_positive)))
    expected = {
        "shift/alignment": alignment(SAVED, TARGET.leading_eigenfunctions(5), Q),
        "shift/orthonormality_error": (torch.linalg.eigvalsh(gram) - 1).square().mean().sqrt(),
        "transfer/spectrum/held_out_mean": on_span.diagonal().mean(),
        "transfer/spectrum/held_out_eigenvalue_02": correlations[0],
        "refitted/spectrum/held_out_mean": TARGET.eigenvalues[1:5].mean(),
    }
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(float(value), abs=0.01), name
        assert f"untrained/{name}" in metrics
    assert metrics["shift/alignment"] < 0.97
    assert metrics["shift/orthonormality_error"] > 0.5


def test_one_loader_gives_what_it_can(score):
    target = draw_pairs(3000, 0, TARGET.p_positive)
    shifts = [
        DistributionShift(test_loader=[anchor for anchor, _ in target], name="inputs"),
        DistributionShift(test_loader=target, name="pairs"),
        DistributionShift(test_loader=draw_pairs(3000, 0), name="same"),
    ]
    metrics = score(
        KernelTable(), GridRing(), KernelPCA("exact", 5, num_held_out_pairs=999), *shifts
    )
    assert [n for n in metrics if n.startswith("inputs/")] == ["inputs/shift/orthonormality_error"]
    error = metrics["pairs/shift/orthonormality_error"]
    assert metrics["inputs/shift/orthonormality_error"] == error
    assert error > 4 * metrics["same/shift/orthonormality_error"]
    assert metrics["same/shift/alignment"] > 0.99
    assert not any("refitted" in name for name in metrics)  # It would not be held out.


def test_a_saved_probe_fails_where_a_refitted_one_does_not(score):
    flipped = {name: [(-x, y) for x, y in loader] for name, loader in loaders().items()}
    probe = LinearProbe("whitened", 4, **loaders())
    same = DistributionShift(test_loader=loaders()["test_loader"], name="same")
    metrics = score(Transparent(), pairs(), DistributionShift(**flipped), probe, same)
    assert metrics["same/transfer/whitened_probe/accuracy"] == metrics["whitened_probe/accuracy"]
    assert metrics["transfer/whitened_probe/accuracy"] < 0.05
    assert metrics["refitted/whitened_probe/accuracy"] > 0.85
    assert metrics["transfer/majority/accuracy"] == metrics["majority/accuracy"]


class Windows(Transparent):
    def forward(self, inputs):
        return inputs.flatten(1)


def test_adapting_undoes_a_change_of_gain_and_offset_without_labels(score):
    def recording(seed, gain=1, offset=0):
        rng = np.random.default_rng(seed)
        angle = np.arange(2400) / 9
        signal = np.stack([np.sin(angle), np.cos(angle)], 1) + 0.1 * rng.normal(size=(2400, 2))
        labels = {"quarter": (angle // (np.pi / 2) % 4).astype(int)}
        return SequenceDataModule.from_arrays(gain * signal + offset, labels, window=1)

    others = [
        DistributionShift(data=recording(1, 2, 3), align=align, name=align)
        for align in ("rotation", "regression")
    ]
    source = KernelPCA(num_components=3), LinearProbe((), eigenfunctions=3)
    metrics = score(Windows(), recording(0), *source, *others)
    probe = "eigenfunction_probe/accuracy"
    assert metrics[f"rotation/transfer/{probe}"] < 0.5  # It got the training data's scaling.
    assert metrics[f"rotation/adapted/{probe}"] > 0.9
    assert metrics[f"rotation/refitted/{probe}"] > 0.9
    assert metrics[f"regression/adapted/{probe}"] == metrics[f"regression/transfer/{probe}"]


@pytest.mark.parametrize("uses_kernel", [False, True])
def test_an_adapted_basis_is_the_nearest_one_of_the_new_chain(uses_kernel, tmp_path):
    model, landmarks = KernelTable(torch.eye(SIZE)), torch.eye(SIZE).double()
    spectrum = Spectrum(
        CHAIN.eigenvalues[:5], SAVED, torch.zeros(5).double(), landmarks if uses_kernel else None
    )
    old = Eigenbasis(model, spectrum, "kernel_embedding" if uses_kernel else "representation")
    exact = TARGET.leading_eigenfunctions(5)
    overlap = exact.T @ Q.diag() @ SAVED
    left, _, right = torch.linalg.svd(overlap[1:, 1:])
    for align, mixing in (
        ("rotation", torch.block_diag(torch.ones(1, 1), left @ right)),
        ("regression", overlap),
    ):
        old.adapt(exact_pairs(TARGET.p_positive), align).save(tmp_path / "new.pt")
        new = Eigenbasis.load(tmp_path / "new.pt", model)
        assert (Q @ (new(VIEWS).detach() - exact @ mixing) ** 2).max() < 0.002
        centred = (exact[:, 1:] @ mixing[1:])[:, 1:]
        correlations = 1 - TARGET.discrepancy(centred) / (2 * Q @ centred**2)
        assert_close(new.eigenvalues[1:], correlations, atol=0.01, rtol=0)


def test_adapting_to_the_same_ordered_pairs_changes_nothing(make_trainer, tmp_path):
    batches, model = exact_pairs(non_reversible_joint()), Table(torch.eye(SIZE)[:, :6])
    spectrum = KernelPCA(num_components=3, cca=True, num_pairs=50_000, train_loader=batches)
    make_trainer(callbacks=spectrum).test(model, Ring(), verbose=False)
    old = Eigenbasis.load(tmp_path / "eigenbasis.pt", model)
    new = old.adapt(batches)
    assert_close(new(VIEWS[:6]), old(VIEWS[:6]))
    assert_close(new.positive_functions(VIEWS[:6]), old.positive_functions(VIEWS[:6]))
    assert_close(new.eigenvalues, old.eigenvalues)
    with pytest.raises(InputError, match="pairs is empty"):
        old.adapt([])


def test_what_cannot_be_measured_is_refused_before_training(make_trainer):
    with pytest.raises(InputError, match="needs the other data"):
        DistributionShift(train_loader=pairs())
    mixed = DistributionShift(draw_pairs(9, 0), test_loader=pairs())
    for shift, message in ((DistributionShift(**loaders()), "Add KernelPCA"), (mixed, "kinds")):
        with pytest.raises(InputError, match=message):
            make_trainer(callbacks=shift, max_steps=1).fit(Stranger(), pairs(), pairs())


def test_labelled_loaders_need_no_validation_split(score):
    own, other = loaders(), loaders()
    del other["val_loader"]
    probe, shift = LinearProbe("whitened", **own), DistributionShift(**other)
    assert "transfer/whitened_probe/accuracy" in score(Stranger(), Ring(), probe, shift)


def test_data_may_load_its_splits_by_stage(score):
    class Staged(Labelled):
        def __init__(self):
            super().__init__()
            self.stored, self.splits = self.splits, {}

        def setup(self, stage):
            self.splits |= {s: self.stored[s] for s in (["train", "val"], ["test"])[stage != "fit"]}

    found = score(Transparent(), Labelled(), LinearProbe(), DistributionShift(data=Staged()))
    plain, staged = (score(Transparent(), data, LinearProbe()) for data in (Labelled(), Staged()))
    assert staged == plain
    assert found["refitted/probe/accuracy"] == found["probe/accuracy"]


@pytest.mark.parametrize("call", ["fit", "test"])
def test_one_loader_cannot_serve_probes_of_different_labels(make_trainer, call):
    of_sums = LinearProbe("converged", name="sum", task="regression", **loaders(regression=True))
    shift = DistributionShift(test_loader=loaders()["test_loader"])
    trainer = make_trainer(max_epochs=1, callbacks=[LinearProbe(**loaders()), of_sums, shift])
    with pytest.raises(InputError, match="different labelled data"):
        getattr(trainer, call)(Stranger(), pairs())
    assert trainer.global_step == 0


def test_one_loader_serves_probes_of_fewer_and_more_labels(make_trainer):
    few = loaders() | {name: list(loaders()[name])[:1] for name in ("train_loader", "val_loader")}
    probes = (
        LinearProbe("converged", **loaders(shuffle=True)),
        LinearProbe("converged", name="few", **few),
    )
    shift = DistributionShift(test_loader=loaders()["test_loader"])
    (metrics,) = make_trainer(callbacks=[*probes, shift]).test(Stranger(), pairs(), verbose=False)
    assert metrics["test/transfer/few/probe/accuracy"] == metrics["test/few/probe/accuracy"]
