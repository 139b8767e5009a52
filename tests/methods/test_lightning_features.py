"""Several loaders, the Tuner, and batches of other forms and sizes."""

import copy
from functools import partial

import pytest
import torch
from lightning import Callback, LightningDataModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    LambdaCallback,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.control import make_control
from lightning_atlas.methods import (
    DIMUA,
    EdgePrediction,
    KernelContrastive,
    NeuralEF,
    SimCLR,
    SpIN,
    VICReg,
)


def views(count=32, shape=(6,), seed=0):
    first, noise = torch.rand(2, count, *shape, generator=torch.Generator().manual_seed(seed))
    return first, 0.9 * first + 0.1 * noise


def pairs(count=32, shape=(6,), seed=0, batch_size=8):
    return DataLoader(TensorDataset(*views(count, shape, seed)), batch_size)


def small(**options):
    return VICReg(hidden_widths=[], embedding_dim=4, **options)


def rates(trainer):
    return [group["lr"] for group in trainer.optimizers[0].param_groups]


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("command", "stage"), [("validate", "val"), ("test", "test")])
def test_each_of_several_loaders_scores_as_it_does_alone(make_trainer, command, stage):
    model, loaders = SimCLR(4), [pairs(), pairs(16, seed=1)]  # Built for images until it sees data.
    together = getattr(make_trainer(), command)(model, loaders, verbose=False)
    for index, loader in enumerate(loaders):
        (alone,) = getattr(make_trainer(), command)(model, loader, verbose=False)
        assert together[index][f"{stage}/loss/dataloader_idx_{index}"] == alone[f"{stage}/loss"]


def test_several_loaders_are_predicted(make_trainer):
    model = small()
    _, second = make_trainer().predict(model, [pairs(), pairs(16, seed=1)])
    torch.testing.assert_close(torch.cat(second), model.eval()(views(16, seed=1)[0]))


def test_a_plateau_is_judged_on_the_first_loader(make_trainer):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(small(lr_scheduler=ReduceLROnPlateau), pairs(), [pairs(seed=1), pairs(seed=2)])
    best = trainer.lr_scheduler_configs[0].scheduler.best
    assert best == trainer.callback_metrics["val/loss/dataloader_idx_0"]


def test_a_second_training_loader_is_not_dropped_in_silence(make_trainer):
    with pytest.raises(InputError, match="several training loaders"):
        make_trainer(max_steps=1).fit(small(), [pairs(), pairs(seed=1)])


SEARCHED = {
    "default optimizer": (small, (6,)),
    "negative loss": (partial(KernelContrastive, head="linear", loss="spectral"), (6,)),
    "scalars apart": (partial(KernelContrastive, head="hypersphere", loss="nt_logistic"), (6,)),
    "NeuralEF": (partial(NeuralEF, num_eigenfunctions=3), (6,)),
    "SpIN": (partial(SpIN, num_eigenfunctions=3), (6,)),
    "shared chart": (partial(DIMUA, num_charts=2, chart_dim=4), (1, 24, 24)),
    "edges": (partial(EdgePrediction, 4, num_edges=16), (1, 12, 12)),
    "corners": (partial(EdgePrediction, 4, num_edges=16, num_shapes=8, num_cells=8), (1, 12, 12)),
}


@pytest.mark.parametrize(("make", "shape"), SEARCHED.values(), ids=SEARCHED)
def test_a_rate_search_changes_nothing_but_the_rate(make_trainer, make, shape):
    torch.manual_seed(0)
    model, trainer, loader = make(), make_trainer(max_steps=2), pairs(8, shape)
    search = Tuner(trainer).lr_find(model, loader, num_training=20, max_lr=0.01)
    assert len(search.results["loss"]) == 20
    assert len(set(search.results["loss"])) > 10
    trainer.fit(model, loader)
    torch.manual_seed(0)
    plain = make(learning_rate=search.suggestion())
    make_trainer(max_steps=2).fit(plain, loader)
    assert_same_weights(model, plain)


def test_a_search_may_diverge(make_trainer):
    model, trainer = small(optimizer=partial(SGD, lr=1e-3)), make_trainer(max_steps=2)
    options = {"num_training": 30, "max_lr": 1e12, "early_stop_threshold": None}
    search = Tuner(trainer).lr_find(model, pairs(), pairs(), update_attr=False, **options)
    assert not torch.tensor(search.results["loss"][-1]).isfinite()
    trainer.fit(model, pairs())
    assert rates(trainer) == [1e-3]


def test_your_own_groups_take_the_found_rate_and_keep_their_ratio(make_trainer):
    def two_groups(weights):
        return AdamW([{"params": weights[:1], "lr": 1e-4}, {"params": weights[1:]}], lr=1e-3)

    model, trainer = small(optimizer=two_groups), make_trainer(max_steps=1)
    found = Tuner(trainer).lr_find(model, pairs(), num_training=20, max_lr=0.01).suggestion()
    trainer.fit(model, pairs())
    assert rates(trainer) == pytest.approx([found / 10, found])
    assert model.hparams.optimizer["init_args"]["lr"] == found


def test_the_finder_as_a_callback_reaches_the_schedule(make_trainer):
    halved = partial(LambdaLR, lr_lambda=lambda _: 0.5)
    model = KernelContrastive(
        head="hypersphere", loss="nt_logistic", optimizer=AdamW, lr_scheduler=halved
    )
    finder = LearningRateFinder(num_training_steps=20, max_lr=0.01)
    trainer = make_trainer(max_steps=2, callbacks=[finder])
    trainer.fit(model, pairs())
    assert rates(trainer) == [finder.optimal_lr.suggestion() / 2, model.scalar_learning_rate / 2]


