"""The panels of the W&B workspace. Importing this module imports W&B."""

from typing import Any

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

_STEP = "trainer/global_step"


def _with_control(split: str, metric: str) -> list[str]:
    return [f"{split}/{metric}", f"{split}/untrained/{metric}"]


def _probe(split: str, probe: str, score: str) -> list[str]:
    return [
        *_with_control(split, f"{probe}/{score}"),
        f"{split}/baseline/{probe}/{score}",
        f"{split}/majority/{score}",
    ]


_TERMS = [f"train/loss/{term}" for term in ("global_local", "local_local", "membership")]
_EIGENVALUES = [f"val/spectrum/eigenvalue_{number:02}" for number in range(2, 9)]
# Each section's panels: the kind, the title, and the keys that it reads.
_SECTIONS = {
    "Training": [
        ("lines", "Loss", ["train/loss", "val/loss"]),
        ("lines", "Terms of DIM-UA's loss", _TERMS),
    ],
    "Probes against their controls": [
        ("bars", "Probe F1, test", _probe("test", "probe", "f1")),
        ("bars", "Whitened probe F1, test", _probe("test", "whitened_probe", "f1")),
        ("bars", "Probe accuracy, test", _probe("test", "probe", "accuracy")),
        ("lines", "Probe F1, validation", _probe("val", "probe", "f1")),
        ("lines", "Whitened probe F1, validation", _probe("val", "whitened_probe", "f1")),
        ("table", "Every variable", ["tables/probe"]),
    ],
    "Atlas": [
        ("lines", "Membership entropy", _with_control("val", "atlas/entropy")),
        ("lines", "Charts in use", _with_control("val", "atlas/charts_in_use")),
        ("lines", "Share of dead units", _with_control("val", "atlas/dead_units")),
        ("figure", "Chart usage", ["figures/chart_usage"]),
    ],
    "Spectrum": [
        ("lines", "Leading eigenvalues, after the constant's", _EIGENVALUES),
        ("lines", "Mean held-out eigenvalue", _with_control("val", "spectrum/held_out_mean")),
        ("lines", "Largest residual of Eq. 4", _with_control("val", "discrepancy/max_residual")),
        ("figure", "Eigenvalues", ["figures/spectrum_eigenvalues"]),
        ("figure", "Discrepancy against its prediction", ["figures/discrepancy"]),
        ("figure", "Inputs at each function's extremes", ["figures/spectrum_extremes"]),
    ],
    "Spectrum against the truth, where it is known": [
        ("lines", "Alignment", _with_control("val", "spectrum/alignment")),
        ("lines", "Eigenvalue error", _with_control("val", "spectrum/eigenvalue_error")),
        ("figure", "Learned and true eigenfunctions", ["figures/spectrum_eigenfunctions"]),
    ],
}


def build_workspace(entity: str, project: str, name: str) -> Workspace:
    sections = [
        Section(name=title, panels=[_panel(*panel) for panel in own], is_open=True)
        for title, own in _SECTIONS.items()
    ]
    settings = WorkspaceSettings(x_axis=_STEP)
    return Workspace(
        entity=entity, project=project, name=name, sections=sections, settings=settings
    )


def outline(workspace: Workspace) -> str:
    """Each section, its panels, and the keys that each panel reads."""
    lines = [f"{workspace.name} ({workspace.entity}/{workspace.project})"]
    for section, own in _SECTIONS.items():
        lines += ["", section]
        for kind, title, keys in own:
            lines += [f"  {title} ({kind})", *(f"    {key}" for key in keys)]
    return "\n".join(lines)


def _panel(kind: str, title: str, keys: list[Any]) -> Any:
    if kind == "lines":
        return panels.LinePlot(title=title, x=_STEP, y=keys, title_x="step")
    if kind == "bars":
        return panels.BarPlot(title=title, metrics=keys, range_x=(0, 1))
    if kind == "figure":
        return panels.MediaBrowser(title=title, media_keys=keys)
    return panels.WeavePanelSummaryTable(table_name=keys[0])
