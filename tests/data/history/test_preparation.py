"""However weights reach a Trainer, new data is prepared as it is with their whole checkpoint."""

import json
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch.utils.data import DataLoader

from lightning_atlas import load_run
from lightning_atlas.callbacks import DistributionShift, KernelPCA, LinearProbe, RunReport
from lightning_atlas.data import ImageFolderDataModule, SequenceDataModule, TrajectoryDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods import VICReg

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
QUIET |= {"accelerator": "cpu", "enable_model_summary": False, "limit_val_batches": 1}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def walk(seed, gain=1, columns="abc"):
    steps = np.random.default_rng(seed).normal(size=(600, len(columns)))
    return pd.DataFrame(gain * steps.cumsum(0), columns=list(columns))


def recordings(seed, gain=1, columns="abc", kind=SequenceDataModule, **options):
    options = {"window": 8, "batch_size": 8} | options
    return kind.from_arrays(walk(seed, gain, columns), **options)


def episodes(seed, gain=1):
    vectors = np.split(walk(seed, gain).to_numpy(), 10)
    return TrajectoryDataModule.from_episodes(vectors, batch_size=8)


def deep_images(seed, gain=1):
    (folder := Path(f"images_{seed}")).mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(seed).random((40, 16, 16))):
        Image.fromarray((60_000 * gain * pixels).astype(np.uint16)).save(folder / f"{number}.png")
    return ImageFolderDataModule(folder, image_size=16, batch_size=4, num_workers=0)


def fit(data, model=None, path="whole.ckpt", **options):
    model, trainer = model or VICReg(), Trainer(max_steps=2, **QUIET, **options)
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    return model


def features(model, data, **options):
    return torch.cat(Trainer(**QUIET).predict(model, data, **options))


def by_hand(model, trained, raw):
    with torch.no_grad():
        return torch.cat([model.eval()(batch) for batch in trained.raw_batches(raw)])


def from_state_dict(model):
    torch.save(model.state_dict(), "bare.pt")
    (new := VICReg()).load_state_dict(torch.load("bare.pt", weights_only=True))
    return new, {}


WAYS = {
    "in memory": lambda model: (model, {}),
    "load_from_checkpoint": lambda _: (VICReg.load_from_checkpoint("whole.ckpt"), {}),
    "state_dict": from_state_dict,
    "weights only": lambda _: (VICReg(), {"ckpt_path": "weights.ckpt"}),
}


@pytest.mark.parametrize("make", [recordings, episodes, deep_images])
def test_every_way_of_loading_gives_the_checkpoints_scaling(make):
    trained = fit(make(0))
    expected = features(VICReg(), make(1, 0.05), ckpt_path="whole.ckpt")
    loss = Trainer(**QUIET).test(VICReg(), make(1, 0.05), ckpt_path="whole.ckpt", verbose=False)
    for way, load in WAYS.items():
        model, options = load(trained)
        assert features(model, make(1, 0.05), **options).equal(expected), way
        assert Trainer(**QUIET).test(model, make(1, 0.05), verbose=False, **options) == loss, way
    trained.data_history = []
    assert not features(trained, make(1, 0.05)).allclose(expected)


def test_columns_are_taken_by_name_and_a_subclass_follows_too():
    class Mine(SequenceDataModule):
        pass

    model = fit(trained := recordings(0))
    expected = by_hand(model, trained, walk(1, 5, "dcba"))
    assert features(model, recordings(1, 5, "dcba")).equal(expected)
    subclass = recordings(1, 5, "cba", Mine)
    assert features(VICReg(), subclass, ckpt_path="whole.ckpt").equal(
        by_hand(model, trained, walk(1, 5, "cba"))
    )


@pytest.mark.parametrize(
    ("options", "cause"), [({"columns": "xyz"}, "lacks a, b, c"), ({"window": 6}, "window = 8")]
)
def test_data_that_cannot_be_prepared_so_is_refused(options, cause):
    model = fit(recordings(0))
    with pytest.raises(InputError, match=cause):
        features(model, recordings(1, **options))


def test_one_module_takes_the_checkpoints_of_several_data_sets_in_turn():
    names, model = ("abc", "xyz"), VICReg()
    trained = {name: fit(recordings(0, columns=name), path=f"{name}.ckpt") for name in names}
    for name in names:
        found = features(model, recordings(1, 5, name), ckpt_path=f"{name}.ckpt")
        assert found.equal(by_hand(trained[name], recordings(0, columns=name), walk(1, 5, name)))


