"""Score runs on the SSVEP recordings, by the protocol of docs/guides/eeg.md.

python examples/ssvep.py ssvep runs/eeg --csv scores.csv
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mne
import numpy as np
import torch
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_atlas import load_run
from lightning_atlas.data import SequenceDataModule

RATE = 256
TRIAL_ROWS, TRIAL_MIDDLE = 2 * RATE, 3 * RATE  # From 2 to 4 s after the event.
PROTOCOLS = ("within_session", "other_subjects", "other_subjects_centred")
SUBJECT_SETS = {"all": range(1, 13), "1 to 6": range(1, 7), "7 to 12": range(7, 13)}


class Trials(NamedTuple):
    windows: torch.Tensor
    labels: np.ndarray
    subjects: np.ndarray
    sessions: np.ndarray


def read_trials(folder: Path) -> Trials:
    """Each trial's samples, scaled by its own recording as `eeg.yaml` scales them."""
    files = sorted(folder.glob("subject*/*_raw.fif"))
    if not files:
        raise SystemExit(f"{folder} has no files such as subject01/NAME_raw.fif.")
    windows, rows = [], []
    for file in files:
        events = mne.read_events(file.with_name(file.name.replace("_raw.fif", "-eve.fif")))
        first_sample = mne.io.read_raw(file, verbose="error").first_samp
        middles = events[:, 0] - first_sample + TRIAL_MIDDLE
        data = SequenceDataModule(file, window=TRIAL_ROWS, scale_by="recording")
        found = torch.cat([x[np.isin(at, middles)] for x, _, at in data.prediction_batches()])
        if len(found) != len(events):
            raise SystemExit(f"{file} ends before its last trial does. Leave it out.")
        windows.append(found)
        rows += [(label, int(file.parent.name[-2:]), file.name) for label in events[:, 2]]
    return Trials(torch.cat(windows), *map(np.array, zip(*rows, strict=True)))


@torch.no_grad()
def embeddings(run: Path, trials: Trials) -> dict[str, np.ndarray]:
    """Those of the trained model and of its control, by the prefix of their scores."""
    if settings_of(run)["data"]["init_args"].get("scale_by") != "recording":
        raise SystemExit(f"{run} did not scale each recording by itself. Fit it with eeg.yaml.")
    model = load_run(run).model.for_prepared_inputs
    models = {"": model, "untrained_": model.untrained_copy().eval()}
    return {prefix: each(trials.windows).double().numpy() for prefix, each in models.items()}


def settings_of(run: Path) -> dict[str, Any]:
    return yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))


def is_correct(features: np.ndarray, trials: Trials) -> dict[str, np.ndarray]:
    """For each protocol, whether each trial is classified right while it is held out."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    within, centred = np.empty_like(trials.labels), features.copy()
    for session in np.unique(trials.sessions):
        own = trials.sessions == session
        within[own] = cross_val_predict(probe, features[own], trials.labels[own], cv=folds)
        centred[own] -= features[own].mean(0)
    across = [
        cross_val_predict(probe, x, trials.labels, groups=trials.subjects, cv=LeaveOneGroupOut())
        for x in (features, centred)
    ]
    return {name: p == trials.labels for name, p in zip(PROTOCOLS, [within, *across], strict=True)}


def subject_rows(run: Path, trials: Trials) -> Iterator[dict[str, Any]]:
    """Each subject's accuracies, as means over that subject's sessions."""
    correct = {
        prefix + name: values
        for prefix, features in embeddings(run, trials).items()
        for name, values in is_correct(features, trials).items()
    }
    for subject in np.unique(trials.subjects):
        sessions = [trials.sessions == s for s in set(trials.sessions[trials.subjects == subject])]
        row = {"run": run.name, "seed": settings_of(run)["seed_everything"], "subject": subject}
        yield row | {
            name: round(np.mean([values[own].mean() for own in sessions]), 4)
            for name, values in correct.items()
        }


def score(folder: Path, runs: list[Path], table: Path | None) -> None:
    """Print the mean accuracy over subjects: its mean and standard deviation over the runs."""
    trials = read_trials(folder)
    by_run = [list(subject_rows(run, trials)) for run in runs]
    print(f"{'':24}{'subjects':10}{'trained':>16}{'untrained':>16}")
    for protocol in PROTOCOLS:
        for title, subjects in SUBJECT_SETS.items():
            chosen = [[row for row in rows if row["subject"] in subjects] for rows in by_run]
            if chosen[0]:
                cells = (_mean(chosen, prefix + protocol) for prefix in ("", "untrained_"))
                print(f"{protocol:24}{title:10}" + "".join(f"{cell:>16}" for cell in cells))
    for run in runs:
        if settings_of(run)["data"]["init_args"].get("pretrain_on_all"):
            print(f"{run} was pretrained without labels on all its recordings.")
    if table is not None:
        with table.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, by_run[0][0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for rows in by_run for row in rows)


def _mean(by_run: list[list[dict[str, Any]]], column: str) -> str:
    means = [np.mean([row[column] for row in rows]) for rows in by_run]
    return f"{np.mean(means):.3f}" + (f" ± {np.std(means, ddof=1):.3f}" if len(means) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=score.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--csv", dest="table", type=Path, help="Write each subject's scores.")
    score(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
