from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods import SpIN, VICReg
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.networks import MLP


class Distance(PairMethod):
    def __init__(self, encoder=None, optimizer=None, lr_scheduler=None, input_shape=None):
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate=0.1)
        self.build(input_shape)

    def build_heads(self, encoded):
        self.head = nn.Linear(encoded.shape[1], 2)

    def loss_terms(self, anchor, positive):
        first, second = (self.head(self.encode(view)) for view in (anchor, positive))
        return {"distance": (first - second).square().mean(), "size": 0.5 * first.abs().mean()}


def pairs(width=5):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(*torch.randn(2, 8, width, generator=generator)), batch_size=8)


@pytest.fixture
def saved(make_trainer, tmp_path):
    """Train a model for two steps, and give the path of its checkpoint."""

    def train(model):
        trainer = make_trainer(max_steps=2, limit_val_batches=0)
        trainer.fit(model, pairs())
        trainer.save_checkpoint(tmp_path / "model.ckpt")
        return tmp_path / "model.ckpt"

    return train


def test_training_equals_a_plain_loop_and_logs_each_term(make_trainer):
    model = Distance(lr_scheduler=partial(StepLR, step_size=1, gamma=0.5), input_shape=[5])
    plain = model.untrained_copy()
    trainer = make_trainer(max_steps=3, limit_val_batches=0)
    trainer.fit(model, pairs())
    optimizer = torch.optim.Adam(plain.parameters())
    for rate in (0.1, 0.05, 0.025):
        optimizer.param_groups[0]["lr"] = rate
        terms = plain.loss_terms(*next(iter(pairs())))
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    expected = {f"train/loss/{name}": value for name, value in terms.items()}
    expected["train/loss"] = sum(terms.values())
    torch.testing.assert_close(trainer.callback_metrics, expected, rtol=1e-3, atol=1e-4)


def test_a_plateau_scheduler_sees_each_validation_and_needs_no_epochs(make_trainer):
    never_better = partial(
        ReduceLROnPlateau, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs"
    )
    trainer = make_trainer(
        max_steps=7, val_check_interval=2, check_val_every_n_epoch=None, num_sanity_val_steps=1
    )
    trainer.fit(Distance(lr_scheduler=never_better), pairs(), pairs())
    assert (
        trainer.optimizers[0].param_groups[0]["lr"] == 0.1 / 4
    )  # The first of three sets the bar.


def test_the_control_of_a_loaded_model_is_the_weights_that_training_began_with(saved):
    model = Distance(input_shape=[5])
    start = {name: own.clone() for name, own in model.state_dict().items()}
    loaded = Distance.load_from_checkpoint(saved(model), weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.untrained_copy().state_dict(), start, rtol=0, atol=0)
    assert not torch.equal(loaded.head.weight, start["head.weight"])


@pytest.mark.parametrize("is_edited_first", [True, False])
def test_an_edited_encoder_of_ours_is_not_rebuilt_without_the_edit(is_edited_first, saved):
    model = Distance(encoder=MLP(5).append(nn.Tanh()) if is_edited_first else MLP(5))
    if not is_edited_first:
        model.encoder.append(nn.Tanh())
    with pytest.raises(InputError, match="Pass `encoder=` again"):
        Distance.load_from_checkpoint(saved(model))
    assert isinstance(model.untrained_copy().encoder[-1], nn.Tanh)


def test_a_checkpoint_rebuilds_torchs_optimizer_and_asks_for_what_it_cannot_store(saved):
    path = saved(Distance(optimizer=partial(torch.optim.SGD, lr=0.03, momentum=0.7)))
    defaults = Distance.load_from_checkpoint(path).make_optimizer().defaults
    assert (defaults["lr"], defaults["momentum"]) == (0.03, 0.7)

    own = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda _: 1)
    path = saved(Distance(encoder=nn.Linear(5, 3), lr_scheduler=own))
    with pytest.raises(InputError, match="Pass `encoder=` again"):
        Distance.load_from_checkpoint(path)
    with pytest.warns(AtlasWarning, match="Pass `lr_scheduler=` again"):
        Distance.load_from_checkpoint(path, encoder=nn.Linear(5, 3))


def test_a_checkpoint_of_another_method_or_of_other_data_is_refused(saved, make_trainer):
    path = saved(VICReg())
    with pytest.raises(InputError, match="holds a VICReg, not a SpIN"):
        SpIN.load_from_checkpoint(path)
    with pytest.raises(InputError, match=r"shape \[5\], and the data has \[6\]"):
        make_trainer().test(VICReg(), pairs(6), ckpt_path=path)


def test_uint8_images_are_scaled_for_an_encoder_that_was_passed():
    model = Distance(encoder=nn.Flatten())
    assert model(torch.tensor([[[0, 51, 255]]], dtype=torch.uint8))[0].tolist() == pytest.approx(
        [0, 0.2, 1]
    )


def test_an_encoder_that_does_not_fit_is_refused_before_the_first_step(make_trainer):
    with pytest.raises(InputError, match=r"Linear does not fit inputs of shape \[5\]"):
        make_trainer(max_steps=1).fit(Distance(encoder=nn.Linear(4, 3)), pairs())


def test_noise_depends_on_the_step_and_the_stream_and_on_no_global_generator(make_trainer):
    class Noisy(Distance):
        def loss_terms(self, anchor, positive):
            before = torch.get_rng_state()
            noise.extend(tuple(self.uniform_noise(1, 2, own)[0].tolist()) for own in (0, 1, 0))
            assert torch.equal(torch.get_rng_state(), before)
            return super().loss_terms(anchor, positive)

    noise = []
    make_trainer(max_steps=2, limit_val_batches=0).fit(Noisy(), pairs())
    assert (noise[0], noise[3]) == (noise[2], noise[5])
    assert len(set(noise)) == 4


def test_without_a_search_a_given_optimizer_keeps_its_own_rate(make_trainer):
    model = Distance(optimizer=lambda weights: torch.optim.SGD(weights, lr=0.125))
    model.learning_rate = 3e-4  # As a subclass's constructor might.
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, pairs())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.125


def test_finding_the_input_shape_leaves_a_loaders_own_generator_alone(make_trainer):
    def loader():
        rows, generator = torch.arange(96.0).view(32, 3), torch.Generator().manual_seed(1)
        return DataLoader(TensorDataset(rows, rows), 8, shuffle=True, generator=generator)

    seen = []

    class Watching(VICReg):
        def training_step(self, batch, batch_idx):
            seen.append(batch[0])
            return super().training_step(batch, batch_idx)

    make_trainer(max_steps=1).fit(Watching(), loader())
    assert torch.equal(seen[0], next(iter(loader()))[0])