def test_all_data_gets_the_scaling_of_the_last_fit_or_of_the_last_weights_loaded():
    first, second = recordings(0), recordings(1, 5)
    weights = deepcopy((model := fit(first)).state_dict())
    fit(second, model)
    assert features(model, first).equal(by_hand(model, second, walk(0)))
    model.load_state_dict(weights)
    assert features(model, second).equal(by_hand(model, first, walk(1, 5)))


def test_a_state_that_the_user_loads_wins():
    model, data, other = fit(recordings(0)), recordings(1, columns="xyz"), walk(1, columns="xyz")
    data.load_state_dict(data.state_dict())
    assert features(model, data).equal(by_hand(model, recordings(1, columns="xyz"), other))


@pytest.mark.parametrize("options", [{}, {"ckpt_path": "whole.ckpt"}])
def test_another_models_scaling_does_not_reach_the_next_fit(options):
    features(fit(recordings(0)), data := recordings(1, 5), **options)
    model = fit(data)
    assert data.state_dict()["scales"] == recordings(1, 5).state_dict()["scales"]
    assert len(model.data_history) == 1


def test_shifted_data_has_its_own_scaling_in_its_own_fit():
    shift = DistributionShift(data=(data := recordings(1, 5)))
    callbacks = [KernelPCA(baseline=False), shift]
    Trainer(callbacks=callbacks, **QUIET).test(fit(trained := recordings(0)), trained)
    assert data.state_dict()["scales"] == trained.state_dict()["scales"]
    assert len(fit(data).data_history) == 1
    assert data.state_dict()["scales"] == recordings(1, 5).state_dict()["scales"]


def test_a_scaling_is_given_back_after_the_call_and_after_a_refusal():
    model, data, other = fit(recordings(0)), recordings(1, 5), recordings(1, columns="xyz")
    features(model, data)
    assert data.raw_batches(walk(2))[0].equal(recordings(1, 5).raw_batches(walk(2))[0])
    with pytest.raises(InputError):
        features(model, other)
    assert other.channel_names == list("xyz")


def test_a_checkpoint_that_is_saved_after_a_test_has_the_scaling_of_the_fit():
    class Mine(SequenceDataModule):
        pass

    model, trainer = VICReg(), Trainer(max_steps=2, callbacks=RunReport(), **QUIET)
    trainer.fit(model, trained := recordings(0))
    trainer.test(model, recordings(1, 5), verbose=False)
    trainer.save_checkpoint("late.ckpt")
    expected = by_hand(model, trained, walk(2))
    assert features(VICReg(), recordings(2), ckpt_path="late.ckpt").equal(expected)
    for data in (None, Mine(window=8)):
        run = load_run(".", checkpoint=Path("late.ckpt").absolute(), data=data)
        np.testing.assert_allclose(run.transform(walk(2)), expected, atol=1e-5)


def test_the_summary_of_a_test_names_the_columns_that_were_scored():
    model, trainer = fit(recordings(0)), Trainer(callbacks=RunReport(), **QUIET)
    trainer.test(model, recordings(1, columns="dcba"), verbose=False)
    (path,) = Path().rglob("summary.json")
    assert json.loads(path.read_text())["data"]["feature_columns"] == list("abc")


def refused_fit(model):
    with pytest.raises(InputError, match="batch"):
        fit(recordings(1, 5, batch_size=10_000), model)


def rate_search(model):
    Tuner(Trainer(**QUIET)).lr_find(model, recordings(1, 5), num_training=3, update_attr=False)


@pytest.mark.parametrize("attempt", [refused_fit, rate_search])
def test_a_fit_that_trains_nothing_leaves_the_scaling(attempt):
    attempt(model := fit(trained := recordings(0)))
    assert features(model, recordings(2)).equal(by_hand(model, trained, walk(2)))
    assert len(model.data_history) == 1


def test_after_a_fit_on_a_plain_loader_no_earlier_scaling_applies():
    model, data = fit(recordings(0)), recordings(1, 5)
    fit(DataLoader(list(data.train_dataloader()), None), model)
    assert features(model, data).equal(by_hand(model, recordings(1, 5), walk(1, 5)))


def test_a_fit_on_our_loader_alone_is_on_record():
    model = fit((trained := recordings(0)).train_dataloader())
    assert features(model, recordings(2)).equal(by_hand(model, trained, walk(2)))
    with pytest.warns(AtlasWarning, match="keep the splits that they had"):
        assert scored_rows(model)[0][0] > trained.blocks("train")["stop"].max()


