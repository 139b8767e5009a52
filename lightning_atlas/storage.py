"""Rules that every stored thing follows: whole or absent, numbered, and free of pickles."""

import errno
import glob
import io
import json
import os
import re
import socket
import sys
import time
import uuid
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path

from lightning_atlas.errors import AtlasError, InputError, StorageError, cannot_open

UNDECODED = "\N{REPLACEMENT CHARACTER}"
STAMP_NAME = ".results.json"
"""Marks the folder of a run under the user's own Trainer."""

_PARTIAL = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}\.partial(\.\w+)?")
_ON_WINDOWS = os.name == "nt"
_PATHS = [f"pathlib.{at}{kind}Path" for at in ("", "_local.") for kind in ("Posix", "Windows")]
"""As any system and any Python stores them."""
_PLAIN_CLASSES: tuple[Any, ...] = (Namespace, *((Path, name) for name in _PATHS))
"""Usual among a module's hyperparameters, and building one runs no code from the file."""


def data_folder(data_dir: str | Path | None) -> Path:
    """`data_dir`, or the user's cache folder when it is None."""
    if data_dir is None and (cache := os.environ.get("XDG_CACHE_HOME")):  # On Windows too.
        return Path(cache, "lightning-atlas")
    return user_cache_path("lightning-atlas") if data_dir is None else Path(data_dir).expanduser()


def local_path(path: object) -> Path:
    """Lightning also takes a `file://` address, and may have shortened its slashes."""
    return Path(re.sub("^file:(//)?", "", str(path)))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and turn the system's errors into one that names the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except AtlasError:
        raise
    except OSError as error:
        is_held = _ON_WINDOWS and isinstance(error, PermissionError)
        cure = "Close any program that has it open" if is_held else "Free some space there"
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. "
            f"{cure}, or choose a folder that you can write to."
        ) from error


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary name beside `target`, and rename it to `target` if the block succeeds.

    The name keeps the suffix, so writers that choose a format by suffix work unchanged.
    """
    writer = f"{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    temporary = target.with_name(f".{target.stem}.{writer}.partial{target.suffix}")
    try:
        with writing(target):
            _remove(filter(_writer_is_dead, _partials_of(target)))
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            for _ in range(100 if _ON_WINDOWS else 0):  # There a reader or a virus scan blocks it.
                with suppress(PermissionError):
                    temporary.replace(target)
                    return
                time.sleep(0.1)
            temporary.replace(target)
    finally:
        _remove([temporary])


def save_text(text: str, path: Path) -> None:
    """Write UTF-8, atomically. A file name that is not Unicode is spelt with backslashes."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def acquired(lock: BaseFileLock, seconds: float = 0) -> bool:
    """False if another process still holds it after that long. -1 waits for ever."""
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    except (OSError, NotImplementedError) as error:
        # Some cluster file systems have no locks, which is no reason to refuse a run.
        if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Hold a lock beside `target`, so that runs which share a cache make it only once."""
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    with writing(target):
        if not acquired(lock, 1):
            waiting = f"Waiting for another run that is making {target}."
            print(waiting, f"If there is none, delete {lock.lock_file}.", file=sys.stderr)
            acquired(lock, -1)
    try:
        _remove(_partials_of(target) if lock.is_locked else ())
        yield
    finally:
        lock.release()


@contextmanager
def occupied(folder: Path, cure: str) -> Iterator[None]:
    """Be the only process that writes in `folder`, and clear away what a killed one left."""
    lock = FileLock(folder / ".lock")
    with writing(folder / "config.yaml"):
        if not acquired(lock):
            raise InputError(
                f"Another process is still running in {folder}. {cure} If it has been killed, "
                f"delete {lock.lock_file}."
            )
    try:
        _remove(path for path in folder.rglob(".*.partial*") if _PARTIAL.fullmatch(path.name))
        yield
    finally:
        _remove([Path(lock.lock_file)])
        lock.release()


def has_run_config(folder: Path) -> bool:
    """Whether a command wrote its `config.yaml`, which has every setting, unlike a typed one."""
    config = folder / "config.yaml"
    return config.is_file() and b"enable_autolog_hparams:" in config.read_bytes()


def is_run_folder(folder: Path) -> bool:
    return (folder / STAMP_NAME).exists() or has_run_config(folder)


def run_folder_of(checkpoint: str | Path) -> Path:
    """Where its run is, if that is still there. A link such as `best.ckpt` may lead into it."""
    path = local_path(checkpoint).absolute()
    own, linked = path.parent.parent, Path(os.path.realpath(path)).parent.parent
    with suppress(OSError):  # A folder above may be someone else's.
        return linked if is_run_folder(linked) and not is_run_folder(own) else own
    return own


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _partials_of(target: Path) -> Iterator[Path]:
    pattern = f".{glob.escape(target.stem)}.*.partial{glob.escape(target.suffix)}"
    return (path for path in target.parent.glob(pattern) if _PARTIAL.fullmatch(path.name))


def _writer_is_dead(partial: Path) -> bool:
    writer = _PARTIAL.fullmatch(partial.name)
    return bool(writer and writer["host"] == _host() and not psutil.pid_exists(int(writer["pid"])))


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def open_text(path: Path, errors: str = "replace") -> IO[str]:
    """A UTF-8 or UTF-16 file, with a byte order mark or not. Other bytes become `UNDECODED`."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors, newline="")


