"""A disk that fills up, and a loss that diverges."""

import resource
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import InputError, StorageError
from lightning_atlas.methods import VICReg
from lightning_atlas.methods.base.divergence import Diverged, LossWatch
from lightning_atlas.runs.metrics_log import MetricsLog, read_rows
from tests.runs.runs import assert_same_run, atlas, checkpoint, last


@pytest.fixture
def limit_file_size():
    """Writes past the limit fail in the kernel, as they do on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # Python starts so.
    yield lambda size=earlier[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_full_disk_keeps_the_previous_checkpoint(
    recipe, uninterrupted, plan, limit_file_size, tmp_path, capsys
):
    folder = tmp_path / "runs" / "run"
    plan["step", 4] = lambda _: limit_file_size(last(folder).stat().st_size // 2)
    status = atlas("fit", "--config", recipe, "--run_name", "run")
    limit_file_size()
    error = capsys.readouterr().err
    assert status == 1
    assert f"Cannot write {last(folder)}: File too large" in error
    assert "Step 4 is saved" in error
    assert list(last(folder).parent.iterdir()) == [last(folder)]
    assert atlas("fit", "--ckpt_path", last(folder)) == 0
    assert_same_run(folder, uninterrupted)


def test_a_folder_that_cannot_be_made_is_an_error(recipe, tmp_path, capsys):
    (tmp_path / "runs").write_text("a file")
    assert atlas("fit", "--config", recipe) != 0
    assert str(tmp_path / "runs") in capsys.readouterr().err


def test_a_row_that_cannot_be_logged_is_an_error(tmp_path):
    log = MetricsLog(tmp_path)
    log.log_metrics({"loss": 1.0}, 0)
    log.path.unlink()
    log.path.mkdir()
    with pytest.raises(StorageError, match=r"metrics\.csv"):
        log.log_metrics({"loss": 1.0}, 1)


def test_metrics_that_a_spreadsheet_saved_are_read_or_refused_but_never_dropped(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b'\xef\xbb\xbf"loss","step"\r\n0.5,9\r\n,\r\n')
    assert read_rows(path) == [{"loss": "0.5", "step": "9"}]
    path.write_bytes(b"loss;step\r\n0,5;9\r\n")
    with pytest.raises(InputError, match=r"metrics\.csv has been changed"):
        read_rows(path)


def spoil_gradient(module):
    next(module.parameters()).grad.fill_(torch.nan)


@pytest.mark.parametrize(
    ("after", "message", "kept"),
    [
        (6, "The loss is not finite at step 8: loss/trace is nan.", 6),
        (7, "are not finite after step 8.", 6),  # Its loss was finite, and a checkpoint is due.
    ],
)
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    recipe, plan, tmp_path, capsys, after, message, kept
):
    plan["step", after] = spoil_gradient
    assert atlas("fit", "--config", recipe, "--run_name", "run") == 1
    error = capsys.readouterr().err
    assert message in error
    assert f"Step {kept} is saved" in error
    saved = checkpoint(tmp_path / "runs" / "run")
    assert saved["global_step"] == kept
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())
    assert not list(tmp_path.rglob("summary.json"))


class Overflowing(VICReg):
    def loss_terms(self, anchor, positive):
        extra = torch.tensor(torch.inf if self.global_step == 2 else 0.0)
        return super().loss_terms(anchor, positive) | {"extra": extra}


def test_a_users_own_trainer_stops_and_names_only_the_bad_term(make_trainer, tmp_path):
    saving = ModelCheckpoint(tmp_path, every_n_train_steps=1)
    trainer = make_trainer(max_steps=9, callbacks=[saving], enable_checkpointing=True)
    with pytest.raises(Diverged, match=r"at step 3: loss/extra is inf\. "):
        trainer.fit(Overflowing(), RegionsDataModule(batch_size=16))
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["epoch=0-step=2.ckpt"]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_between_reads_the_device_is_not_asked_and_the_first_bad_step_is_kept():
    watch = LossWatch()
    values = torch.tensor([[1, 2], [1, -torch.inf], [torch.nan, torch.nan], [1, 2]]).unbind()
    with Operations() as operations:
        for step in range(3):
            watch.latest = step + 1, ["a", "b"], values[step]
            watch.end_batch(read_every=4)
    assert operations.count == 0
    watch.latest = 4, ["a", "b"], values[3]
    with pytest.raises(Diverged, match=r"at step 2: loss/b is -inf\. "):
        watch.end_batch(read_every=4)
