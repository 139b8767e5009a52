"""Reading an offline W&B run back, with W&B's own reader."""

import csv
import json
import subprocess
from collections import defaultdict

from wandb.util import get_core_path


class OfflineRun:
    def __init__(self, file):
        # What `wandb leet inspect` runs, without the seconds that its Python takes to start.
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", str(file), str(file.parents[1])]
        self.files = file.parent / "files"
        self.records = defaultdict(list)
        for record in map(json.loads, subprocess.check_output(command).splitlines()):
            self.records[record["type"]].append(record.get(record["type"]))
        self.start = self.records["run"][0]
        self.history = [record["item"] for record in self.records["history"]]
        # The reader flattens a logged image or table into `key.field`.
        self.keys = {key.partition(".")[0] for row in self.history for key in row}
        self.artifacts = {
            artifact["type"]: [entry["path"] for entry in artifact["manifest"]["contents"]]
            for artifact in self.records["artifact"]
        }

    def curve(self, key):
        return [(row["trainer/global_step"], row[key]) for row in self.history if key in row]

    def last(self, key):
        return self.curve(key)[-1][1]


def offline_runs(folder):
    runs = map(OfflineRun, folder.glob("**/offline-run-*/*.wandb"))
    return sorted(runs, key=lambda run: run.start["start_time"])


def csv_curves(folder):
    curves = defaultdict(list)
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            for name, value in row.items():
                if value:
                    curves[name].append((step, float(value)))
    return curves
