"""The figures and tables of docs/results.md, from the files in docs/results.

    python experiments/atari_claims.py [FOLDER_OF_LONG_RUNS]

It draws docs/figures/atari_*.png and prints the tables. With a folder, it first puts the validation
scores of those runs into docs/results/atari_curve.csv.
"""

import csv
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning_atlas.data.atari.published import atari_benchmark, published_f1
from lightning_atlas.probing.intervals import mean_interval
from lightning_atlas.reporting import tables
from lightning_atlas.reporting.compare.runs import find_runs
from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, TRUTH, new_figure, png_bytes

DOCS = Path(__file__).parent.parent / "docs"
RUNS, CURVE = DOCS / "results" / "atari.csv", DOCS / "results" / "atari_curve.csv"
TUNED_ON = ("boxing", "mspacman", "pong", "spaceinvaders")
BY_EPISODE = "f1_by_episode"
PAPERS = ("dim_ua", "st_dim")
UNCAPPED = ("atari_best", "atari_fast")
"""Only these have the benchmark's full probe, and may stand beside published scores."""

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def by_game(recipe: str, overrides: str = "", seed: int = 0) -> dict[str, Row]:
    wanted = recipe, overrides, str(seed)
    return {r["game"]: r for r in read(RUNS) if (r["recipe"], r["overrides"], r["seed"]) == wanted}


def rows_of(runs: dict[str, Row], games: Sequence[str]) -> list[Row]:
    """Empty unless every game has a run, so that no mean leaves a game out."""
    return [runs[game] for game in games] if set(games) <= set(runs) else []


def with_control(rows: Sequence[Row], score: str) -> str:
    if not rows:
        return "not run"
    means = (fmean(float(row[name]) for row in rows) for name in (score, f"untrained_{score}"))
    return "{:.3f} ({:.3f})".format(*means)


def weighting(rows: Iterable[Row]) -> tuple[str, str]:
    """The columns' suffix and its name: by episode, as published, if every run has that score."""
    if all(row.get(BY_EPISODE) for row in rows):
        return "_by_episode", "by episode"
    return "", "by frame"


def published(games: Iterable[str], method: str) -> float:
    return fmean((published_f1(game) or {})[method] for game in games)


def with_interval(by_each_game: Iterable[float]) -> str:
    values = list(by_each_game)
    interval = mean_interval([value] for value in values)
    return f"{fmean(values):.3f}" + (" [{:.3f}, {:.3f}]".format(*interval) if interval else "")


def scores_of(recipe: str, column: str) -> dict[str, float]:
    return {game: float(row[column]) for game, row in by_game(recipe).items()}


