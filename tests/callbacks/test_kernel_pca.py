import json
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.callbacks.discrepancy import Discrepancy
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.eigenbasis import Eigenbasis
from lightning_atlas.methods import DIMUA
from lightning_atlas.networks.patch_encoder import PatchEncoder
from lightning_atlas.spectral import alignment
from tests.callbacks.rings import (
    CHAIN,
    SIZE,
    VIEWS,
    GridRing,
    KernelTable,
    KnownRing,
    Ring,
    Table,
    draw_pairs,
)
from tests.callbacks.strangers import Transparent
from tests.spectral.chains import non_reversible_joint, singular_functions

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")

TRUE_H = CHAIN.eigenfunctions * CHAIN.eigenvalues.sqrt()


@pytest.fixture(autouse=True)
def _skip_slow_drawing(monkeypatch, request):
    if "figures" not in request.node.name:
        monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)


@pytest.fixture
def score(make_trainer):
    def run(model, data, *callbacks, **options):
        metrics = make_trainer(callbacks=list(callbacks), **options).test(
            model, data, verbose=False
        )
        return {name.removeprefix("test/"): value for name, value in metrics[0].items()}

    return run


def small(solver="auto", num_components=5, **options):
    sizes = {"num_pairs": 6000, "num_held_out_pairs": 3000, "num_landmarks": 256}
    return KernelPCA(solver, num_components, **sizes | options)


@pytest.mark.parametrize(
    ("solver", "model", "data", "error"),
    [
        ("exact", KernelTable, GridRing, 1e-6),
        ("nystrom", KernelTable, KnownRing, 0.04),
        ("rayleigh_ritz", Table, KnownRing, 0.01),
    ],
)
def test_each_solver_recovers_the_chain(score, solver, model, data, error):
    pca = small(compare_top=[3], num_pairs=60_000)
    metrics = score(model(), data(), Discrepancy(), pca)
    assert pca.plan.solver == solver
    assert metrics["spectrum/eigenvalue_error"] < error
    assert metrics["spectrum/alignment"] > 0.97
    assert metrics["spectrum/top_3/alignment"] > 0.9
    assert metrics["discrepancy/max_residual"] < 0.08
    assert ("spectrum/agreement" in metrics) == (solver != "exact")
    for row in pca.findings.tables["spectrum"][1:]:
        assert metrics[f"spectrum/eigenvalue_0{row['component']}"] == pytest.approx(
            row["eigenvalue"]
        )
        assert 0 < row["standard_error"] < 0.02
        assert row["held_out_eigenvalue"] == pytest.approx(row["true_eigenvalue"], abs=0.04)
    if solver != "rayleigh_ritz":  # Any 36 random features span every function of 36 views.
        assert metrics["untrained/spectrum/alignment"] < 0.4
        assert metrics["untrained/discrepancy/max_residual"] > 0.3


def test_a_kernel_without_a_scale_gets_one_from_the_pairs(score):
    model = KernelTable(factors=9.0, kernel_has_scale=False)
    assert score(model, GridRing(), small("exact"))["spectrum/eigenvalue_error"] < 0.02


def test_rayleigh_ritz_repairs_a_capped_spectrum_beside_the_kernel_pca_that_misses_it(
    score, tmp_path
):
    model = KernelTable(torch.nn.functional.normalize(TRUE_H))
    repair = small("rayleigh_ritz", features="kernel_embedding", name="repair")
    with pytest.warns(AtlasWarning, match="spectrum: The spectrum is capped.*rayleigh_ritz"):
        metrics = score(model, GridRing(), small(), repair, Discrepancy("repair"))
    assert metrics["repair/eigenvalue_error"] < 0.02 < 0.5 < metrics["spectrum/eigenvalue_error"]
    assert metrics["discrepancy/max_residual"] < 0.08
    assert {path.name for path in tmp_path.glob("*.pt")} == {
        "eigenbasis.pt",
        "repair_eigenbasis.pt",
    }


