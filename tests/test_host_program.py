"""Inside a notebook, or a program with settings of its own, results are those of a clean one."""

import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import matplotlib.style
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar
from PIL import Image

from lightning_atlas import load_run
from lightning_atlas.callbacks import KernelPCA, LinearProbe, RunReport
from lightning_atlas.data import SequenceDataModule, TrajectoryDataModule
from lightning_atlas.errors import InputError, show
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.methods import DIMUA, KernelContrastive
from lightning_atlas.reporting.style import new_figure

STATES = np.arange(1500) // 25 % 3
SIGNAL = np.random.default_rng(0).normal(STATES[:, None] * [1, -1, 0]).astype(np.float32)


def recording(kind=SequenceDataModule):
    return kind.from_arrays(SIGNAL, {"state": STATES}, window=4, batch_size=32)


@pytest.fixture
def fit(make_trainer):
    def fit(*callbacks, **options):
        torch.manual_seed(0)
        short = {"max_epochs": 1, "limit_train_batches": 4, "limit_val_batches": 1}
        trainer = make_trainer(callbacks=[*callbacks], **short, **options)
        trainer.fit(KernelContrastive(), recording())
        return trainer

    return fit


def spectrum():
    return KernelPCA(num_components=3, max_features=8)


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_printing_leaves_no_line_open_for_a_notebooks_progress_bar(monkeypatch):
    class Notebook(io.StringIO):
        def write(self, text):  # rich shows the whole lines, and recurses for ever on the rest.
            assert "\n" not in text or text.endswith("\n")
            return super().write(text)

    monkeypatch.setattr("sys.stdout", output := Notebook())
    show("", "a table\nof two rows")
    assert output.getvalue() == "\na table\nof two rows\n"


def test_collecting_writes_past_the_proxy_of_a_live_progress_bar(monkeypatch, tmp_path):
    rich = pytest.importorskip("rich.live")
    console = rich.Console(file=io.StringIO())
    monkeypatch.setattr("sys.stderr", rich.FileProxy(console, output := io.StringIO()))
    TrajectoryDataModule("Pendulum-v1", steps=600, data_dir=tmp_path, num_workers=0).setup("fit")
    assert "Collecting Pendulum" in output.getvalue()
    assert not console.file.getvalue()


def test_a_live_progress_bar_does_not_break_the_reports_path(fit, tmp_path, capsys):
    pytest.importorskip("rich")
    bar = RichProgressBar(console_kwargs={"force_terminal": True, "width": 40})
    fit(RunReport(), bar, enable_progress_bar=True)
    assert f"Report: {tmp_path / 'report.html'}\n" in capsys.readouterr().out


def test_a_notebook_shows_a_figure_without_pyplot():
    assert Image.open(io.BytesIO(new_figure()[0]._repr_png_())).format == "PNG"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_run_that_is_loaded_under_autocast_has_its_trained_weights(fit, tmp_path, precision):
    fit(spectrum(), RunReport(), enable_checkpointing=True, precision=precision)
    expected = load_run(tmp_path).eigenfunctions(SIGNAL)
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(load_run(tmp_path).eigenfunctions(SIGNAL), expected)


def estimated():
    return PairEigenfunctions(3, max_steps=30, random_state=0).fit_transform(np.tanh(SIGNAL) ** 3)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_the_estimator_is_the_same_under_autocast_and_in_threads():
    expected, state = estimated(), torch.get_rng_state()
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(estimated(), expected)
    with ThreadPoolExecutor(2) as threads:
        for task in [threads.submit(estimated) for _ in range(2)]:
            np.testing.assert_array_equal(task.result(), expected)
    assert torch.get_rng_state().equal(state)


def test_the_control_is_the_start_whatever_the_default_dtype():
    with in_float64():
        model = DIMUA(num_charts=2, chart_dim=8)
        control_in_float64 = model.untrained_copy()
    for control in control_in_float64, model.untrained_copy():
        torch.testing.assert_close(control.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_extreme_windows_are_drawn_under_a_default_of_float64(fit, tmp_path):
    with in_float64():
        fit(spectrum())
    assert (tmp_path / "figures" / "spectrum_extremes.png").exists()


def test_a_fit_is_freed_without_a_test(fit):
    trainers = [weakref.ref(fit(LinearProbe(), spectrum())) for _ in range(2)]
    gc.collect()
    assert trainers[0]() is None  # torch may still hold the last one's optimizer.


def test_what_was_measured_is_not_pickled_with_the_trainer(fit):
    trainer = fit(spectrum())
    memory = pickle.loads(pickle.dumps(vars(trainer)["_atlas_memory"]))
    assert vars(trainer)["_atlas_memory"].of_model.lasting
    assert not memory.of_model.lasting


def test_figures_keep_their_look_under_latex_and_a_dark_theme(fit, tmp_path):
    fit(spectrum(), RunReport(), default_root_dir=tmp_path / "plain")
    with matplotlib.style.context(["dark_background", {"text.usetex": True}]):
        fit(spectrum(), RunReport(), default_root_dir=tmp_path / "dark")
    figures = sorted(path.name for path in tmp_path.glob("plain/figures/*.png"))
    assert len(figures) > 2
    for name in figures:
        plain, dark = (Image.open(tmp_path / run / "figures" / name) for run in ("plain", "dark"))
        np.testing.assert_array_equal(plain, dark, name)


@pytest.mark.parametrize(("name", "value"), [("lag", 40), ("test_fraction", 0.4), ("seed", 1)])
def test_an_argument_of_the_data_cannot_be_changed_afterwards(name, value):
    with pytest.raises(InputError, match=rf"Make a new SequenceDataModule\({name}=\.\.\.\)"):
        setattr(recording(), name, value)


def test_a_callbacks_changed_argument_is_recorded(fit):
    measuring, report = spectrum(), RunReport()
    fit(measuring, report)
    measuring.num_components = 2
    fit(measuring, report)
    assert report.record.config["trainer"]["callbacks"][0]["init_args"]["num_components"] == 2


def test_the_batch_size_can_be_changed_and_so_can_a_subclass():
    class Mine(SequenceDataModule):
        pass

    data, mine = recording(), recording(Mine)
    data.batch_size, mine.seed = 16, 1
    assert len(next(iter(data.train_dataloader())).anchor) == 16
    assert mine.seed == 1
