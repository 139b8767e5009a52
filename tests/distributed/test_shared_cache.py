"""Separate runs that start at the same moment on one empty cache fill it once."""

import gzip
import time
from unittest import mock

import numpy as np
import torch
from torchvision import datasets

from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.data.atari import emulator
from lightning_atlas.data.images import cifar10_files
from lightning_atlas.data.mnist import files as mnist_files


def slowly(function):
    """A spy that leaves the other run time to make the same mistake."""
    return mock.Mock(side_effect=lambda *a, **k: time.sleep(0.1) or function(*a, **k))


def collect_atari(folder):
    data = AtariARIDataModule("Boxing", folder, 4, 560, 560, seed=0, num_workers=0)
    with mock.patch.object(emulator, "play", slowly(emulator.play)) as play:
        torch.distributed.barrier()
        data.prepare_data()
    return play.call_count, torch.stack(list(next(iter(data.train_dataloader()))))


def test_atari_frames_are_collected_once_and_each_process_reads_its_share(tmp_path):
    plays, shares = zip(*on_processes(2, collect_atari, tmp_path), strict=True)
    assert sum(plays) == 2 * 8  # Eight emulators, for pretraining and for the probe.
    whole = AtariARIDataModule("Boxing", tmp_path, 8, 560, 560, seed=0).train_dataloader()
    assert torch.cat(shares, dim=1).equal(torch.stack(list(next(iter(whole)))))


def download_mnist(folder):
    with mock.patch.object(mnist_files, "download", slowly(lambda *_: gzip.compress(b"0"))) as spy:
        torch.distributed.barrier()
        mnist_files.download_if_missing(folder)
    return spy.call_count


def download_cifar10(folder):
    archive = folder / datasets.CIFAR10.filename
    with (
        mock.patch.object(cifar10_files, "download", slowly(lambda *_: b"0")) as spy,
        mock.patch.object(datasets.utils, "extract_archive"),
        mock.patch.object(cifar10_files, "_read_official", side_effect=lambda _: archive.exists()),
    ):
        torch.distributed.barrier()
        cifar10_files.load_cifar10(folder)
    return spy.call_count


def download_both(folder):
    return download_mnist(folder), download_cifar10(folder)


def test_each_download_happens_once(tmp_path):
    assert np.sum(on_processes(2, download_both, tmp_path), axis=0).tolist() == [4, 1]