def test_cca_follows_the_data_and_recovers_the_svd(score, tmp_path):
    data, model = Ring(non_reversible_joint()), Table(torch.eye(SIZE))
    data.symmetric_pairs = False
    values, f, g = singular_functions(data.joint)
    metrics = score(model, data, small(num_components=3, num_held_out_pairs=9000), Discrepancy())
    basis = Eigenbasis.load(tmp_path / "eigenbasis.pt", model)
    assert basis.eigenvalues.tolist() == pytest.approx(values[:3].tolist(), abs=0.02)
    assert metrics["discrepancy/max_residual"] < 0.08
    signs = (basis(VIEWS[:6]) * f[:, :3]).sum(0).sign()
    assert (basis(VIEWS[:6]) - f[:, :3] * signs).abs().max() < 0.25
    assert (basis.positive_functions(VIEWS[:6]) - g[:, :3] * signs).abs().max() < 0.25


def test_the_gap_figures_find_a_planted_gap_and_see_data_that_differ(score):
    groups = torch.arange(SIZE) // 4
    joint = (groups[:, None] == groups) + 0.01  # Nine slow functions, and then none.
    metrics = score(
        Table(torch.eye(SIZE)),
        Ring(joint),
        small(num_components=32, num_pairs=30_000, num_held_out_pairs=9000),
    )
    assert metrics["spectrum/gap/cut"] == 9
    assert metrics["spectrum/gap/agreement"] > 0.98
    assert metrics["spectrum/gap/held_out_difference"] < 0.05

    class Drifting(Ring):
        def pair_batches(self, split, num_pairs, part=(0, 1)):
            order = torch.arange(SIZE).roll(2 if part == (2, 3) else 0)
            return draw_pairs(num_pairs, part[0], joint[order][:, order])

    metrics = score(Table(torch.eye(SIZE)), Drifting(), small(num_components=32))
    assert metrics["spectrum/gap/agreement"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (KernelTable(TRUE_H, torch.tensor([1] * 6 + [-1] * 30)), {}, "indefinite"),
        (KernelTable(factors=1.5), {}, r"Eigenvalue 1 is 1.500, outside \[0, 1\]"),
        (KernelTable(TRUE_H * (torch.arange(SIZE) < 3)), {}, "Only 3 of 5 components"),
        (Table(), {"num_held_out_pairs": 20}, "num_held_out_pairs"),
    ],
)
def test_rubbish_gets_a_warning(score, model, options, message):
    pca = small(**options)
    with pytest.warns(AtlasWarning, match=message):
        score(model, GridRing(), pca)
    assert len(pca.findings.warnings) == 1


def test_overfitting_gets_a_warning_even_when_the_pairs_are_many(score):
    copies = draw_pairs(60, 0, torch.ones(SIZE, SIZE)) * 30
    pca = small(train_loader=copies, test_loader=draw_pairs(3000, 1, torch.ones(SIZE, SIZE)))
    with pytest.warns(AtlasWarning, match="Too few pairs: .* lower on held-out pairs"):
        score(Table(), Ring(), pca)


def test_lower_eigenvalues_on_other_people_are_not_blamed_on_the_number_of_pairs(score):
    class People(Ring):
        def pair_batches(self, split, num_pairs, part=(0, 1)):
            joint = torch.ones(SIZE, SIZE) if split == "test" else CHAIN.p_positive
            return draw_pairs(num_pairs, part[0], joint)

        def budget(self):
            return {"held_out": "people"}

    score(Table(), People(), pca := small())
    assert not pca.findings.warnings
    assert any("lower on the held-out groups" in note for note in pca.findings.notes)


def test_an_eigenvalue_just_over_1_is_reported_without_a_warning(score):
    metrics = score(KernelTable(factors=1.01), GridRing(), small())
    assert metrics["spectrum/eigenvalue_01"] == pytest.approx(1.01)