def test_a_checkpoint_from_before_the_first_step_allows_any_batch_size(make_trainer, tmp_path):
    """`Tuner.scale_batch_size` saves one, changes the size, and loads it."""
    model, trainer = small(), make_trainer(max_steps=0, limit_train_batches=0)
    trainer.fit(model, RegionsDataModule(batch_size=4))
    trainer.save_checkpoint(tmp_path / "start.ckpt")
    later = make_trainer(max_steps=1)
    later.fit(model, RegionsDataModule(batch_size=8), ckpt_path=tmp_path / "start.ckpt")
    assert (later.global_step, later.train_dataloader.batch_size) == (1, 8)


class Dicts(LightningDataModule):
    def train_dataloader(self):
        return DataLoader([{"a": a, "b": b} for a, b in zip(*views(), strict=True)], 8)


class Unpacked(Dicts):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["a"], batch["b"]


def test_dict_batches_train_once_a_hook_makes_them_pairs(make_trainer):
    model = small()
    plain = copy.deepcopy(model)
    with pytest.raises(InputError, match="not a dict"):
        make_trainer(max_steps=2).fit(small(), Dicts())
    make_trainer(max_steps=2).fit(model, Unpacked())
    make_trainer(max_steps=2).fit(plain, pairs())
    assert_same_weights(model, plain)


def test_heads_are_never_built_behind_the_optimizer(make_trainer):
    class ReadsDicts(VICReg):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["a"], batch["b"]), batch_idx)

    with pytest.raises(InputError, match="input_shape"):
        make_trainer(max_steps=1).fit(ReadsDicts(nn.Linear(6, 4)), Dicts())


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("make", [small, partial(SimCLR, 4), KernelContrastive])
def test_a_last_batch_of_one_is_as_if_dropped(make_trainer, make):
    model, data = make(), TensorDataset(*views(17))
    plain = copy.deepcopy(model)
    trainer, plain_trainer = make_trainer(max_epochs=2), make_trainer(max_epochs=2)
    with pytest.warns(AtlasWarning, match="batch of one is skipped"):
        trainer.fit(model, DataLoader(data, 8), DataLoader(data, 8))
    plain_trainer.fit(plain, *[DataLoader(data, 8, drop_last=True)] * 2)
    assert_same_weights(model, plain)
    assert trainer.callback_metrics["val/loss"] == plain_trainer.callback_metrics["val/loss"]
    with pytest.raises(InputError, match="batch_size to 2"):
        make_trainer(max_steps=1).fit(make(), DataLoader(data, 1))


class Thaw(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.encoder.requires_grad_(trainer.current_epoch > 0)


class Finetune(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.encoder)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.encoder, optimizer)


def test_weights_that_are_unfrozen_on_the_way_are_trained_or_refused(make_trainer):
    model = small(encoder=nn.Linear(6, 5).requires_grad_(False))
    start, settings = model.encoder.weight.clone(), {"max_steps": 6, "limit_val_batches": 0}
    with pytest.raises(InputError, match="unfrozen during the fit"):
        make_trainer(callbacks=[Thaw()], **settings).fit(model, pairs())
    make_trainer(callbacks=[Finetune()], **settings).fit(model, pairs())
    assert not model.encoder.weight.equal(start)
    model.encoder.requires_grad_(False)  # It still has the gradients of the last step.
    make_trainer(**settings).fit(model, pairs())


def test_a_checkpoint_keeps_a_scheduler_that_runs_by_epoch(make_trainer, tmp_path):
    model = SpIN(lr_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    model.lr_scheduler_interval = "epoch"
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, RegionsDataModule(batch_size=16))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = SpIN.load_from_checkpoint(tmp_path / "a.ckpt")
    assert loaded.configure_optimizers()["lr_scheduler"]["interval"] == "epoch"


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_stochastic_averaging_reaches_layers_that_follow_the_data(make_trainer):
    model, seen = KernelContrastive(), []
    watch = LambdaCallback(on_train_epoch_start=lambda *_: seen.append(flat(model)))
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
    make_trainer(max_epochs=3, callbacks=[watch, averaging]).fit(model, pairs())
    torch.testing.assert_close(flat(model), torch.stack(seen).mean(0))


def test_pruning_reaches_layers_that_follow_the_data_and_not_the_control(make_trainer):
    def fit(encoder):
        pruning = ModelPruning("l1_unstructured", amount=0.5, make_pruning_permanent=False)
        make_trainer(max_epochs=1, callbacks=pruning).fit(model := small(encoder=encoder), pairs())
        return model

    assert any(name.endswith("_mask") for name in fit(None).state_dict())
    start = copy.deepcopy(encoder := nn.Linear(6, 4))
    assert make_control(fit(encoder))[0](inputs := views()[0]).equal(start(inputs))


def test_pruning_filters_its_choice_once(make_trainer):
    class SparesTheFirst(ModelPruning):
        def filter_parameters_to_prune(self, parameters_to_prune):
            return parameters_to_prune[1:]

    pruning = SparesTheFirst("l1_unstructured", parameter_names=["weight"])
    make_trainer(max_epochs=1, callbacks=pruning).fit(model := small(input_shape=[6]), pairs())
    assert [bool(model.encoder[place].weight.all()) for place in (1, 3)] == [True, False]


def test_pruning_of_layers_that_the_data_replaces_is_refused(make_trainer):
    with pytest.raises(InputError, match="input_shape="):
        make_trainer(max_steps=1, callbacks=ModelPruning("l1_unstructured")).fit(SimCLR(4), pairs())
