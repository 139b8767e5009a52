"""The patch encoder that reads only what differs from the still background."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.errors import InputError
from lightning_atlas.methods import DIMUA, STDIM, EdgePrediction
from lightning_atlas.networks import PatchEncoder
from tests.networks.sprites import sprite_frames

SIZE = (48, 40)
LAYERS = [[4, 8, 4], [6, 4, 2], [5, 2, 1]]
METHODS = [partial(STDIM, 8), partial(DIMUA, 3, 8)]


def pairs(offset=0):
    return DataLoader(TensorDataset(*(sprite_frames(48, SIZE) - offset).chunk(2)), batch_size=8)


def plain_inputs(frames, background):
    levels = np.minimum(frames.numpy().astype(int), 254)
    shades = 2 * (97 * levels % 192 + 64) / 255
    return torch.tensor(np.where(frames == background, 0, shades)).float()


@pytest.mark.parametrize("reuse_windows", [True, False])
@pytest.mark.parametrize("as_floats", [True, False])
def test_it_is_the_papers_encoder_on_other_inputs(reuse_windows, as_floats):
    frames, plain = sprite_frames(9, SIZE), PatchEncoder(1, LAYERS)
    ours = PatchEncoder(1, LAYERS, reuse_windows, foreground_shape=[1, *SIZE])
    ours.convolutions = plain.convolutions
    ours.foreground.background.copy_(background := frames.median(0).values)
    found = ours(frames / 255 if as_floats else frames)
    assert_close(found, plain(plain_inputs(frames, background)))
    assert found[1].std(0).max() > 0


@pytest.mark.parametrize("make", METHODS)
def test_the_background_is_fitted_once_and_stored(make, make_trainer, tmp_path):
    model, frames = make(foreground=True), sprite_frames(4, SIZE, seed=9)
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, pairs())
    still = torch.full((1, *SIZE), 87, dtype=torch.uint8)
    still[:, ::24] = 236
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "model.ckpt")
    assert_close(loaded(frames), model(frames))
    make_trainer(max_epochs=1).fit(model, pairs(offset=5))
    for other in (model, loaded, loaded.untrained_copy()):
        assert other.encoder.foreground.background.equal(still)


@pytest.mark.parametrize("make", [partial(STDIM, 8, foreground=True), partial(EdgePrediction, 4)])
@pytest.mark.parametrize("decay", [None, 0.9, 0.996, 0.999, 0.9999])
def test_weight_averaging_never_changes_the_background(make, decay, make_trainer):
    still = torch.arange(48 * 40).view(1, *SIZE).byte()  # Only some greys are rounded down.
    frames = still.repeat(8, 1, 1, 1)
    averaging = partial(EMAWeightAveraging, decay=decay) if decay else WeightAveraging

    def fitted_background(callback):
        trainer, model = make_trainer(max_steps=3, callbacks=[callback]), make()
        trainer.fit(model, DataLoader(TensorDataset(frames, frames), batch_size=4))
        return next(own for name, own in model.named_buffers() if name.endswith("background"))

    assert fitted_background(averaging(use_buffers=False)).equal(still)
    if decay == 0.999:  # Lightning's default happens to round well.
        assert fitted_background(averaging()).equal(still)
    else:
        with pytest.raises(InputError, match="use_buffers=False"):
            fitted_background(averaging())


def test_it_compiles_as_one_graph():
    encoder, frames = PatchEncoder(1, LAYERS, foreground_shape=[1, *SIZE]), sprite_frames(4, SIZE)
    encoder.foreground.background.copy_(frames.median(0).values)
    assert_close(torch.compile(encoder, backend="eager", fullgraph=True)(frames), encoder(frames))


@pytest.mark.parametrize("make", METHODS)
def test_what_it_cannot_apply_to_is_refused(make):
    with pytest.raises(InputError, match="you gave your own"):
        make(foreground=True, encoder=PatchEncoder())
    with pytest.raises(InputError, match="foreground needs frames"):
        make(foreground=True, input_shape=[7])


def test_the_note_lists_what_is_not_the_papers():
    assert STDIM().notes == []
    assert DIMUA(4, 8, foreground=True).notes == [
        "Differs from the paper in chart_dim=8, foreground=True."
    ]