@pytest.mark.parametrize("make", [recordings, episodes])
@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_a_loader_with_another_scaling_is_refused(make, call):
    def score(data):
        loader = getattr(data, f"{'val' if call == 'validate' else call}_dataloader")()
        return getattr(Trainer(**QUIET), call)(model, loader)

    model = fit(trained := make(0))
    with pytest.raises(InputError, match="scaled by its own statistics"):
        score(new := make(1, 5))
    new.load_state_dict(trained.state_dict())
    assert score(new)
    assert score(make(0))


def test_the_loader_of_an_earlier_fit_is_not_refused():
    model = fit(recordings(1, 5), fit(first := recordings(0)))
    assert features(model, recordings(0).predict_dataloader()).equal(by_hand(model, first, walk(0)))


def test_fine_tuning_refuses_channels_in_another_order():
    model = fit(recordings(0))
    with pytest.raises(InputError, match="another order: a, b, c"):
        fit(recordings(1, columns="cba"), model)
    fit(ordered := recordings(1, columns="cba", feature_columns=list("abc")), model)
    assert ordered.channel_names == list("abc")


def test_a_checkpoint_that_the_parent_of_a_spawned_fit_saves_has_the_scaling():
    model = fit(recordings(0), strategy=DDPStrategy(start_method="spawn"), devices=1)
    found = features(VICReg(), recordings(1, 5), ckpt_path="whole.ckpt")
    assert found.equal(by_hand(model, recordings(0), walk(1, 5)))


class Own(LightningModule):
    def __init__(self, rate=1e-3):
        super().__init__()
        self.layer, self.rate = torch.nn.Linear(24, 2), rate

    def forward(self, windows):
        return self.layer(windows.flatten(1))

    def training_step(self, batch, _):
        return self(batch[0]).square().mean()

    validation_step = test_step = training_step

    def predict_step(self, batch, _):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def test_an_own_module_keeps_the_scaling_of_its_last_fit():
    class Mine(SequenceDataModule):
        pass

    first, second = recordings(0), recordings(1, 5)
    model = fit(second, fit(first, Own()))
    expected = by_hand(model, second, walk(2))
    assert features(model, recordings(2)).equal(expected)
    assert features(Own(), recordings(2, kind=Mine), ckpt_path="whole.ckpt").equal(expected)


def scored_rows(model):
    Trainer(**QUIET).test(model, data := recordings(0, test_fraction=0.6), verbose=False)
    return data.blocks("test")[["start", "stop"]].to_numpy().tolist()


def test_an_own_module_is_not_tested_on_its_training_rows():
    model = fit(trained := recordings(0), Own())
    with pytest.warns(AtlasWarning, match="keep the splits that they had"):
        assert scored_rows(model)[0][0] > trained.blocks("train")["stop"].max()


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_an_own_module_that_was_reset_or_never_learned_has_seen_nothing():
    reset, still = fit(recordings(0), Own()), fit(recordings(0), Own(rate=0))
    reset.layer.reset_parameters()
    assert scored_rows(reset) == scored_rows(still) == scored_rows(Own())


def test_an_own_module_keeps_the_record_of_a_checkpoint_that_a_trainer_loaded():
    fit(trained := recordings(0), Own())
    Trainer(**QUIET).test(model := Own(), trained, ckpt_path="whole.ckpt", verbose=False)
    assert features(model, recordings(2)).equal(by_hand(model, trained, walk(2)))


def test_an_own_modules_checkpoint_has_its_scaling_after_a_test_on_another_models_data():
    fit(other := recordings(1, 5), Own())
    model, trainer = fit(trained := recordings(0), Own()), Trainer(**QUIET)
    trainer.test(model, other, verbose=False)
    trainer.save_checkpoint("late.ckpt")
    found = features(Own(), recordings(2), ckpt_path="late.ckpt")
    assert found.equal(by_hand(model, trained, walk(2)))


