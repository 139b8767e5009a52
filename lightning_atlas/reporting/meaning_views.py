"""The report's tables of what the eigenfunctions say about the labels."""

from lightning_atlas.reporting.figures.meaning import SHARE_NAMES, Row, by_label
from lightning_atlas.reporting.probe_views import SCORE_NAMES
from lightning_atlas.reporting.tables import Table, cell

# Captions of the figures that a KernelPCA saves as `<its name>_<key>.png`.
MEANING_CAPTIONS = {
    "explained": "How much of each label's variance each function explains by itself. Among K "
    "equally common classes, one function can explain at most 1 / (K − 1).",
    "separation": "How much of each function's variance lies between a label's classes. At 1, "
    "the function depends on the class alone.",
    "curve": "A linear probe on the first d eigenfunctions, and on as many principal components "
    "and random projections of the same features. Several labels are averaged.",
}
_KINDS = ("eigenfunctions", "principal_components", "random_projections")


def label_tables(rows: list[Row]) -> list[Table]:
    """Each label's best function, and then every share in full."""
    control = by_label(rows, "untrained_explained")
    lines = []
    for label, shares in by_label(rows, "explained").items():
        best = max(shares)
        untrained = max(control.get(label, ()), default=None)
        lines.append([label, *map(cell, (shares.index(best) + 2, best, untrained))])
    note = (
        "Lines are fitted on the training split. Untrained is the best of that model's functions."
    )
    header = ["label", "best function", "share explained", "untrained"]
    overview = Table("The function that explains most of each label", header, lines, 1, [note])
    return [overview, *(_in_full(rows, s) for s in SHARE_NAMES if by_label(rows, s))]


def _in_full(rows: list[Row], share: str) -> Table:
    columns, control = [], by_label(rows, f"untrained_{share}")
    for label, values in by_label(rows, share).items():
        columns += [(label, values)] + ([("untrained", control[label])] if control else [])
    names, by_column = zip(*columns, strict=True)
    by_function = enumerate(zip(*by_column, strict=True), start=2)
    lines = [[str(i), *(f"{value:z.3f}" for value in values)] for i, values in by_function]
    return Table(SHARE_NAMES[share], ["function", *names], lines)


def curve_tables(rows: list[Row]) -> dict[str, Table]:
    """A table for each score, with a row for each number of functions."""
    note = (
        "The constant function is not counted, and every probe has it. The probe is least squares, "
        "or for classes linear discriminant analysis."
    )
    tables = {}
    for score in dict.fromkeys(row["score"] for row in rows):
        both = (name for kind in _KINDS for name in (kind, f"untrained_{kind}"))
        columns = ["functions", *(name for name in both if name in rows[0])]
        header = ["untrained" if "untrained" in c else c.replace("_", " ") for c in columns]
        lines = [[cell(row[name]) for name in columns] for row in rows if row["score"] == score]
        title = f"{SCORE_NAMES[score]} by the number of functions"
        tables[score] = Table(title, header, lines, 1, [note])
    return tables
