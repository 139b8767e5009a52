"""A Markov chain with a known spectrum, seen through a nonlinear map that hides it from TICA."""

import numpy as np

NUM_CELLS = 48
NUM_CHANNELS = 32
_NOISE = 0.02


def transition_matrix() -> np.ndarray:
    """A Metropolis walk on a line with four wells. It is reversible, so its spectrum is real."""
    place = np.linspace(0, 1, NUM_CELLS)
    energy = 1.5 * np.cos(8 * np.pi * place) + 0.5 * place
    proposal = np.exp(-0.5 * ((place[:, None] - place) / 0.1) ** 2)
    moves = proposal / proposal.sum(1).max() * np.minimum(1, np.exp(energy[:, None] - energy))
    return moves + np.diag(1 - moves.sum(1))


def exact_eigenvalues(count: int) -> np.ndarray:
    return np.sort(np.linalg.eigvals(transition_matrix()).real)[::-1][:count]


def simulate(num_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells visited, and what is seen of them, `[num_rows, NUM_CHANNELS]`.

    The cell sets the radius of a point in the plane, whose angle is new at every step. Each channel
    is the sine of a random projection of that point, plus noise. The angle and the noise have no
    memory, so the observed process has no larger eigenvalues than the chain.
    """
    random = np.random.default_rng(seed)
    thresholds = transition_matrix().cumsum(1)[:, :-1]
    cells = np.empty(num_rows, int)
    cell = NUM_CELLS // 8
    for row, draw in enumerate(random.random(num_rows)):
        cell = cells[row] = int(np.searchsorted(thresholds[cell], draw))
    angle = random.uniform(0, 2 * np.pi, num_rows)
    points = (1 + 2 * cells / NUM_CELLS)[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    channels = np.sin(points @ random.normal(size=(2, NUM_CHANNELS)))
    return cells, (channels + _NOISE * random.normal(size=channels.shape)).astype(np.float32)
