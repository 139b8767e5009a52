"""The top eigenfunctions of a sample, by our streaming Nyström and by scikit-learn's dense solver.

The kernel is the exact K⁺ of a walk on a torus, whose steps follow a von Mises law. Like a learned
hypersphere kernel it has no finite rank, and its first eigenfunction is the constant.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_atlas.benchmark.timing import Row, median_seconds, now
from lightning_atlas.errors import AtlasError
from lightning_atlas.spectral.comparison import alignment
from lightning_atlas.spectral.kernel_pca import Nystrom
from lightning_atlas.spectral.spectrum import Spectrum

NUM_COMPONENTS = 32
NUM_LANDMARKS = 768
BATCH_SIZE = 256
CONCENTRATIONS = torch.tensor([3.0, 2.5, 2.0])
LOG_NORMALISER = float(torch.special.i0(CONCENTRATIONS).log().sum())


def run(device: torch.device, num_samples: int = 10_000) -> list[Row]:
    try:
        from sklearn.decomposition import KernelPCA
    except ImportError as missing:
        raise AtlasError("This benchmark needs scikit-learn: pip install scikit-learn") from missing

    many = _embeddings(10 * num_samples)
    sample = many[:num_samples].clone()
    ours, ours_on_many = (partial(_nystrom, rows, device) for rows in (sample, many))
    seconds = median_seconds(ours, device)
    seconds_on_many = median_seconds(ours_on_many, device, repeats=1, warm_up=False)

    # scikit-learn centres the kernel, which takes out the constant. float32 halves its time.
    dense = KernelPCA(NUM_COMPONENTS - 1, kernel="precomputed", eigen_solver="dense", copy_X=False)
    start = now(device)
    dense.fit(_kernel(sample, sample).numpy())
    dense_seconds = now(device) - start

    spectrum = ours()
    dense_values = torch.from_numpy(dense.eigenvalues_) / num_samples
    error = float((spectrum.eigenvalues[1:] - dense_values).abs().max())
    dense_functions = torch.cat([torch.ones(num_samples, 1), torch.tensor(dense.eigenvectors_)], 1)
    agreement = alignment(spectrum.functions(sample, _kernel), dense_functions)
    if error > 0.01 or agreement < 0.99:
        raise AtlasError(
            f"The two solvers disagree: eigenvalues by {error:.1e}, with alignment {agreement:.4f}."
        )
    memory, memory_on_many = (_peak_bytes(job) / 1e6 for job in (ours, ours_on_many))
    remark = (
        f"Nyström on {NUM_LANDMARKS} landmarks against scikit-learn's dense KernelPCA on the CPU; "
        f"eigenvalues agree to {error:.3f}, "
        f"alignment {agreement:.4f}; ten times the samples take {seconds_on_many:.1f} s, and "
        f"{memory_on_many:.0f} MB of tensors at the peak against {memory:.0f} MB"
    )
    job = f"Top {NUM_COMPONENTS} eigenfunctions of {num_samples:,} samples"
    return [Row(job, seconds, dense_seconds, remark)]


def _embeddings(count: int) -> Tensor:
    angles = 2 * math.pi * torch.rand(count, 3, generator=torch.Generator().manual_seed(0))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * CONCENTRATIONS.sqrt().repeat(2)


def _kernel(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).sub_(LOG_NORMALISER).exp_()


def _nystrom(sample: Tensor, device: torch.device) -> Spectrum:
    solver = Nystrom(_kernel, sample[:NUM_LANDMARKS].to(device))
    for batch in sample.split(BATCH_SIZE):
        solver.update(batch.to(device))
    return solver.solve(NUM_COMPONENTS)


class _PeakMemory(TorchFunctionMode):
    """The most bytes that the tensors which torch returns inside the block take at once.

    The process's own size says little, since the allocator keeps what earlier jobs freed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self._alive: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple) else [result]
        self._alive.update(out.untyped_storage() for out in outputs if isinstance(out, Tensor))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._alive))
        return result


def _peak_bytes(job: Callable[[], object]) -> int:
    with _PeakMemory() as peak:
        job()
    return peak.bytes