def test_discrepancy_warns_of_a_kernel_that_is_too_small(score):
    with pytest.warns(AtlasWarning, match="discrepancy: Function 1 .* predicts 1.00"):
        metrics = score(KernelTable(factors=0.5), GridRing(), small(), Discrepancy())
    assert metrics["discrepancy/max_residual"] == pytest.approx(1, abs=1e-5)


def test_a_fault_is_shown_once_when_training_ends_and_history_is_kept(make_trainer):
    pca, model = small(), KernelTable(factors=1.5)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        trainer = make_trainer(callbacks=[pca], max_epochs=3)
        trainer.fit(model, GridRing())
        metrics = trainer.test(model, GridRing(), verbose=False)[0]
    ours = [str(warning.message) for warning in shown if warning.category is AtlasWarning]
    assert ours == pca.findings.warnings
    assert len(ours) == 1
    resumed = small()
    resumed.load_state_dict(json.loads(json.dumps(pca.state_dict())))
    assert list(resumed.history) == [0, 2, 4, 6]
    assert resumed.history[0] == pytest.approx(metrics["test/untrained/spectrum/alignment"])
    assert resumed.history[6] == pytest.approx(metrics["test/spectrum/alignment"])


def test_no_pair_is_encoded_twice_and_other_weights_get_their_own_basis(make_trainer, tmp_path):
    model, data = Table(CHAIN.eigenfunctions[:, 1:9]), KnownRing()
    trainer = make_trainer(callbacks=[Discrepancy(), small()], max_epochs=1)
    Table.encoded = 0
    trainer.fit(model, data)
    first = trainer.test(model, data, verbose=False)[0]
    needed = 2 * 2 * (6000 + 3000 + 3000)  # Model and control, both views, three splits.
    checks = 200 + 2 * 32  # A few rows show whether a model changed, and its control varies.
    assert needed <= Table.encoded < needed + checks

    trainer.save_checkpoint(tmp_path / "good.ckpt")
    model.lookup.weight.data = CHAIN.eigenfunctions[:, 5:13].T.float()
    assert trainer.test(model, data, verbose=False)[0]["test/spectrum/alignment"] < 0.3
    assert trainer.test(model, data, tmp_path / "good.ckpt", verbose=False)[0] == first
    assert trainer.test(model, KnownRing(seed=1), verbose=False)[0] != first


def test_plain_loaders_work_and_training_is_the_same_without_the_callbacks(make_trainer):
    def loader(seed):
        pairs = TensorDataset(*draw_pairs(1200, seed, batch_size=1200)[0])
        return DataLoader(pairs, 200, shuffle=True, generator=torch.Generator().manual_seed(seed))

    def train(measured):
        model, loaders = Table(), {"train_loader": loader(0), "val_loader": loader(1)}
        callbacks = [small(**loaders), Discrepancy()] if measured else []
        trainer = make_trainer(callbacks=callbacks, max_epochs=2, val_check_interval=3)
        trainer.fit(model, *loaders.values())
        return trainer, model

    trainer, model = train(measured=True)
    assert torch.equal(model.lookup.weight, train(measured=False)[1].lookup.weight)
    during_fit = float(trainer.callback_metrics["val/spectrum/held_out_eigenvalue_02"])
    assert during_fit == pytest.approx(float(CHAIN.eigenvalues[1]), abs=0.03)
    metrics = trainer.validate(model, loader(1), verbose=False)[0]
    assert metrics["val/spectrum/held_out_eigenvalue_02"] == during_fit
    with pytest.warns(AtlasWarning, match="Pass it a test_loader"):
        trainer.test(model, loader(2), verbose=False)


