"""The two steps around the run in docs/guides/tutorial-ecg.md.

python examples/ecg.py fetch ecg_mitbih_100.csv          (needs `pip install "wfdb<7"`)
python examples/ecg.py plot ecg_mitbih_100.csv ecg.npz ecg.png
"""

import argparse
from pathlib import Path

import numpy as np

NUM_ROWS, EVERY = 72_000, 3  # Ten minutes, at 120 of the record's 360 samples a second.
NUM_PHASES = 8
BEAT_SYMBOLS = list("NLRBAaJSVrFejnE/fQ?")  # The other annotations mark rhythms and noise.
TEST_ROWS = 14_000  # These last rows lie within the recipe's test split.


def fetch(csv: Path, record: str | None) -> None:
    """Write record 100 of the MIT-BIH Arrhythmia Database, with each sample's phase in its beat."""
    import wfdb

    source = {"record_name": record} if record else {"record_name": "100", "pn_dir": "mitdb"}
    signal, annotations = wfdb.rdrecord(**source), wfdb.rdann(**source, extension="atr")
    beats = annotations.sample[np.isin(annotations.symbol, BEAT_SYMBOLS)]
    samples = beats[0] + EVERY * np.arange(NUM_ROWS)
    beat = np.searchsorted(beats, samples, side="right") - 1
    phase = NUM_PHASES * (samples - beats[beat]) // (beats[beat + 1] - beats[beat])
    np.savetxt(
        csv,
        np.column_stack([samples / signal.fs, signal.p_signal[samples], phase]),
        fmt=["%.4f", "%g", "%g", "%d"],
        delimiter=",",
        header=",".join(["time_s", *signal.sig_name, "beat_phase"]),
        comments="",
    )


def plot(csv: Path, predictions: Path, image: Path) -> None:
    """Draw the signal and the leading functions against the beat's phase, on held-out beats."""
    from lightning_atlas.reporting.style import LEARNED, TRUTH, new_figure

    table = np.genfromtxt(csv, delimiter=",", names=True)
    with np.load(predictions) as file:
        rows, functions = file["rows"], file["eigenfunctions"]
    # The label gives eighths. A finer phase comes from the rows at which it starts again.
    beats = 1 + np.flatnonzero(np.diff(table["beat_phase"]) < 0)
    phase = np.interp(rows, beats, np.arange(len(beats))) % 1
    held_out = (rows >= len(table) - TEST_ROWS) & (rows < beats[-1])

    curves = {"lead MLII (mV)": table["MLII"][rows]}
    curves |= {f"$f_{i + 1}$": functions[:, i] for i in range(1, 8)}  # f_1 is the constant.
    bins = (48 * phase[held_out]).astype(int)
    middles = (np.unique(bins) + 0.5) / 48
    figure, axes = new_figure(2, 4, size=(8, 3.8), sharex=True)
    for panel, (title, values) in zip(axes.flat, curves.items(), strict=True):
        by_bin = [values[held_out][bins == index] for index in np.unique(bins)]
        low, median, high = np.transpose([np.quantile(own, [0.1, 0.5, 0.9]) for own in by_bin])
        colour = TRUTH if panel is axes[0, 0] else LEARNED
        panel.fill_between(middles, low, high, color=colour, alpha=0.2, linewidth=0)
        panel.plot(middles, median, color=colour)
        panel.set(title=title, xlim=(0, 1), xticks=[0, 0.5, 1])
    figure.supxlabel("phase: the share of the interval from one R peak to the next", size="medium")
    figure.savefig(image, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="The ECG tutorial's data and figure.")
    commands = parser.add_subparsers(required=True)
    fetching = commands.add_parser("fetch", help=fetch.__doc__)
    fetching.add_argument("csv", type=Path)
    fetching.add_argument(
        "--record", help="A local copy, such as mitdb/100, in place of PhysioNet."
    )
    fetching.set_defaults(command=fetch)
    plotting = commands.add_parser("plot", help=plot.__doc__)
    for name in ("csv", "predictions", "image"):
        plotting.add_argument(name, type=Path)
    plotting.set_defaults(command=plot)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
