"""Names that users' programs, configs and checkpoints hold, wherever the code now lives."""

from pkgutil import resolve_name

import pytest

from lightning_atlas.callbacks import KernelPCA, LinearProbe

RELEASED = {
    "callbacks": "AtlasMonitor Discrepancy Eigenbasis FeatureMonitor KernelPCA LinearProbe",
    "callbacks.base": "Measurement Metrics Subject prefixed",
    "data.atari": "AtariARIDataModule AtariARIWrapper",
    "data.atari.datamodule": "AtariARIDataModule",
    "data.base": "PairDataModule",
    "data.cifar10": "CIFAR10DataModule",
    "data.image_folder": "ImageFolderDataModule",
    "data.manifolds": "ManifoldsDataModule",
    "data.mnist": "MNISTDataModule",
    "data.regions": "RegionsDataModule",
    "data.sampling": "Draw PairSource",
    "data.sequence": "SequenceDataModule",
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


def test_callbacks_keep_the_state_keys_that_checkpoints_hold():
    assert KernelPCA().state_key == "KernelPCA{'name': 'spectrum'}"
    assert LinearProbe().state_key == "LinearProbe{'probes': ['probe', 'whitened_probe']}"
