import numpy as np
from scipy.signal import lfilter

STICKY = np.array([[0.95, 0.05, 0], [0.05, 0.85, 0.1], [0, 0.1, 0.9]])
CYCLE = np.roll(np.eye(4), 1, axis=1) * 0.9 + 0.025


def walk(transitions, length, seed=0):
    thresholds, states = transitions.cumsum(1)[:, :-1], [0]
    for draw in np.random.default_rng(seed).random(length - 1):
        states.append(np.searchsorted(thresholds[states[-1]], draw))
    return np.array(states)


def hidden(states, seed=0, channels=20):
    """Each state shows as ± its own pattern, so no linear function tells the states apart."""
    patterns = np.random.default_rng(99).normal(size=(4, channels))
    random = np.random.default_rng(seed)
    signs = random.choice([-1, 1], (len(states), 1))
    return patterns[states] * signs + 0.3 * random.normal(size=(len(states), channels))


def drift(length=400, channels=3, seed=0):
    noise = np.random.default_rng(seed).normal(size=(length, channels))
    return lfilter([1], [1, -0.9], noise, axis=0)
