import copy
import inspect
import pickle
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from lightning_atlas import data as data_modules
from lightning_atlas import load_run
from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.cli import main
from lightning_atlas.data import (
    ImageFolderDataModule,
    ManifoldsDataModule,
    MNISTDataModule,
    SequenceDataModule,
)
from lightning_atlas.data.mnist.files import read_mnist
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods import KernelContrastive, SimCLR
from lightning_atlas.runs.observed import described
from lightning_atlas.runs.record_files import load_record
from tests import tiny

RELEASED = Path(__file__).parents[1] / "formats" / "format_1"
SIGNAL = np.load(RELEASED / "signal.npy")
SMALL_PCA = (
    "--trainer.callbacks=[{class_path: lightning_atlas.callbacks.KernelPCA, init_args: "
    "{num_components: 3, max_features: 8, num_pairs: 200, num_held_out_pairs: 100, name: own}}]"
)
pytestmark = [
    pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning"),
    pytest.mark.usefixtures("unsaved_figures"),
]


def fit_and_predict(folder, *flags):
    """The run's folder, moved, and what `predict` wrote before the move."""
    run, output = folder / "first", folder / "p.npz"
    place = [f"--trainer.default_root_dir={folder}", "--run_name=first"]
    with warnings.catch_warnings(action="ignore"):
        assert not main(["fit", *flags, *tiny.FEW_STEPS, *place])
        assert not main(
            ["predict", f"--ckpt_path={run}/checkpoints/last.ckpt", f"--output={output}"]
        )
    return run.rename(folder / "moved"), dict(np.load(output))


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    images = tiny.write_images(folder / "data", count=20)
    flags = [f"--data.path={images}", "--data.image_size=12", "--data.batch_size=8", SMALL_PCA]
    run, predicted = fit_and_predict(folder, "--config=images.yaml", *flags)
    return load_run(run), predicted, images.rename(folder / "elsewhere")


def test_the_control_opens_with_its_own_basis(tmp_path):
    data = [f"--data.path={RELEASED / 'signal.npy'}", "--data.window=8", "--data.batch_size=16"]
    run, _ = fit_and_predict(tmp_path, "--config=sequence.yaml", *data, SMALL_PCA)
    trained, control = load_run(run), load_run(run, untrained=True)
    start = torch.load(run / "checkpoints/last.ckpt")["lightning_atlas_start"]["weights"]
    torch.testing.assert_close(control.model.for_prepared_inputs.state_dict(), start)
    assert not np.allclose(trained.transform(SIGNAL), control.transform(SIGNAL))
    expected = trained.metrics["test/untrained/own/eigenvalue_02"]
    assert control.basis.eigenvalues[1] == pytest.approx(expected)


def test_importing_the_package_does_not_import_torch():
    script = "import sys, lightning_atlas; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_released_run_gives_what_its_release_predicted(convert):
    run, predicted = load_run(RELEASED / "run"), np.load(RELEASED / "predictions.npz")
    raw = convert(SIGNAL)
    assert type(run.transform(raw)) is type(raw)
    np.testing.assert_allclose(run.transform(raw), predicted["embeddings"], atol=1e-5)
    np.testing.assert_allclose(run.eigenfunctions(raw), predicted["eigenfunctions"], atol=1e-4)
    assert "test/loss" in run.metrics
    assert len(run.basis.eigenvalues) == 3


def test_it_prints_writes_and_draws_nothing(tmp_path, monkeypatch, capfd, caplog):
    def state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        files = sorted(tmp_path.rglob("*"))
        return random.getstate(), numpy_state, torch.get_rng_state().tolist(), files

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "4")
    shutil.copytree(RELEASED / "run", "run")
    before = state()
    with warnings.catch_warnings(action="error"):
        load_run("run").eigenfunctions(SIGNAL)
    assert state() == before
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_it_evaluates_whatever_the_models_mode_and_survives_a_pickle(image_run):
    run, predicted, images = image_run
    run = pickle.loads(pickle.dumps(copy.deepcopy(run)))
    run.model.train()
    np.testing.assert_array_equal(run.transform(images), predicted["embeddings"])
    assert run.model.training


