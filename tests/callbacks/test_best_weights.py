import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)

from lightning_atlas.callbacks import BestWeights, RunReport
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import AtlasWarning, InputError, warnings_of
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.networks import MLP
from tests.callbacks.strangers import Labelled, Stranger
from tests.estimators.systems import drift

STEPS = 120


def fit(make_trainer, signal, *callbacks, ckpt_path=None, steps=STEPS, val_every=None):
    torch.manual_seed(0)
    data = SequenceDataModule.from_arrays(signal, window=1, batch_size=32)
    model = KernelContrastive(encoder=MLP(signal.shape[1], [64]), learning_rate=0.02)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    make_trainer(
        max_steps=steps,
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        val_check_interval=val_every or steps,
        check_val_every_n_epoch=None,
    ).fit(model, data, ckpt_path=ckpt_path)
    return model.state_dict()


def noise():
    """Nothing here can be learned, only memorised."""
    return np.random.default_rng(0).normal(size=(300, 30))


def test_a_model_that_memorises_ends_as_it_was_at_its_best_step(make_trainer, tmp_path):
    keeper, saver = BestWeights(10, 2), ModelCheckpoint(tmp_path, every_n_train_steps=STEPS)
    with pytest.warns(AtlasWarning, match="The model overfits") as caught:
        kept = fit(make_trainer, noise(), keeper, saver)
    best = min(range(10, STEPS + 1, 10), key=keeper.losses.get)
    assert any(f"step {best} are kept" in str(warning.message) for warning in caught)
    torch.testing.assert_close(kept, fit(make_trainer, noise(), steps=best), rtol=0, atol=0)
    torch.testing.assert_close(torch.load(saver.best_model_path)["state_dict"], kept)


def test_under_weight_averaging_it_does_not_claim_the_best_weights(make_trainer):
    class Averaging(StochasticWeightAveraging):
        def on_train_epoch_start(self, *_):
            """Stays idle, so that the weights show whether anything else replaced them."""

        on_fit_start = on_train_end = on_train_epoch_start

    with pytest.warns(AtlasWarning, match="weight averaging overrides"):
        kept = fit(make_trainer, noise(), BestWeights(10, 2), Averaging(0.01))
    torch.testing.assert_close(kept, fit(make_trainer, noise()), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_a_model_that_learns_trains_exactly_as_without_it(make_trainer):
    signal, keeper = drift(4000), BestWeights(10, 4)
    kept, plain = fit(make_trainer, signal, keeper), fit(make_trainer, signal)
    torch.testing.assert_close(kept, plain, rtol=0, atol=0)
    assert keeper.losses[STEPS] < keeper.losses[0]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_resumed_fit_remembers_the_best(make_trainer, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=100, save_top_k=-1)
    whole, resumed = BestWeights(10, 2), BestWeights(10, 2)
    expected = fit(make_trainer, noise(), whole, saver)
    found = fit(make_trainer, noise(), resumed, ckpt_path=tmp_path / "step=100.ckpt")
    assert min(whole.losses, key=whole.losses.get) < 100
    assert resumed.losses == whole.losses
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_fit_that_is_extended_goes_on_as_an_unbroken_one(make_trainer, tmp_path):
    saver, report = ModelCheckpoint(tmp_path, every_n_train_steps=60), RunReport()
    fit(make_trainer, noise(), BestWeights(10, 2), report, saver, steps=60)
    assert any("at step 60" in message for message in report.record.run_warnings)
    whole, extended, report = BestWeights(10, 2), BestWeights(10, 2), RunReport()
    fit(make_trainer, noise(), whole)
    fit(make_trainer, noise(), extended, report, ckpt_path=saver.best_model_path)
    assert extended.losses == whole.losses
    assert [m for m in report.record.run_warnings if "overfits" in m] == warnings_of(whole)


def test_an_early_stop_keeps_its_last_weights_and_says_that_they_overfit(make_trainer):
    stopper = EarlyStopping("val/loss", stopping_threshold=np.inf)
    with pytest.warns(AtlasWarning, match="early stop loses the better weights of step 10"):
        kept = fit(make_trainer, noise(), BestWeights(10, 2), stopper, val_every=45)
    torch.testing.assert_close(kept, fit(make_trainer, noise(), steps=45), rtol=0, atol=0)


def test_another_module_is_sent_to_lightnings_own_callback(make_trainer):
    with pytest.raises(InputError, match="ModelCheckpoint"):
        make_trainer(max_steps=1, callbacks=BestWeights()).fit(Stranger(), Labelled())


def test_a_fit_that_runs_out_of_time_keeps_the_best_too(make_trainer, tmp_path):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 45

    keeper, saver = BestWeights(10, 2), ModelCheckpoint(tmp_path)
    with pytest.warns(AtlasWarning, match="step 10 are kept"):
        kept = fit(make_trainer, noise(), keeper, LambdaCallback(on_train_batch_end=stop), saver)
    torch.testing.assert_close(kept, fit(make_trainer, noise(), steps=10), rtol=0, atol=0)
    torch.testing.assert_close(torch.load(saver.best_model_path)["state_dict"], kept)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_training_on_harder_data_is_not_undone(make_trainer, tmp_path):
    easy, saver = drift(2000), ModelCheckpoint(tmp_path, every_n_train_steps=30)
    hard = easy + 3 * easy.std(0) * np.random.default_rng(1).normal(size=easy.shape)
    first = fit(make_trainer, easy, BestWeights(10, 2), saver, steps=30)
    keeper = BestWeights(10, 2)
    second = fit(make_trainer, hard, keeper, ckpt_path=saver.best_model_path, steps=60)
    assert list(keeper.losses) == [30, 40, 50, 60]
    assert not torch.equal(*(next(iter(weights.values())) for weights in (first, second)))


def test_a_keeper_that_is_used_again_forgets_its_warning(make_trainer):
    with pytest.warns(AtlasWarning, match="The model overfits"):
        fit(make_trainer, noise(), keeper := BestWeights(10, 2))
    fit(make_trainer, noise(), keeper, steps=1)
    assert not warnings_of(keeper)
