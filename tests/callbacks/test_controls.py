"""The control has none of the model's weights, however the model is wrapped, or is left out."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import (
    AtlasMonitor,
    Discrepancy,
    FeatureMonitor,
    KernelPCA,
    LinearProbe,
    RunReport,
)
from lightning_atlas.copies import forget_training
from lightning_atlas.data import ManifoldsDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.methods import SimCLRUA, VICReg
from lightning_atlas.networks.encoders import MLP
from tests.callbacks.strangers import Labelled, Stranger, loaders, pairs

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


def trained(kind=Stranger):
    model = kind()
    model.layers[0].weight.data = torch.eye(3, 6)
    model.layers[0].bias.data.zero_()
    return model


def with_compiled_layers(model):
    model.layers = torch.compile(model.layers, backend="eager")
    return model


def with_lambda(model):
    model.forward = lambda inputs: model.layers(inputs)
    return model


def with_layers_in_a_list(model):
    model.hidden = [model.layers.eval()]
    del model.layers
    model.forward = lambda inputs: model.hidden[0](inputs)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        with_compiled_layers,
        with_lambda,
        with_layers_in_a_list,
    ],
)
def test_wrapping_changes_no_score(make_trainer, wrap):
    plain, wrapped = (
        make_trainer(callbacks=FeatureMonitor(**loaders())).test(model, pairs(), verbose=False)[0]
        for model in (trained(), wrap(trained()))
    )
    assert wrapped == plain
    assert plain["test/untrained/knn/accuracy"] < plain["test/knn/accuracy"] - 0.1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_parametrized_layers_start_as_new_ones_do():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(400, 50), nn.BatchNorm1d(50)))
    scripted(5 + torch.randn(8, 400))
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(400, 50))
    forget_training(nn.ModuleList([scripted, normed]))
    linear, norm = scripted.children()
    for layer in (linear, normed):
        assert layer.weight.std().item() == pytest.approx((3 * 400) ** -0.5, rel=0.05)
    for name in ("weight", "bias", "running_mean", "running_var"):
        assert getattr(norm, name).equal(getattr(nn.BatchNorm1d(50), name))


def test_bare_parameters_keep_their_scale_and_a_spectral_norm_holds():
    tables = nn.ParameterList([3 * torch.randn(50, 40), torch.ones(40), torch.tensor(31.0)])
    learned, normed = tables[0].clone(), nn.utils.parametrizations.spectral_norm(nn.Linear(40, 30))
    forget_training(nn.ModuleList([tables, normed]))
    assert tables[0].std().item() == pytest.approx(3, rel=0.1)
    assert torch.cosine_similarity(tables[0].ravel(), learned.ravel(), 0).abs() < 0.1
    assert tables[1].eq(1).all()
    assert tables[2] != 31
    assert torch.linalg.matrix_norm(normed.eval().weight, 2).item() == pytest.approx(1, rel=0.1)


class CopiesItself(Stranger):
    def untrained_copy(self):
        return copy.deepcopy(self)


class HidesWeights(Stranger):
    def __init__(self):
        super().__init__()
        self.projection = torch.eye(6, 3).numpy()

    def forward(self, inputs):
        return torch.from_numpy(inputs.numpy() @ self.projection)


class StartsDead(Stranger):
    def reset_parameters(self):
        self.layers[0].weight.data *= 1e-7
        self.layers[0].bias.data.fill_(1)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(CopiesItself, "same outputs as"), (HidesWeights, "same outputs as"), (StartsDead, "every")],
)
def test_a_false_control_is_named_once_and_not_logged(make_trainer, kind, fault):
    probe = LinearProbe(max_epochs=1)
    callbacks = [FeatureMonitor(), probe, AtlasMonitor()]
    with pytest.warns(AtlasWarning, match=fault) as shown:
        (metrics,) = make_trainer(callbacks=callbacks).test(
            trained(kind), Labelled(), verbose=False
        )
    assert [warning.category for warning in shown].count(AtlasWarning) == 1
    assert {"test/knn/accuracy", "test/probe/f1", "test/majority/f1"} <= set(metrics)
    assert "untrained" not in str([metrics, probe.findings.tables])


def test_figures_and_the_report_do_without_a_control(make_trainer, tmp_path):
    callbacks = [Discrepancy(), KernelPCA(num_components=3), LinearProbe(max_epochs=1), RunReport()]
    with pytest.warns(AtlasWarning):
        (metrics,) = make_trainer(callbacks=callbacks).test(CopiesItself(), Labelled())
    assert not [name for name in metrics if "untrained" in name]
    assert "It is no control" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_basis_is_saved_even_if_another_callback_asks_for_it_first(make_trainer, tmp_path):
    callbacks = [Discrepancy(), KernelPCA(num_components=3)]
    for name in ("first", "second"):
        trainer = make_trainer(callbacks=callbacks, default_root_dir=tmp_path / name)
        trainer.test(trained(), Labelled(), verbose=False)
        assert (tmp_path / name / "eigenbasis.pt").is_file()
        assert (tmp_path / name / "untrained" / "eigenbasis.pt").is_file()


def test_a_start_that_is_blind_is_no_control(make_trainer):
    (model := Stranger()).layers[0].weight.data.zero_()
    trainer = make_trainer(max_steps=3, limit_val_batches=0, callbacks=FeatureMonitor(**loaders()))
    trainer.fit(model, pairs())
    with pytest.warns(AtlasWarning, match="same output for every input.*in a new module"):
        (metrics,) = trainer.test(model, pairs(), verbose=False)
    assert "untrained" not in str(metrics)


def test_a_quiet_start_of_the_data_costs_no_control(make_trainer):
    signal = torch.randn(1500, 4)
    signal[:300] *= 1e-5
    batches = DataLoader(TensorDataset(signal[:-1], signal[1:]), 128)
    callback = KernelPCA(num_components=3, train_loader=batches, test_loader=batches)
    with warnings.catch_warnings(action="ignore"):
        (metrics,) = make_trainer(callbacks=callback).test(VICReg(), batches, verbose=False)
    assert "test/untrained/spectrum/held_out_mean" in metrics


def test_an_atlas_that_uses_one_chart_keeps_its_control(make_trainer):
    data = ManifoldsDataModule([1, 2], seed=0)
    monitor = AtlasMonitor(num_samples=100, label=data.label_variables()[0].name)
    trainer = make_trainer(callbacks=monitor, limit_test_batches=1)
    model = SimCLRUA(
        num_charts=1, chart_dim=4, encoder=MLP(data.pair_batches("val", 1)[0].anchor.shape[1], [8])
    )
    (metrics,) = trainer.test(model, data, verbose=False)
    assert "test/untrained/atlas/charts_in_use" in metrics


def test_a_control_with_tiny_features_counts(make_trainer):
    (model := trained()).gain = 1e-9
    trainer = make_trainer(callbacks=FeatureMonitor(**loaders()))
    assert trainer.test(model, pairs(), verbose=False)[0]["test/untrained/knn/accuracy"] > 0.4


class Slow(Stranger):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)


def test_the_control_is_the_model_that_the_fit_started_from(make_trainer, tmp_path):
    model, monitor = trained(Slow), FeatureMonitor(**loaders())
    del model.layers[1]
    trainer = make_trainer(max_steps=1, limit_val_batches=0, callbacks=monitor)
    trainer.fit(model, pairs())
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    (after_fit,) = trainer.test(model, pairs(), verbose=False)
    assert after_fit["test/untrained/knn/accuracy"] == after_fit["test/knn/accuracy"] > 0.85
    assert monitor.findings.control == "starting weights"

    later = make_trainer(callbacks=(monitor := FeatureMonitor(**loaders())))
    (unknown,) = later.test(twin := copy.deepcopy(model), pairs(), verbose=False)
    assert unknown["test/untrained/knn/accuracy"] < 0.75
    assert monitor.findings.control == "random weights"
    assert later.test(twin, pairs(), path, verbose=False) == [after_fit]


@pytest.mark.parametrize("encoder", [None, MLP(6, [4])])
def test_a_method_carries_its_start_and_stores_it_only_if_no_seed_gives_it(
    make_trainer, tmp_path, encoder
):
    def first_rank(model):
        trainer = make_trainer(callbacks=(monitor := FeatureMonitor(**loaders())))
        trainer.test(model, DataLoader(views, batch_size=None), verbose=False)
        return monitor.findings

    views = [(batch, batch + 0.1) for batch, _ in pairs()]
    model = VICReg(encoder=encoder, input_shape=[6])
    for generation in ("from the seed", "from a trained model"):
        before = first_rank(model).scores["effective_rank"].value
        trainer = make_trainer(max_steps=3, limit_val_batches=0)
        trainer.fit(model, DataLoader(views, batch_size=None))
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
        after = first_rank(model := VICReg.load_from_checkpoint(path))
        assert after.control == "starting weights"
        assert after.scores["effective_rank"].control == before
        assert after.scores["effective_rank"].value != before
        is_stored = torch.load(path)["lightning_atlas_start"]["weights"] is not None
        assert is_stored == (encoder is not None or generation == "from a trained model")


class Adapters(Stranger):
    """It saves only what it trains, as modules with a frozen base often do."""

    def __init__(self):
        super().__init__()
        self.layers[0].weight.requires_grad_(False)
        self.strict_loading = False

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return {name: value for name, value in state.items() if name != "layers.0.weight"}


def test_a_module_that_saves_only_some_weights_has_its_start_as_control(make_trainer):
    def accuracies(model, trains):
        trainer = make_trainer(callbacks=FeatureMonitor(**loaders()), max_steps=2)
        if trains:
            trainer.fit(model, pairs(), pairs())
        found = trainer.test(model, pairs(), verbose=False)[0]
        return found["test/knn/accuracy"], found["test/untrained/knn/accuracy"]

    model = trained(Adapters)
    start, random = accuracies(copy.deepcopy(model), trains=False)
    assert accuracies(model, trains=True)[1] == start > random