def test_the_model_and_the_basis_take_raw_data_or_refuse():
    run, predicted = load_run(RELEASED / "run"), np.load(RELEASED / "predictions.npz")
    functions = predicted["eigenfunctions"]
    for raw in (SIGNAL, torch.tensor(SIGNAL).float().unfold(0, 4, 1)):
        np.testing.assert_allclose(run.model(raw), predicted["embeddings"], atol=1e-5)
        np.testing.assert_allclose(run.basis(raw), functions, atol=1e-4)
    scaled = functions * run.basis.eigenvalues.sqrt().numpy()
    np.testing.assert_allclose(run.basis.principal_components(SIGNAL), scaled, atol=1e-4)
    assert run.model.hparams["num_eigenfunctions"] == 3
    with pytest.raises(InputError, match="`encoder` does not take raw data"):
        run.model.encoder(SIGNAL)


def test_a_run_on_the_fast_path_computes_in_float32(tmp_path):
    fast = ["--config=gpu.yaml", "--trainer.plugins.on_cpu=true", "--trainer.plugins.compile=false"]
    flags = [f"--data.path={RELEASED}/signal.npy", "--data.window=4", "--data.batch_size=8"]
    flags += ["--trainer.callbacks=[]", "--trainer.accelerator=cpu"]
    folder, predicted = fit_and_predict(tmp_path, "--config=sequence.yaml", *fast, *flags)
    assert "bf16" in load_record(folder).hardware["fast_path"]
    run = load_run(folder)
    np.testing.assert_allclose(run.transform(SIGNAL), predicted["embeddings"], atol=1e-6)
    with pytest.warns(AtlasWarning, match="far from the training data"):
        run.transform(SIGNAL * 1e3)


def test_images_in_every_form_equal_predict(image_run):
    run, predicted, folder = image_run
    paths = [folder / name for name in predicted["names"]]
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    floats = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    pillow = [Image.fromarray(image) for image in pixels]
    for raw in (str(folder), paths, pixels, floats, list(floats), pillow, pixels * 1.0):
        np.testing.assert_array_equal(run.transform(raw), predicted["embeddings"])
    np.testing.assert_array_equal(run.eigenfunctions(pixels), predicted["eigenfunctions"])
    for one in (paths[0], pixels[0], pillow[0]):
        np.testing.assert_allclose(run.transform(one), predicted["embeddings"][:1], atol=1e-5)
    with pytest.raises(InputError, match="is empty"):
        run.transform([])


def test_mnist_digits_get_the_views_of_predict_and_views_stay(tmp_path):
    data_dir = tiny.write_mnist(tmp_path / "data")
    flags = [f"--data.data_dir={data_dir}", "--data.num_images=64", "--data.batch_size=8"]
    flags += ["--seed_everything=5", "--trainer.callbacks=[]"]
    folder, predicted = fit_and_predict(tmp_path, "--config=mnist_spectral.yaml", *flags)
    digits = read_mnist(data_dir, "test")[0]
    views = MNISTDataModule(data_dir, num_images=64, seed=5).labelled_batches("test")[0][0]
    shutil.rmtree(data_dir)
    run = load_run(folder)
    for raw in (digits, digits.flatten(1) / 255, views, views[:, 0].numpy().astype(np.uint8)):
        np.testing.assert_allclose(run.transform(raw), predicted["embeddings"], atol=1e-6)
    with pytest.raises(InputError, match="views of 20 pixels"):
        run.transform(2 * views)
    with pytest.raises(InputError, match="has no eigenbasis"):
        run.eigenfunctions(views)


def test_regions_need_no_layout_file_and_keep_float64(tmp_path):
    layout = tmp_path / "layout.json"
    layout.write_text('{"grid_size": [3, 4], "rectangles": [[0, 2, 0, 3], [1, 3, 1, 4]]}')
    flags = [f"--data.layout={layout}", "--trainer.callbacks=[]", "--trainer.precision=64-true"]
    folder, predicted = fit_and_predict(tmp_path, "--config=regions_spectral.yaml", *flags)
    layout.unlink()
    run = load_run(folder)
    cells = np.array([[*row, *column] for row in np.eye(3) for column in np.eye(4)], np.uint8)
    distances = abs(run.transform(cells)[:, None] - predicted["embeddings"][:50]).max(2)
    assert distances.min(0).max() < 1e-12
    saved = torch.load(folder / "checkpoints/last.ckpt")["state_dict"]
    loaded = run.model.for_prepared_inputs.state_dict()
    assert all(torch.equal(saved[name], value) for name, value in loaded.items())
    with pytest.raises(InputError, match="one-hot row"):
        run.transform([[0, 2]])
    with pytest.raises(InputError, match="does not fit inputs"):
        run.transform([[0, 1, 0, 1]])


