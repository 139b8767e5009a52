"""One small DataModule of each kind that can be kept on a device."""

from lightning_atlas import data
from tests import tiny

KINDS = ("atari", "cifar10", "folder", "mnist", "recording")


def small_data(kind, folder, atari_cache):
    if kind == "atari":
        return data.AtariARIDataModule(**tiny.BOXING, data_dir=atari_cache, batch_size=8)
    if kind == "cifar10":
        names = [f"{split}/{name}" for split in ("train", "test") for name in "abcdefghij"]
        tiny.write_images(folder, names, count=10)
        return data.CIFAR10DataModule(folder, batch_size=8)
    if kind == "folder":
        return data.ImageFolderDataModule(tiny.write_images(folder), 16, batch_size=8)
    if kind == "mnist":
        return data.MNISTDataModule(tiny.write_mnist(folder), num_images=64, batch_size=8)
    folder.mkdir(exist_ok=True)
    path = tiny.write_heartbeats(folder / "ecg.csv")
    return data.SequenceDataModule(path, ["beat_phase"], batch_size=8)
