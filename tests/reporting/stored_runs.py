"""Runs without training: records made by hand, and edited copies of a real run in format 1."""

import json
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import yaml

from lightning_atlas.contracts import Benchmark
from lightning_atlas.results import STARTING_WEIGHTS, Result
from lightning_atlas.runs.provenance import Stage, Training
from lightning_atlas.runs.record import Budget, RunRecord

PONG_RUN = Path(__file__).parent / "pong_run"
HOSTILE = '<script>alert(1)</script>&"|$x^$_{a}\\%#~ `b` [c](d) *e* 振幅'


BENCHMARK = Benchmark(
    "Arcade",
    task="pong",
    metric="probe/f1",
    scores={"ST-DIM": 0.81, "random encoder": 0.17},
    source="Anand et al., 2019",
    training_pairs=8_000_000,
    task_kind="game",
)


def record_of(scores, task="pong", trained_on=None, control=STARTING_WEIGHTS, seed=3, **fields):
    """The record of a finished run whose test split got these `Score`s from one measurement."""
    settings = {"data": "ArcadeDataModule", "model": fields.get("recipe", "mine")}
    defaults = {
        "recipe": "mine",
        "method": "DIMUA",
        "data_module": "ArcadeDataModule",
        "data": {"held_out": "episodes"},
        "benchmark": replace(BENCHMARK, task=task),
        "budget": Budget(625, 128, 50.0, 61.2),
        "seed": seed,
        "scored_on": Stage(task, None, settings),
        "training": Training(seed, True, [Stage(trained_on or task, None, settings, 625)]),
        "results": {"test": {"LinearProbe": Result(scores, control=control)}},
    }
    return RunRecord(**defaults | fields)


def stored_run(folder, seed=0, game="pong", f1=None, flags=(), model=None, edit=None, **entries):
    """`flags` go into its command, `model` into its config, and `edit` may change its summary."""
    shutil.copytree(PONG_RUN, folder)
    summary = json.loads((folder / "summary.json").read_text()) | entries
    words = ["--config", f"{summary['recipe']}.yaml", "--seed_everything", str(seed), *flags]
    summary |= {"seed": seed, "command": shlex.join(["lightning-atlas", "fit", *words])}
    summary["data"]["game"] = game
    if f1 is not None:
        summary["metrics"]["test/probe/f1"] = f1
    if edit:
        edit(summary)
    (folder / "summary.json").write_text(json.dumps(summary))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["seed_everything"] = seed
    config["trainer"]["default_root_dir"] = str(folder.parent)
    config["data"]["init_args"] |= {"game": game.upper(), "data_dir": f"cache{seed}"}
    config["model"]["init_args"] |= model or {}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


class Page(HTMLParser):
    """What a browser would find in a page."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.rows, self.headings, self.code = set(), [], [], [], []
        self.text, self._open = "", None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th", "h2", "pre"):
            self._open = {"h2": self.headings, "pre": self.code}.get(tag)
            self._open = self.rows[-1] if self._open is None else self._open
            self._open.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th", "h2", "pre"):
            self._open = None

    def handle_data(self, data):
        self.text += data
        if self._open is not None:
            self._open[-1] += data

    def row(self, start):
        return next(row for row in self.rows if row[0].startswith(start))
