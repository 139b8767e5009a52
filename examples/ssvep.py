"""Score a run within each SSVEP session, as MOABB does. See docs/guides/eeg.md.

python examples/ssvep.py ssvep runs/eeg
"""

import argparse
from pathlib import Path

import mne
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_atlas import load_run
from lightning_atlas.runs.saved_run import SavedRun

RATE = 256


def session_accuracy(run: SavedRun, file: Path) -> float:
    """By five folds of the trials, each the mean of its windows from 2 to 4 s after its event."""
    events = mne.read_events(file.with_name(file.name.replace("_raw.fif", "-eve.fif")))
    trials = mne.Epochs(mne.io.read_raw(file), events, tmin=2, tmax=4 - 1 / RATE, baseline=None)
    windows = sliding_window_view(trials.get_data(), RATE, axis=2)[:, :, :: RATE // 4].swapaxes(
        1, 2
    )
    features = run.transform(np.concatenate(windows)).reshape(*windows.shape[:2], -1).mean(1)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(probe, features, events[:, 2], cv=folds).mean()


def score(folder: Path, run: Path) -> pd.DataFrame:
    """Each subject's accuracy, as the mean over their sessions."""
    files = sorted(folder.glob("subject*/*_raw.fif"))
    if not files:
        raise SystemExit(f"{folder} has no files such as subject01/NAME_raw.fif.")
    runs = {"trained": load_run(run), "untrained": load_run(run, untrained=True)}
    scores = {name: [session_accuracy(own, file) for file in files] for name, own in runs.items()}
    return pd.DataFrame(scores).groupby([file.parent.name for file in files]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=score.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("run", type=Path)
    mne.set_log_level("error")
    print(score(**vars(parser.parse_args())).round(3).to_string())