def difference(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {game: first[game] - second[game] for game in first}


def headline_table() -> tables.Table:
    """Our own recipes by episode, and their differences game by game."""
    scores: dict[str, dict[str, float]] = {}
    for recipe in UNCAPPED:
        for name, prefix in ((recipe, ""), (f"{recipe}, untrained", "untrained_")):
            scores[name] = scores_of(recipe, prefix + BY_EPISODE)
    games = list(scores["atari_best"])
    for method in ("st_dim", "supervised"):
        scores[f"published {method}"] = {game: published([game], method) for game in games}
    contrasts = [("atari_best", other) for other in scores if other != "atari_best"]
    contrasts.append(("atari_fast", "atari_fast, untrained"))
    for first, second in contrasts:
        scores[f"{first} − {second}"] = difference(scores[first], scores[second])
    groups = {
        "All": {*games},
        "Tuned on": {*TUNED_ON},
        "Others": {*games} - {*TUNED_ON},
        "Variables as in 2019": {g for g in games if not atari_benchmark(g, True).caution},
    }
    rows = [
        [name, *(with_interval(values[game] for game in own) for own in groups.values())]
        for name, values in scores.items()
    ]
    return tables.Table("F1 by episode", ["", *groups], rows, 1, ["95% intervals over games."])


def papers_table(title: str, runs: Sequence[Row], *names: str) -> tables.Table:
    """DIM-UA and ST-DIM by episode, and their differences game by game."""
    rows = []
    for score in names:
        trained, untrained = (
            {
                recipe: {run["game"]: float(run[column]) for run in runs if run["recipe"] == recipe}
                for recipe in PAPERS
            }
            for column in (f"{score}_by_episode", f"untrained_{score}_by_episode")
        )
        for scores in (trained, untrained):
            scores["difference"] = difference(*scores.values())
        for name in trained:
            gains = difference(trained[name], untrained[name])
            cells = [with_interval(own.values()) for own in (trained[name], untrained[name], gains)]
            counts = [sum(value > 0 for value in own.values()) for own in (trained[name], gains)]
            rows.append([f"{score}, {name}", *cells, *map(str, counts)])
    header = ["", "Trained", "Untrained", "Gain", "Games above 0", "Games that gain"]
    return tables.Table(title, header, rows)


def games_table(
    title: str, recipes: Sequence[str], scores: Iterable[str], methods: Sequence[str] = ()
) -> tables.Table:
    """A row for each game: these scores of the recipes, and the published ones of `methods`."""
    columns = {f"{name}, {score}": (by_game(name), score) for name in recipes for score in scores}
    games = list(by_game(recipes[0]))
    rows = [
        [
            name,
            *(with_control(rows_of(runs, own), score) for runs, score in columns.values()),
            *(f"{published(own, method):.2f}" for method in methods),
        ]
        for name, own in ({game: [game] for game in games} | {"Mean": games}).items()
    ]
    return tables.Table(title, ["Game", *columns, *(f"published {m}" for m in methods)], rows)


def plot_games(axes: Any, recipe: str, score: str) -> None:
    """A line for each game, in the order of the recipe's F1."""
    runs = sorted(by_game(recipe).values(), key=lambda row: float(row[BY_EPISODE]))
    games = [row["game"] for row in runs]
    axes.plot([float(row[f"untrained_{score}"]) for row in runs], games, "s", color=CONTROL, ms=5)
    axes.plot([float(row[score]) for row in runs], games, "o", color=LEARNED, ms=6)
    axes.grid(axis="y", color="0.92")


def games_legend(figure: Any, name: str, *others: str) -> None:
    labels = [f"{name}, untrained", name, *others]
    figure.legend(figure.axes[0].lines, labels, loc="outside upper center", ncols=4, frameon=False)


def games_figure() -> Any:
    figure, axes = new_figure(size=(8.6, 5.4))
    plot_games(axes, "atari_best", BY_EPISODE)
    games = list(by_game("atari_best"))
    axes.plot([published([g], "st_dim") for g in games], games, "|", color=TRUTH, ms=11, mew=2)
    axes.plot([published([game], "supervised") for game in games], games, "x", color=COLOURS[2])
    axes.set(xlabel="Test F1 by episode under the benchmark's full probe", xlim=(None, 1.005))
    games_legend(figure, "atari_best", "Published ST-DIM", "Published supervised")
    return figure


def update_curve(folder: Path) -> None:
    new: list[Row] = []
    for run in find_runs([folder]):
        logged = [row for row in read(run.folder / "metrics.csv") if row.get("val/probe/f1")]
        points = [(0, "val/untrained", logged[0])]
        points += [(int(row["step"]) + 1, "val", row) for row in logged]
        for steps, prefix, row in points:
            scores = {score: row.get(f"{prefix}/probe/{score}") for score in ("f1", BY_EPISODE)}
            new.append({"recipe": run.record.recipe, "game": run.data, "steps": steps} | scores)
    kept = [row for row in read(CURVE) if row["recipe"] not in {own["recipe"] for own in new}]
    CURVE.write_text(tables.as_csv(kept + new), "utf-8")


def curve_figure() -> Any:
    figure, axes = new_figure(size=(6.4, 4))
    suffix, weighted = weighting(read(CURVE))
    for (recipe, name), colour in zip(
        {"st_dim": "ST-DIM", "dim_ua": "DIM-UA"}.items(), COLOURS, strict=False
    ):
        rows = [row for row in read(CURVE) if row["recipe"] == recipe]
        steps = [int(row["steps"]) for row in rows]
        scores = [float(row[f"f1{suffix}"]) for row in rows]
        axes.plot(steps, scores, "o-", color=colour, ms=4, label=name)
    goal = published(["boxing"], "st_dim")
    axes.axhline(goal, color=TRUTH, ls="--", lw=1, label="Published ST-DIM, by episode")
    axes.set(xlabel="Steps (0 is untrained)", ylim=(0, None))
    axes.set_ylabel(f"Validation F1 {weighted} on Boxing")
    axes.legend(frameon=False, loc="lower right")
    return figure


def main(*long_runs: str) -> None:
    for folder in long_runs:
        update_curve(Path(folder))
    for name, draw in {"games": games_figure, "curve": curve_figure}.items():
        (DOCS / "figures" / f"atari_{name}.png").write_bytes(png_bytes(draw()))
    short_runs = [run for recipe in PAPERS for run in by_game(recipe).values()]
    found = [
        headline_table(),
        games_table("The full probe", UNCAPPED, [BY_EPISODE], ["st_dim", "supervised"]),
        papers_table("The published models", read(RUNS.with_name("atari_10k.csv")), "f1"),
        papers_table("The recipes", read(RUNS.with_name("atari_dim_ua.csv")), "f1", "whitened_f1"),
        papers_table("800 steps on raw frames", short_runs, "whitened_f1"),
    ]
    print(tables.as_markdown(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