def test_a_folder_of_test_scores_uses_the_checkpoint_that_it_scored(tmp_path):
    flags = ["--config=manifolds.yaml", "--trainer.callbacks=[]"]
    folder, _ = fit_and_predict(tmp_path, *flags)
    main(["test", f"--ckpt_path={folder}/checkpoints/last.ckpt", "--run_name=scored"])
    points = ManifoldsDataModule().labelled_batches("test")[0][0].double().numpy()
    run = load_run(tmp_path / "scored")
    expected = run.model.for_prepared_inputs(torch.tensor(points)).detach()
    np.testing.assert_array_equal(run.transform(points), expected)
    with pytest.raises(InputError, match=r"Give \[samples, 32\]"):
        run.transform(points.T)
    with pytest.raises(InputError, match="Name one run's folder"):
        load_run(tmp_path)
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"Cannot find the checkpoint .* at .*moved"):
        load_run(tmp_path / "scored")


@pytest.mark.parametrize("class_path", ["planted.Data", "lightning_atlas.data.base.Path"])
def test_nothing_that_a_folder_names_is_imported(class_path, tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "run")
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load(folder / "checkpoints/last.ckpt")
    config = checkpoint["lightning_atlas_run"]["settings"]
    for part in (config["data"], config["model"], config["trainer"]["callbacks"][0]):
        part["class_path"] = class_path
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(checkpoint, folder / "checkpoints/last.ckpt")
    with pytest.raises(InputError, match="as `data=`"):
        load_run(folder).transform(SIGNAL)
    assert load_run(folder, data=SequenceDataModule(window=4)).transform(SIGNAL).shape[1] == 6
    checkpoint["lightning_atlas"]["class_path"] = class_path
    torch.save(checkpoint, folder / "checkpoints/last.ckpt")
    with pytest.raises(InputError, match="as `model=`"):
        load_run(folder)


# Runs from Python


@pytest.fixture
def fit(make_trainer):
    def fit(model, *data, callbacks=(), **options):
        options |= {"max_steps": 2, "limit_val_batches": 0, "enable_checkpointing": True}
        with warnings.catch_warnings(action="ignore"):
            trainer = make_trainer(callbacks=[*callbacks, RunReport()], **options)
            trainer.fit(model, *data)
        return trainer

    return fit


def test_a_python_run_keeps_its_datas_settings(fit, tmp_path):
    data = SequenceDataModule.from_arrays(SIGNAL, window=6, stride=3, clip=1.0, batch_size=8)
    model = KernelContrastive()
    fit(model, data, callbacks=[KernelPCA(num_components=3, max_features=8, name="mine")])
    run = load_run(tmp_path)
    with torch.no_grad():
        expected = torch.cat([model.eval()(batch[0]) for batch in data.prediction_batches()])
    np.testing.assert_allclose(run.transform(SIGNAL), expected, atol=1e-6)
    assert run.eigenfunctions(SIGNAL).shape == (len(expected), 3)
    np.testing.assert_allclose(run.basis(SIGNAL), run.eigenfunctions(SIGNAL), atol=1e-5)


@pytest.mark.parametrize("name", data_modules.__all__)
def test_a_record_has_every_argument_of_our_datamodules(name):
    """One that it lacked would become its default in `load_run`."""
    kind = getattr(data_modules, name)
    needed = {"ImageFolderDataModule": ["images"], "AtariARIDataModule": ["Pong"]}
    recorded = described(kind(*needed.get(name, [])), only_arguments=True)["init_args"]
    assert recorded.keys() == inspect.signature(kind).parameters.keys() - {"layout"}  # A digest.
    assert described(kind(**recorded), only_arguments=True)["init_args"] == recorded