def people(**options):
    signals = [walk(seed, 1 + seed)[: 150 + 20 * seed] for seed in range(10)]
    labels = {"side": [(own["a"] > own["a"].median()).astype(int) for own in signals]}
    options |= {"groups": list("abcdefghij"), "window": 8, "batch_size": 8}
    return SequenceDataModule.from_arrays(signals, labels, **options)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_probe_and_a_second_fit_follow_the_splits_that_an_own_module_had():
    def score(model, **options):
        trainer = Trainer(callbacks=LinearProbe(baseline=False), **QUIET)
        return trainer.test(model, people(test_fraction=0.4), verbose=False, **options)[0]

    model = fit(first := people(), Own())
    assert score(model)["test/probe/auc"] == score(Own(), ckpt_path="whole.ckpt")["test/probe/auc"]
    fit(second := people(test_fraction=0.4), model, callbacks=LinearProbe(baseline=False))
    assert second.state_dict()["scales"] == first.state_dict()["scales"]


def test_a_test_of_its_checkpoint_leaves_a_state_that_the_user_loaded():
    (data := recordings(1, 5)).load_state_dict(state := recordings(0).state_dict())
    Trainer(**QUIET).test(fit(data), data, ckpt_path="whole.ckpt", verbose=False)
    fit(data)
    assert data.state_dict()["scales"] == state["scales"]


def following(trained, new):
    new.setup("test")  # Lightning does so before it loads the state.
    new.load_state_dict(trained.state_dict())
    return new


def test_later_recordings_follow_the_missing_values_of_training():
    def marked(seed, **options):
        table = walk(seed).assign(level=walk(seed + 9)["a"])
        table.iloc[100:110], table.iloc[500:520, -1] = -999, -999
        return SequenceDataModule.from_arrays(table, label_columns="level", window=8, **options)

    new = following(marked(0, missing_values=[-999]), marked(1))
    assert new.budget()["unlabelled_rows"] == {"level": 20}
    assert new.source.lengths.tolist() == [100, 490]


def test_later_recordings_follow_the_event_span_of_training():
    mne = pytest.importorskip("mne")

    def evoked(**options):
        raw = mne.io.RawArray(walk(0).T, mne.create_info(list("abc"), 10, "eeg"), verbose=False)
        raw.set_annotations(mne.Annotations(np.arange(0, 60, 3), 3, ["left", "right"] * 10))
        return SequenceDataModule.from_arrays(raw, window=2, **options)

    new = following(evoked(event_span=(1, 2)), evoked())
    assert new.budget()["unlabelled_rows"] == {"event": 400}
    whole = following(evoked(event_span=(1, 2)), evoked(event_span=[]))
    assert whole.budget()["unlabelled_rows"] == {"event": 0}


def test_later_episodes_follow_the_observation_key_of_training():
    ends = np.arange(600) % 60 == 59
    np.savez("steps.npz", observations=walk(0), sensors=walk(1), terminals=ends)
    trained = TrajectoryDataModule(path="steps.npz", observation_key="sensors")
    new = following(trained, TrajectoryDataModule(path="steps.npz"))
    assert new.prediction_batches()[0][0].equal(trained.prediction_batches()[0][0])
    usual = following(trained, TrajectoryDataModule(path="steps.npz", observation_key=""))
    assert usual.prediction_batches()[0][0].equal(trained.raw_batches(walk(0).to_numpy())[0])


def test_later_images_follow_the_size_and_square_of_training():
    Path("wide").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 16, 48))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"wide/{number}.png")
    grey = partial(ImageFolderDataModule, "wide", channels=1)
    new = following(trained := grey(image_size=16, square="crop"), grey())
    assert new.prediction_batches()[0][0].equal(trained.prediction_batches()[0][0])
    assert new.raw_batches("wide")[0].equal(trained.raw_batches("wide")[0])
    with pytest.raises(InputError, match="channels = 1, not 3"):
        following(trained, ImageFolderDataModule("wide"))

    changed = following(trained, grey(image_size=32, square="stretch"))  # As on resuming.
    for data in (changed, following(changed, grey())):
        assert data.raw_batches("wide")[0].equal(grey().raw_batches("wide")[0])


@pytest.mark.parametrize("path", ["whole.ckpt", "weights.ckpt"])
def test_a_new_model_takes_its_shape_from_the_checkpoints_columns(path):
    model = fit(recordings(0))
    expected = features(model, recordings(1, columns="abcd"))
    assert features(VICReg(), recordings(1, columns="abcd"), ckpt_path=path).equal(expected)
    with pytest.raises(InputError, match="window = 8"):
        features(VICReg(), recordings(1, window=9), ckpt_path=path)


