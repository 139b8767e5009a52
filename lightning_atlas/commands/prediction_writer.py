"""Writing a module's outputs to one `.npz` file, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from torch import Tensor, nn

from lightning_atlas.contracts import HasAtlas
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.limits import require_disk
from lightning_atlas.storage import atomic_path

PREDICTIONS_FORMAT = 1


def write_predictions(
    subject: Subject,
    batches: Iterable[Any],
    path: Path,
    basis: nn.Module | None = None,
    see: Callable[[Tensor], object] = lambda _: None,
) -> None:
    """Write one row for each input, in order, and show `see` each batch's inputs.

    A batch is `(inputs,)`, `(inputs, names)` or `(inputs, names, rows)`. The file holds `format`,
    `embeddings`, `rows` (by default the input's position), `names` if there are any,
    `eigenfunctions` if there is a `basis`, and `charts` if the module is an atlas.
    """
    outputs = _outputs(subject, batches, basis, see)
    first = next(outputs, None)
    if first is None:
        raise InputError("There are no inputs to predict on. Give at least one.")
    if isinstance(batches, Sized):
        size = len(batches) * sum(array.nbytes for array in first.values())
        cure = "Choose another --output, or predict on less data at a time."
        require_disk(2 * size, path.parent, f"Writing {path.name}", cure)

    with atomic_path(path) as temporary, ExitStack() as files:
        # Spool beside the target, since the system's temporary folder may be held in memory.
        spools = {key: _Spool(files.enter_context(TemporaryFile(dir=path.parent))) for key in first}
        for output in chain([first], outputs):
            for key, array in output.items():
                spools[key].append(array)
        with ZipFile(temporary, "w") as archive:
            with archive.open("format.npy", "w") as member:
                np.save(member, np.array(PREDICTIONS_FORMAT))
            for key, spool in spools.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    spool.write_joined(member)


def _outputs(
    subject: Subject,
    batches: Iterable[Any],
    basis: nn.Module | None,
    see: Callable[[Tensor], object],
) -> Iterator[dict[str, np.ndarray]]:
    done = 0
    for inputs, *identity in batches:
        tensors: dict[str, Tensor] = {"embeddings": subject.features(inputs)}
        see(inputs)
        if basis is not None:
            tensors["eigenfunctions"] = subject.call(basis, inputs)
        if isinstance(atlas := subject.module, HasAtlas):
            tensors["charts"] = subject.call(atlas.atlas_view, inputs).membership.argmax(1)
        output = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
        if identity:
            output["names"] = np.array([str(name) for name in identity[0]])
        rows = identity[1] if len(identity) > 1 else range(done, done + len(inputs))
        output["rows"] = np.asarray(rows, dtype=np.int64)
        done += len(inputs)
        yield output


class _Spool:
    """Batches kept on disk until the array's length, and its longest string, are known."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.layouts: list[tuple[np.dtype, tuple[int, ...]]] = []

    def append(self, batch: np.ndarray) -> None:
        self.layouts.append((batch.dtype, batch.shape))
        np.save(self.file, batch, allow_pickle=False)

    def write_joined(self, target: IO[bytes]) -> None:
        dtypes, shapes = zip(*self.layouts, strict=True)
        dtype = np.result_type(*set(dtypes))
        shape = (sum(rows for rows, *_ in shapes), *shapes[-1][1:])
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(target, header)
        self.file.seek(0)
        for _ in self.layouts:
            target.write(np.load(self.file).astype(dtype, copy=False).tobytes())
        self.file.close()  # Frees its disk space for the next array.