def read_small_file(path: Path, max_bytes: int, kind: str) -> str:
    """A file that a user wrote, such as "a config". One over `max_bytes` is never read whole."""
    try:
        with open_text(path) as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) > max_bytes:
        raise InputError(f"{path} is over {max_bytes:,} bytes, too large for {kind}.")
    return text


def check_format(found: object, newest: int, source: str | Path) -> None:
    """Refuse a stored thing that has no format number, or one from a later release."""
    if type(found) is not int or found < 1:
        raise InputError(f"{source} has no format number, so lightning-atlas did not write it.")
    if found > newest:
        raise InputError(
            f"{source} has format {found}, and this release reads up to format {newest}. "
            "Upgrade lightning-atlas."
        )


def save_tensors(content: dict[str, Any], path: Path) -> None:
    """Write tensors and plain values with `torch.save`, atomically."""
    import torch  # `report` and `sweep` use this file, and start in an instant without torch.

    from lightning_atlas.plain_values import without_numpy

    with atomic_path(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(without_numpy(content), file)
        except RuntimeError as error:
            # torch's zip writer hides a full disk behind an error of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_tensors(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    """Read what `save_tensors` wrote, on the CPU, without running any pickled code."""
    import torch

    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    mmap &= not _ON_WINDOWS  # Windows cannot replace a mapped file, as resuming does.
    try:
        _verify_checksums(path)
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([k for k in _PLAIN_CLASSES if k not in allowed]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except PermissionError as error:
        raise cannot_open(error) from error
    except Exception as error:  # A damaged archive can raise nearly anything.
        problem = "it is cut off, damaged, or holds more than tensors. Use another copy."
        if found := re.search(r"GLOBAL ([\w.]+) ", str(error)):
            problem = (
                f"it holds more than tensors ({found[1]}), and loading that could run code. Keep "
                "such objects out of it, as with save_hyperparameters(ignore=...). If you trust "
                "the file, allow them with torch.serialization.add_safe_globals."
            )
        raise InputError(f"Cannot read {path}: {problem}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not named tensors.")
    return content


def _verify_checksums(path: str | Path) -> None:
    """`torch.save` writes a CRC-32 for each tensor, and `torch.load` never looks at it."""
    if not zipfile.is_zipfile(path):  # A file from before torch 1.6 is no archive.
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # 0 means that the writer had them turned off.
                with archive.open(member) as file:
                    while file.read(2**20):
                        pass
