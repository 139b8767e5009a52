"""Names that users' programs, configs and checkpoints hold."""

from pkgutil import resolve_name

import pytest

from lightning_atlas.callbacks import KernelPCA, LinearProbe
from lightning_atlas.runs.migrations import with_current_classes

RELEASED = {
    "callbacks": "AtlasMonitor Discrepancy Eigenbasis FeatureMonitor KernelPCA LinearProbe",
    "callbacks.base": "Measurement Metrics Subject",
    "data.atari": "AtariARIDataModule AtariARIWrapper",
    "data.atari.datamodule": "AtariARIDataModule",
    "data.base": "PairDataModule",
    "data.mnist": "MNISTDataModule",
    "data.sampling": "Draw PairSource",
    "losses.atlas": "atlas_mmd membership_spread",
    "methods.authors": "load_authors_weights",
    "methods.base": "OptimizerFactory PairMethod SchedulerFactory",
    "networks.encoders": "ConvNet MLP",
    "reporting.style": "LEARNED TRUTH new_figure",
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_can_be_imported(module):
    found = resolve_name(f"lightning_atlas.{module}")
    assert [name for name in RELEASED[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize(
    "stored",
    [
        "cifar10.CIFAR10DataModule",
        "image_folder.ImageFolderDataModule",
        "manifolds.ManifoldsDataModule",
        "regions.RegionsDataModule",
        "sequence.SequenceDataModule",
        "mnist.MNISTDataModule",
    ],
)
def test_a_stored_class_path_leads_to_its_class(stored):
    config = with_current_classes({"data": [{"class_path": f"lightning_atlas.data.{stored}"}]})
    assert resolve_name(config["data"][0]["class_path"]).__name__ == stored.partition(".")[2]


def test_callbacks_keep_the_state_keys_that_checkpoints_hold():
    assert KernelPCA().state_key == "KernelPCA{'name': 'spectrum'}"
    assert LinearProbe().state_key == "LinearProbe{'probes': ['probe', 'whitened_probe']}"