def test_the_saved_basis_is_that_of_the_last_weights(make_trainer, tmp_path):
    model = KernelTable()
    make_trainer(callbacks=[small()], max_steps=3).fit(model, GridRing())
    functions = Eigenbasis.load(tmp_path / "eigenbasis.pt", model)(VIEWS).double()
    products = functions.T @ (CHAIN.p_a[:, None] * functions)
    assert (products - torch.eye(5)).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("model", "data", "callbacks", "message"),
    [
        (Table(TRUE_H[:, :3]), Ring, [small()], "at most 4 can come from 3 features"),
        (KernelTable(TRUE_H[:, :3]), Ring, [small()], "at most 3 can come from a kernel"),
        (Table(), Ring, [small(max_features=2)], "raise max_features"),
        (KernelTable(), Ring, [small(num_landmarks=4)], "raise num_landmarks"),
        (KernelTable(), Ring, [small(num_landmarks=10**6)], "GB of memory"),
        (Table(), Ring, [small("nystrom")], "Table has none"),
        (KernelTable(), Ring, [small("exact")], "grid_inputs"),
        (Table(), Ring().train_dataloader, [small()], "found no pairs"),
        (Table(), Ring, [Discrepancy()], "Add one"),
        (Table(), Ring, [small(), Discrepancy("spectra")], "Did you mean 'spectrum'"),
        (Table(), Ring, [small(), Discrepancy(name="spectrum")], "Two callbacks"),
    ],
)
def test_what_cannot_work_is_refused_before_training(make_trainer, model, data, callbacks, message):
    trainer = make_trainer(callbacks=callbacks, max_epochs=1)
    with pytest.raises(InputError, match=message):
        trainer.fit(model, data())
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "nystroem"},
        {"num_components": 1},
        {"compare_top": [9]},
        {"cca": True, "solver": "exact"},
        {"name": "a/b"},
        {"train_loader": iter([])},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        KernelPCA(**options)


def test_figures_of_a_grid(make_trainer, tmp_path):
    trainer = make_trainer(callbacks=[small(num_components=3), Discrepancy()], max_epochs=1)
    trainer.fit(KernelTable(), GridRing())
    kinds = "eigenvalues", "alignment", "alignment_matrix", "eigenfunctions", "embedding"
    expected = {"discrepancy", *(f"spectrum_{kind}" for kind in kinds)}
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == expected


