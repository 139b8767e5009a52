"""`PairEigenfunctions` beside deeptime's TICA and VAMPnet, on a chain with a known spectrum."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, median

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_atlas.benchmark.four_wells import NUM_CHANNELS, exact_eigenvalues, simulate
from lightning_atlas.benchmark.timing import Row, now
from lightning_atlas.errors import AtlasError, optional_import

COUNT = 4
TOLERANCE = 0.02


def run(
    device: torch.device, num_rows: int = 50_000, seeds: Sequence[int] = (0, 1, 2), epochs: int = 20
) -> list[Row]:
    optional_import("deeptime", "dev", "This benchmark")
    from lightning_atlas.estimators import PairEigenfunctions

    exact = exact_eigenvalues(COUNT)
    errors, seconds = defaultdict(list), defaultdict(list)

    def record(name: str, eigenvalues: np.ndarray, start: float) -> None:
        seconds[name].append(now(device) - start)
        errors[name].append(float(np.abs(eigenvalues - exact).max()))

    _vampnet(simulate(1000, 0)[1], device, epochs=1)  # Loads what torch imports on first use.
    for seed in seeds:
        cells, rows = simulate(num_rows, seed)
        start = now(device)
        ours = PairEigenfunctions(COUNT, device=str(device), random_state=seed).fit(rows)
        record("PairEigenfunctions", ours.eigenvalues_, start)
        record("its untrained control", ours.untrained_eigenvalues_, start)
        torch.manual_seed(seed)
        start = now(device)
        record("VAMPnet", _vampnet(rows, device, epochs), start)
        start = now(device)
        record("TICA", _tica(rows), start)
        record("TICA on the hidden cells", _tica(np.eye(cells.max() + 1)[cells]), start)

    if (worst := max(errors["PairEigenfunctions"])) > TOLERANCE:
        raise AtlasError(f"PairEigenfunctions is {worst:.3f} from the exact eigenvalues.")
    lines = [
        f"against deeptime's VAMPnet ({epochs} epochs); TICA takes "
        f"{1e3 * median(seconds['TICA']):.0f} ms; the exact eigenvalues are {exact.round(3)}",
        f"largest error of the {COUNT}, as the mean and the worst of {len(seeds)} seeds:",
        *(f"  {name:<26}{mean(each):.4f}  {max(each):.4f}" for name, each in errors.items()),
    ]
    job = f"Top {COUNT} eigenvalues of {num_rows:,} rows, {NUM_CHANNELS} channels"
    our_time, their_time = (median(seconds[name]) for name in ("PairEigenfunctions", "VAMPnet"))
    return [Row(job, our_time, their_time, "\n    ".join(lines))]


def _tica(rows: np.ndarray) -> np.ndarray:
    from deeptime.decomposition import TICA

    model = TICA(lagtime=1).fit_fetch(rows.astype(np.float64))
    return np.r_[1, np.sort(model.singular_values)[::-1][: COUNT - 1]]


def _vampnet(rows: np.ndarray, device: torch.device, epochs: int) -> np.ndarray:
    """The batches and epochs of deeptime's README, with a network like ours.

    The README's softmax and rate of 0.001 miss an eigenfunction of this system. TICA on the
    outputs gives the eigenvalues, so that it too may assume reversibility.
    """
    from deeptime.decomposition.deep import VAMPNet
    from deeptime.util.data import TrajectoryDataset
    from deeptime.util.torch import MLP

    rows = (rows - rows.mean(0)) / rows.std(0)
    lobe = MLP([rows.shape[1], 64, 64, 2 * COUNT], nn.GELU)
    loader = DataLoader(TrajectoryDataset(1, rows), batch_size=512, shuffle=True, drop_last=True)
    network = VAMPNet(lobe, device=device, learning_rate=5e-3).fit(loader, n_epochs=epochs)
    return _tica(network.fetch_model().transform(rows))
