"""A LinearProbe's results by category and by variable, as tables and as a figure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_atlas.reporting.style import CONTROL, LEARNED, TRUTH, as_text, as_tick, new_figure
from lightning_atlas.reporting.tables import Table, cell
from lightning_atlas.reporting.verdicts import error_note, judged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCORE_NAMES = {
    "f1": "F1",
    "accuracy": "Accuracy",
    "f1_by_episode": "Episode-weighted F1",
    "accuracy_by_episode": "Episode-weighted accuracy",
    "auc": "AUC",
    "r2": "R²",
    "mse": "Mean squared error",
    "epochs": "Epochs of fitting",
}
_GUESSES = ("majority", "mean_predictor")
_ERROR = "_difference_error"
_MOST_PANELS, _MOST_BARS = 2, 24


@dataclass(frozen=True)
class ProbeScores:
    """One kind of score. Each row maps a source, such as `untrained/probe`, to its value.

    A source in `judged_sources` has its difference's standard error under `<source> error`.
    """

    kind: str
    sources: list[str]
    by_variable: list[tuple[str, str, dict[str, float | None]]]
    """The variable, its categories, and the row."""
    by_category: dict[str, dict[str, float | None]]
    mean: dict[str, float | None]
    unit: str
    """What a row of `by_variable` is: a "variable", or a "group" of the data."""
    judged_sources: list[str]

    @classmethod
    def of(
        cls,
        kind: str,
        rows: list[dict[str, Any]],
        scores: dict[str, float],
        unit: str = "variable",
        errors: dict[str, Any] | None = None,
    ) -> "ProbeScores":
        """`rows` is the probe's table in the summary, and `scores` are the split's metrics."""
        found = [key.rpartition("/")[0] for row in rows for key in row if key.endswith(f"/{kind}")]
        results = [name for name in found if not name.startswith("untrained/")]
        both = (name for result in results for name in (result, f"untrained/{result}"))
        sources = [name for name in dict.fromkeys(both) if name in found]
        scored = [row for row in rows if any(f"{source}/{kind}" in row for source in sources)]
        prefix = f"{sources[0]}/{kind}/" if sources else "/"
        categories = [name.removeprefix(prefix) for name in scores if name.startswith(prefix)]

        judged_sources = [s for s in sources if any(f"{s}/{kind}{_ERROR}" in row for row in rows)]
        scores = scores | {name + _ERROR: found["error"] for name, found in (errors or {}).items()}

        def values(held: dict[str, Any], suffix: str = "") -> dict[str, float | None]:
            row = {source: held.get(f"{source}/{kind}{suffix}") for source in sources}
            return row | {
                f"{s} error": held.get(f"{s}/{kind}{suffix}{_ERROR}") for s in judged_sources
            }

        return cls(
            kind,
            sources,
            [(str(row[unit]), row.get("categories", ""), values(row)) for row in scored],
            {category: values(scores, f"/{category}") for category in categories},
            values(scores),
            unit,
            judged_sources,
        )

    def category_table(self) -> Table:
        lines = [*self.by_category.items(), ("mean", self.mean)]
        rows = [[name, *self._cells(row)] for name, row in lines]
        note = "The run's score is the mean of the categories, not of the variables."
        return Table(self._title("category"), ["category", *self._header()], rows, 1, [note])

    def variable_table(self) -> Table:
        words = [self.unit, "category"] if self.by_category else [self.unit]
        rows = [
            [*[name, categories][: len(words)], *self._cells(row)]
            for name, categories, row in sorted(self.by_variable, key=lambda v: (not v[1], v[1]))
        ]
        is_unjudged = "untrained" in self._header() and not self.judged_sources
        notes = [error_note([])] * is_unjudged
        return Table(self._title(self.unit), words + self._header(), rows, len(words), notes)

    def bars(self) -> dict[str, dict[str, float | None]]:
        """The rows to draw. None are drawn if there is only one, or too many to read."""
        rows = self.by_category or {name: row for name, _, row in self.by_variable}
        return rows if 1 < len(rows) <= _MOST_BARS else {}

    def figure(self) -> "Figure":
        rows = self.bars()
        probes = [name for name in self.sources if f"untrained/{name}" in self.sources]
        probes = probes[:_MOST_PANELS] or self.sources[:1]
        size = 2.2 + 2.0 * len(probes), 1.3 + 0.42 * len(rows)
        figure, (panels,) = new_figure(
            1, len(probes), size, sharex=True, sharey=True, squeeze=False
        )

        def along(source: str, shift: float) -> tuple[list[float], list[float]]:
            known = [(i + shift, row.get(source)) for i, row in enumerate(rows.values())]
            return [y for y, x in known if x is not None], [x for _, x in known if x is not None]

        for axes, probe in zip(panels, probes, strict=True):
            shown = [
                axes.barh(*along(probe, -0.19), 0.36, color=LEARNED, label="Trained"),
                axes.barh(
                    *along(f"untrained/{probe}", 0.19), 0.36, color=CONTROL, label="Untrained"
                ),
            ]
            for guess in (name for name in self.sources if name.endswith(_GUESSES)):
                label = "Majority class" if guess.endswith("majority") else "Mean"
                shown += axes.plot(*along(guess, 0)[::-1], "|", color=TRUTH, ms=18, label=label)
            axes.set(xlabel=SCORE_NAMES[self.kind], xlim=(max(axes.get_xlim()[0], -1), 1))
            axes.set_title(as_text(probe), fontsize="medium")
            axes.locator_params(axis="x", nbins=3)
        figure.set_layout_engine("constrained", wspace=0.08)
        panels[0].set_yticks(range(len(rows)), map(as_tick, rows))
        panels[0].set(ylabel="Category" if self.by_category else self.unit.capitalize())
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.legend(handles=shown, loc="outside upper center", ncols=3, frameon=False)
        return figure

    def _title(self, unit: str) -> str:
        return f"{SCORE_NAMES[self.kind]} by {unit}"

    def _header(self) -> list[str]:
        header = []
        for name in self.sources:
            header.append("untrained" if name.startswith("untrained/") else name)
            header += ["difference"] * bool(self._judged_by(name))
        return header

    def _cells(self, row: dict[str, float | None]) -> list[str]:
        cells = []
        for name in self.sources:
            cells.append(cell(row[name]))
            if probe := self._judged_by(name):
                found = None if (error := row[f"{probe} error"]) is None else {"error": error}
                cells.append(" ".join(judged(self.kind, row[probe], row[name], found)).strip())
        return cells

    def _judged_by(self, control: str) -> str | None:
        return next((name for name in self.judged_sources if control == f"untrained/{name}"), None)


def probe_scores(
    rows: list[dict[str, Any]],
    scores: dict[str, float],
    unit: str = "variable",
    errors: dict[str, Any] | None = None,
) -> list[ProbeScores]:
    """Each kind of score that the probe's table has."""
    every = (ProbeScores.of(kind, rows, scores, unit, errors) for kind in SCORE_NAMES)
    return [found for found in every if found.sources]
