import shlex
import shutil
import warnings

import pytest

from lightning_atlas import limits
from lightning_atlas.cli import main
from lightning_atlas.data import AtariARIDataModule, CIFAR10DataModule, MNISTDataModule
from lightning_atlas.methods.base import PairMethod


class LongWork(BaseException):
    """Collecting, downloading or training was about to start."""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in `tmp_path`, on a machine with 16 GB and 1 TB free.

    It stops at the first long work.
    Returns "accepted", or else the error, which is checked to be a proper refusal.
    """

    def stop(*_):
        raise LongWork

    for costly in (AtariARIDataModule, CIFAR10DataModule, MNISTDataModule):
        monkeypatch.setattr(costly, "prepare_data", stop)
    monkeypatch.setattr(PairMethod, "on_train_start", stop)
    monkeypatch.setattr(limits, "memory_size", lambda: 16 * 10**9)
    disk = shutil.disk_usage(tmp_path)._replace(free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.chdir(tmp_path)

    def run(line):
        before = set(tmp_path.rglob("*"))
        try:
            # Python hides these from users, and pytest does not.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                status = main(shlex.split(line))
        except LongWork:
            return "accepted"
        error = capsys.readouterr().err
        assert status == 2
        assert error.startswith("error: ")
        assert len(error.splitlines()) <= 2
        assert set(tmp_path.rglob("*")) == before
        return error

    return run
