import gc
import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from lightning import Trainer
from torch.utils.data import BatchSampler, DataLoader

from lightning_atlas.callbacks.base import Measurement

# W&B's machine probes and lightly's version check would use the network too.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
    LIGHTLY_DID_VERSION_CHECK="True",
)
if "PYTEST_XDIST_WORKER" in os.environ:  # One worker a core, so one thread a worker.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all that the libraries have made.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def forget_seeds():
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _same_start_for_shared_fixtures():
    forget_seeds()


@pytest.fixture(autouse=True)
def _same_start():
    forget_seeds()
    yield
    forget_seeds()  # A module's fixture may be made between two of its tests.


@pytest.fixture(autouse=True)
def _plain_loader_classes():
    """Lightning patches them while it asks for a loader, and leaves them so if that is refused."""
    before = {kind: dict(vars(kind)) for kind in (DataLoader, BatchSampler)}
    yield
    for kind, attributes in before.items():
        if kind.__init__ is not attributes["__init__"]:
            for name in vars(kind).keys() - attributes.keys():
                delattr(kind, name)
            for name in attributes.keys() & {"__init__", "__setattr__", "__delattr__"}:
                setattr(kind, name, attributes[name])


@pytest.fixture(scope="module")
def unsaved_figures():
    """Measurements build their figures and save none. Rendering is a third of a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Measurement, "draw", lambda self, trainer, name, make, caption="": make())
        yield


@pytest.fixture(scope="module")
def strong_penalties():
    """The converged probe tries only these. On tiny, separable data the weakest take seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_atlas.probing.convex.LOGISTIC_PENALTIES", (1.0, 1e-1, 1e-2))
        yield


@pytest.fixture(scope="session")
def reference():
    """Read a file of tests/reference."""
    return lambda name: json.loads((Path(__file__).parent / "reference" / name).read_text())


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets: MNIST/raw, cifar10-jpeg.tar.gz and ecg_mitbih_100.csv."""
    folder = os.environ.get("LIGHTNING_ATLAS_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LIGHTNING_ATLAS_TEST_DATA does not name a folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def ssvep(real_data, tmp_path_factory):
    """The folder of real EEG, unpacked, with a subfolder for each subject."""
    folder = tmp_path_factory.mktemp("eeg")
    with tarfile.open(real_data / "ssvep.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)
    return folder / "ssvep"


@pytest.fixture
def make_trainer(tmp_path):
    """A quiet CPU trainer that writes under tmp_path."""
    quiet = {
        "accelerator": "cpu",
        "default_root_dir": tmp_path,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lambda **options: Trainer(**quiet | options)


@pytest.fixture(scope="session")
def atari_cache(tmp_path_factory):
    """A `data_dir` for `tiny.BOXING`, so that each worker plays those frames once."""
    return tmp_path_factory.mktemp("boxing")