def test_an_average_that_has_copied_layers_of_another_shape_is_refused_in_words():
    fit(recordings(0), callbacks=WeightAveraging())
    trainer = Trainer(max_steps=4, callbacks=WeightAveraging(), **QUIET)
    with pytest.raises(InputError, match="trained on inputs of shape"):
        trainer.fit(VICReg(), recordings(1, columns="abcd"), ckpt_path="whole.ckpt")


def test_a_fit_resumes_alike_without_the_image_size():
    folder = deep_images(0).path
    fit(ImageFolderDataModule(folder, 16, 4))
    ends = []
    for size in (16, None):
        data = ImageFolderDataModule(folder, size, 4)
        Trainer(max_steps=4, **QUIET).fit(model := VICReg(), data, ckpt_path="whole.ckpt")
        assert (model.input_shape, len(model.data_history)) == ((3, 16, 16), 1)
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("mark", [-1, "?"])
@pytest.mark.parametrize("call", ["test", "fit"])
def test_a_probe_follows_the_missing_labels_of_training(mark, call):
    def marked(**options):
        kinds = np.array([mark, *([0, 1] if mark == -1 else "ab")])[np.arange(600) // 9 % 3]
        table = walk(0).assign(kind=kinds)
        return SequenceDataModule.from_arrays(table, label_columns="kind", window=8, **options)

    fit(trained := marked(missing_values={"kind": [mark]}))
    trainer = Trainer(max_steps=3, callbacks=(probe := LinearProbe("converged")), **QUIET)
    getattr(trainer, call)(VICReg(), datamodule=marked(), ckpt_path="whole.ckpt")
    assert probe.data.variables[0].classes == trained.label_variables()[0].classes


@pytest.mark.parametrize("way", ["ckpt_path", "load_from_checkpoint"])
def test_a_released_model_gets_dim_images_as_it_was_trained_on_them(way):
    folder = deep_images(0, gain=0.05).path
    fit(whole := ImageFolderDataModule(folder, 16, 4, intensity_range=(0, 65535)))
    expected = features(VICReg(), whole, ckpt_path="whole.ckpt")
    content = torch.load("whole.ckpt")
    (entry,) = content["lightning_atlas"]["data_history"]
    del entry["preparation"], content["state_dict"]._metadata
    torch.save(content | {"ImageFolderDataModule": {"data_history": [entry]}}, "whole.ckpt")
    model, options = WAYS.get(way, lambda _: (VICReg(), {way: "whole.ckpt"}))(None)
    assert features(model, ImageFolderDataModule(folder, 16, 4), **options).equal(expected)


def test_marks_by_column_need_only_the_labels_that_are_asked_for():
    table = walk(0).assign(first=walk(1)["a"], second=walk(2)["a"])
    table.loc[100:109, list("abc")], table.loc[500:519, "second"] = -999, -1
    marks = {name: [-999] for name in "abc"} | {"first": [-1], "second": [-1]}
    read = partial(SequenceDataModule.from_arrays, window=8)
    trained = read(table, label_columns=["first", "second"], missing_values=marks)
    new = following(trained, read(table.drop(columns="first"), label_columns="second"))
    assert new.budget()["unlabelled_rows"] == {"second": 20}
    assert new.source.lengths.tolist() == [100, 490]


def test_raw_inputs_take_other_marks_than_those_of_training():
    def marked(mark):
        (table := walk(0)).iloc[100:110] = mark
        return table

    trained = SequenceDataModule.from_arrays(marked(-999), window=8, missing_values=[-999])
    (new := SequenceDataModule(window=8, missing_values=[-1])).load_state_dict(trained.state_dict())
    assert new.raw_batches(marked(-1))[0].equal(trained.raw_batches(marked(-999))[0])


def test_a_loader_is_not_refused_for_settings_that_an_older_checkpoint_lacks():
    model = fit(recordings(0))
    del model.data_history[-1]["preparation"]["SequenceDataModule"]["stated"]
    assert features(model, recordings(0).predict_dataloader()).equal(features(model, recordings(0)))


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_the_episodes_of_a_converted_file_are_told_apart():
    def stored(values):
        np.savez("steps.npz", observations=values, terminals=np.arange(600) % 60 == 59)
        return TrajectoryDataModule(path="steps.npz", batch_size=8)

    model = fit(trained := stored(walk(0)))
    Trainer(**QUIET).test(model, rounded := stored(walk(0).round(1)), verbose=False)
    assert rounded.blocks("test").equals(trained.blocks("test"))