def test_figures_of_images_show_the_inputs_at_the_extremes(score, tmp_path, monkeypatch):
    from lightning_atlas.reporting.figures import spectrum as spectrum_figures

    drawn, draw = [], spectrum_figures.extremes_figure
    monkeypatch.setattr(spectrum_figures, "extremes_figure", lambda *a: drawn.append(a) or draw(*a))
    model = Table()
    score(model, Ring(), small(num_components=3), precision="bf16-mixed")
    assert (tmp_path / "figures" / "spectrum_extremes.png").is_file()
    with torch.autocast("cpu"):
        values = Eigenbasis.load(tmp_path / "eigenbasis.pt", model)(VIEWS)[:, 1:]
    most_extreme = drawn[0][0][:, :, 1]
    assert torch.equal(most_extreme[:, 0], VIEWS[values.argmin(0)])
    assert torch.equal(most_extreme[:, 1], VIEWS[values.argmax(0)])


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["exact", "nystrom", "rayleigh_ritz"])
def test_a_gpu_gives_the_cpus_numbers(score, solver):
    on_cpu, on_gpu = (
        score(
            KernelTable(), GridRing(), small(solver, num_pairs=60_000), accelerator=kind, devices=1
        )
        for kind in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def test_the_ridge_and_the_width_are_chosen_on_validation(score):
    def pairs(count):
        """Three slow features, and 200 faint ones of pure noise."""
        anchor, noise = torch.randn(2, count, 203)
        kept, size = 0.5 * (torch.arange(203) < 3), torch.where(torch.arange(203) < 3, 1, 0.1)
        return [(size * anchor, size * (kept * anchor + (1 - kept**2).sqrt() * noise))]

    loaders = {"train_loader": pairs(300), "test_loader": pairs(3000)}
    chosen = small(num_components=4, val_loader=pairs(300), **loaders)
    metrics = score(Transparent(), Ring(), chosen)
    assert metrics["spectrum/held_out_mean"] == pytest.approx(0.5, abs=0.05)
    with pytest.warns(AtlasWarning, match="Too few pairs"):
        unchosen = score(Transparent(), Ring(), small(num_components=4, **loaders))
    assert unchosen["spectrum/held_out_mean"] < 0.25


def test_wide_features_give_the_spectrum_of_their_principal_components(score, tmp_path):
    wide = Table(CHAIN.eigenfunctions[:, 1:9] @ torch.randn(8, 300, dtype=torch.float64))
    metrics = score(wide, KnownRing(), small(max_features=16, num_pairs=30_000))
    assert metrics["spectrum/eigenvalue_error"] < 0.02
    assert metrics["spectrum/agreement"] > 0.9
    functions = Eigenbasis.load(tmp_path / "eigenbasis.pt", wide)(VIEWS).detach()
    assert alignment(functions, CHAIN.eigenfunctions[:, :5], CHAIN.p_a) > 0.97


def test_an_input_that_is_in_several_ordered_pairs_is_encoded_once_a_split(score):
    data, Table.encoded = Ring(non_reversible_joint()), 0
    data.symmetric_pairs = False
    score(Table(torch.eye(SIZE)), data, small(num_components=3))
    assert Table.encoded < 100


def test_folding_a_wide_head_into_the_projection_changes_no_score(score, monkeypatch):
    def pairs(count):
        anchor, noise = torch.rand(2, count, 1, 20, 20)
        return [(anchor, anchor + 0.2 * noise)]

    encoder = PatchEncoder(1, [(4, 4, 4), (6, 2, 1), (8, 2, 2)])
    model = DIMUA(num_charts=2, chart_dim=40, encoder=encoder, input_shape=(1, 20, 20))
    loaders = {"train_loader": pairs(400), "val_loader": pairs(200), "test_loader": pairs(200)}
    fold, folded = DIMUA.projected, []

    def eigenvalues(projected):
        monkeypatch.setattr(DIMUA, "projected", projected)
        pca = small(num_components=3, max_features=8, baseline=False, **loaders)
        with warnings.catch_warnings(action="ignore"):
            metrics = score(model, DataLoader(pairs(8), batch_size=None), pca)
        return {name: value for name, value in metrics.items() if "eigenvalue" in name}

    quick = eigenvalues(lambda *given: folded.append(fold(*given)) or folded[-1])
    assert folded
    assert None not in folded
    assert quick == pytest.approx(eigenvalues(lambda *_: None), abs=1e-4)


def test_a_measurement_of_your_own_gets_the_basis_and_labelled_features(score):
    pca = small()

    class Own(Measurement):
        def measure(self, subject, split):
            rows = torch.arange(SIZE)
            features, labels = subject.encode_labelled([(VIEWS[own], own) for own in rows.split(5)])
            torch.testing.assert_close(features, subject.module(VIEWS))
            assert labels.equal(rows)
            functions = pca.basis_of(subject)(VIEWS)
            return {"own": alignment(functions, CHAIN.eigenfunctions[:, :5], CHAIN.p_a)}

    assert score(Table(), KnownRing(), pca, Own())["own"] > 0.97


def test_neighbours_in_a_loader_do_not_make_two_estimates_agree(score):
    def pairs():
        """32 equally slow processes, so the sample alone decides which ones lead."""
        rows = torch.randn(1600, 32).unfold(0, 100, 1) @ 0.95 ** torch.arange(100.0)
        return [(rows[:-1], rows[1:])]

    callback = small(num_components=8, train_loader=pairs(), test_loader=pairs())
    assert score(Transparent(), Ring(), callback)["spectrum/agreement"] < 0.6
