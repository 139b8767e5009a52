import errno
import os
import pickle
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas import storage
from lightning_atlas.errors import InputError, StorageError


def write(path, text):
    with storage.atomic_path(path) as temporary:
        temporary.write_text(text)


def test_a_file_changes_only_when_its_writer_has_finished(tmp_path):
    path = tmp_path / "new" / "a[1].txt"
    write(path, "old")
    with storage.atomic_path(path) as temporary:
        temporary.write_text("new")
        assert (path.read_text(), temporary.suffix) == ("old", ".txt")
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), StorageError),
        (PermissionError(errno.EACCES, "Permission denied"), StorageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace"), (Path, "mkdir")])
def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch, failure, raised, owner, step):
    def fail(*_, **__):
        raise failure

    path = tmp_path / "a.txt"
    write(path, "old")
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, fail)
        with pytest.raises(raised) as caught:
            write(path, "new")
    assert raised is KeyboardInterrupt or f"{path}: {failure.strerror}" in str(caught.value)
    assert {own: own.read_text() for own in tmp_path.iterdir()} == {path: "old"}


def test_a_dead_writers_file_is_cleared_away_and_a_live_ones_is_not(tmp_path):
    path = tmp_path / "a[1].txt"
    dies = (
        "import os, sys, pathlib; from lightning_atlas import storage\n"
        "with storage.atomic_path(pathlib.Path(sys.argv[1])) as own:\n"
        "    own.touch(); os._exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", dies, path], check=True)
    (dead,) = tmp_path.iterdir()
    elsewhere = dead.with_name(dead.name.replace(storage._host(), "00000000"))
    elsewhere.touch()
    with storage.atomic_path(path) as alive:
        alive.touch()
        write(path, "other")
        assert set(tmp_path.iterdir()) == {path, alive, elsewhere}
    with storage.exclusive(path):  # Under the lock, no other host can be writing either.
        assert not elsewhere.exists()


def test_a_second_holder_waits_for_the_lock(tmp_path):
    entered = threading.Event()

    def second():
        with storage.exclusive(tmp_path / "cache"):
            entered.set()

    thread = threading.Thread(target=second)
    with storage.exclusive(tmp_path / "cache"):
        thread.start()
        assert not entered.wait(0.2)
    assert entered.wait(120)
    thread.join()


@pytest.mark.parametrize("found", [None, 0, -1, "1", 1.0, True])
def test_only_a_whole_number_is_a_format(found):
    with pytest.raises(InputError, match=r"a\.pt has no format number"):
        storage.check_format(found, 2, "a.pt")


def test_older_formats_pass_and_newer_ones_are_refused_by_name():
    for found in (1, 2):
        storage.check_format(found, 2, "a.pt")
    with pytest.raises(InputError, match=r"a\.pt has format 3, .* up to format 2\. Upgrade"):
        storage.check_format(3, 2, "a.pt")


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_damaged_tensors_are_never_read_as_other_values(tmp_path_factory, place, bit, cut):
    path, values = tmp_path_factory.getbasetemp() / "mangled.pt", torch.arange(1000.0)
    storage.save_tensors({"values": values}, path)
    content = bytearray(path.read_bytes())
    position = int(place * len(content))
    content[position] ^= 1 << bit
    path.write_bytes(content[:position] if cut else content)
    try:
        outcome = torch.equal(storage.load_tensors(path)["values"], values) and not cut
    except InputError as error:
        outcome = "mangled.pt" in str(error)
    assert outcome  # A flipped bit of padding is harmless.


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_pickled_code_runs(tmp_path):
    content = {"value": Touches(tmp_path / "touched")}
    torch.save(content, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(content))
    for name in ("a.pt", "b.pt"):
        with pytest.raises(InputError, match="more than tensors"):
            storage.load_tensors(tmp_path / name)
    assert not (tmp_path / "touched").exists()


def test_a_refusal_names_the_class_that_a_file_holds_and_its_cure_works(tmp_path):
    torch.save({"share": Fraction(1, 3)}, path := tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"fractions\.Fraction.*add_safe_globals"):
        storage.load_tensors(path)
    with torch.serialization.safe_globals([Fraction, type(path)]):
        assert storage.load_tensors(path) == {"share": Fraction(1, 3)}
        assert type(path) in torch.serialization.get_safe_globals()
    assert type(path) not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_refuses_no_run(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    path = tmp_path / "cache.pt"
    with storage.occupied(tmp_path, cure=""), storage.atomic_path(path) as of_another:
        of_another.write_text("whole")
        with storage.exclusive(path):
            assert of_another.exists()
    assert path.read_text() == "whole"


def test_a_taken_folder_names_the_lock_that_a_killed_run_may_leave(tmp_path):
    with storage.occupied(tmp_path, cure=""), pytest.raises(InputError, match=r"delete .*\.lock"):
        storage.occupied(tmp_path, cure="").__enter__()


def test_a_forbidden_file_is_not_called_damaged(tmp_path, monkeypatch):
    def forbidden(path, **_):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    storage.save_tensors({}, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "load", forbidden)  # Whoever runs the tests may read everything.
    with pytest.raises(InputError, match=r"a\.pt: Permission denied\.$"):
        storage.load_tensors(tmp_path / "a.pt")