def test_a_python_run_keeps_its_intensity_range(fit, tmp_path):
    images = np.random.default_rng(0).integers(4096, size=(40, 8, 8), dtype=np.uint16)
    np.savez(tmp_path / "scans.npz", images=images)
    data = ImageFolderDataModule(tmp_path / "scans.npz", 8, 4, intensity_range=(0, 4095))
    model = SimCLR(backbone="small")
    fit(model, data)
    with torch.no_grad():
        expected = model.eval()(data.prediction_batches()[0][0])
    np.testing.assert_allclose(load_run(tmp_path).transform(images), expected, atol=1e-6)


PAIRS = DataLoader([(x, x + 0.1) for x in torch.linspace(-1, 1, 80).view(16, 5)], batch_size=8)


def test_your_own_encoder_is_passed_again(fit, tmp_path):
    model = KernelContrastive(encoder=nn.Linear(5, 7), optimizer=lambda p: torch.optim.SGD(p, 0.1))
    trainer = fit(model, PAIRS)
    with pytest.raises(InputError, match="as `encoder=`"):
        load_run(tmp_path)
    inputs = torch.randn(3, 5)
    run = load_run(tmp_path, encoder=nn.Linear(5, 7))
    torch.testing.assert_close(run.transform(inputs), model.eval()(inputs))

    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.reset()
    trainer.save_checkpoint(other := tmp_path / "checkpoints" / "other.ckpt")
    with pytest.warns(AtlasWarning, match="are of step 0, not 2"):
        assert not load_run(tmp_path, encoder=nn.Linear(5, 7), checkpoint=other).metrics
    (tmp_path / "summary.json").unlink()  # It says which of the two is the run's.
    with pytest.raises(InputError, match=r"\.ckpt or .*\.ckpt"):
        load_run(tmp_path)


def test_a_checkpoint_that_another_run_replaced_is_refused(fit, tmp_path):
    def saver():
        return ModelCheckpoint(filename="model", enable_version_counter=False)

    fit(KernelContrastive(), PAIRS, callbacks=[saver()])
    fit(KernelContrastive(), PAIRS, callbacks=[saver()])
    with pytest.raises(InputError, match="holds other weights"):
        load_run(tmp_path)
    assert load_run(tmp_path / "fit_2").metrics
    with pytest.warns(AtlasWarning, match="gets no metrics"):
        assert not load_run(tmp_path, checkpoint=tmp_path / "checkpoints" / "model.ckpt").metrics


def test_a_checkpoint_from_before_the_scored_step_is_refused(make_trainer, tmp_path):
    callbacks = [ModelCheckpoint(every_n_train_steps=2), RunReport()]
    trainer = make_trainer(max_steps=3, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(model := KernelContrastive(), PAIRS)
    trainer.test(model, PAIRS, verbose=False)
    with pytest.raises(InputError, match="of step 2, not 3"):
        load_run(tmp_path)
    trainer.save_checkpoint(scored := tmp_path / "scored.ckpt")
    assert "test/loss" in load_run(tmp_path, checkpoint=scored).metrics


def test_scores_in_another_precision_are_still_of_the_checkpoints_weights(
    fit, make_trainer, tmp_path
):
    path = fit(KernelContrastive(), PAIRS).checkpoint_callback.best_model_path
    trainer = make_trainer(precision="64-true", callbacks=[report := RunReport()])
    trainer.test(KernelContrastive(), PAIRS, ckpt_path=path)
    assert "test/loss" in load_run(report.folder).metrics


class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 2)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Doubled(LightningDataModule):
    def train_dataloader(self):
        return PAIRS

    test_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [2 * view for view in batch]


def test_your_own_module_and_data_are_passed_again(fit, tmp_path):
    fit(model := Mine(), Doubled())
    inputs = np.random.default_rng(0).normal(size=(3, 5))
    with pytest.raises(InputError, match="as `model=`"):
        load_run(tmp_path)
    with pytest.raises(InputError, match=r"Doubled is not rebuilt.*`data=`"):
        load_run(tmp_path, model=Mine()).transform(inputs)
    run = load_run(tmp_path, model=Mine(), data=Doubled())
    expected = model(2 * torch.tensor(inputs).float()).detach()
    np.testing.assert_allclose(run.transform(inputs), expected, atol=1e-6)
