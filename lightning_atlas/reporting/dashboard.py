"""The panels of the W&B workspace. Importing this module imports W&B."""

from typing import Any

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

_STEP = "trainer/global_step"


def build_workspace(entity: str, project: str, name: str) -> Workspace:
    sections = {
        "Training": _training(),
        "Probes against their controls": _probes(),
        "Atlas": _atlas(),
        "Spectrum": _spectrum(),
        "Spectrum against the truth, where it is known": _truth(),
    }
    return Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[Section(name=key, panels=plots, is_open=True) for key, plots in sections.items()],
        settings=WorkspaceSettings(x_axis=_STEP),
    )


def outline(workspace: Workspace) -> str:
    """Each section, its panels, and the keys that each panel reads."""
    lines = [f"{workspace.name} ({workspace.entity}/{workspace.project})"]
    for section in workspace.sections:
        lines += ["", section.name]
        for panel in section.panels:
            kind, keys = _kind_and_keys(panel)
            lines.append(f"  {getattr(panel, 'title', 'Every row')} ({kind})")
            lines += [f"    {key}" for key in keys]
    return "\n".join(lines)


def _training() -> list[Any]:
    terms = ("global_local", "local_local", "membership")
    return [
        _lines("Loss", "train/loss", "val/loss"),
        _lines("Terms of DIM-UA's loss", *(f"train/loss/{term}" for term in terms)),
    ]


def _probes() -> list[Any]:
    def scores(split: str, probe: str, score: str) -> list[str]:
        return [*_with_control(split, f"{probe}/{score}"), f"{split}/majority/{score}"]

    return [
        _bars("Probe F1, test", *scores("test", "probe", "f1")),
        _bars("Whitened probe F1, test", *scores("test", "whitened_probe", "f1")),
        _bars("Probe accuracy, test", *scores("test", "probe", "accuracy")),
        _lines("Probe F1, validation", *scores("val", "probe", "f1")),
        _lines("Whitened probe F1, validation", *scores("val", "whitened_probe", "f1")),
        panels.WeavePanelSummaryTable(table_name="tables/probe"),
    ]


def _atlas() -> list[Any]:
    return [
        _lines("Membership entropy", *_with_control("val", "atlas/entropy")),
        _lines("Charts in use", *_with_control("val", "atlas/charts_in_use")),
        _lines("Share of dead units", *_with_control("val", "atlas/dead_units")),
        _figure("Chart usage", "chart_usage"),
    ]


def _spectrum() -> list[Any]:
    leading = [f"val/spectrum/eigenvalue_{number:02}" for number in range(2, 9)]
    return [
        _lines("Leading eigenvalues, after the constant's", *leading),
        _lines("Mean held-out eigenvalue", *_with_control("val", "spectrum/held_out_mean")),
        _lines("Largest residual of Eq. 4", *_with_control("val", "discrepancy/max_residual")),
        _figure("Eigenvalues", "spectrum_eigenvalues"),
        _figure("Discrepancy against its prediction", "discrepancy"),
        _figure("Inputs at each function's extremes", "spectrum_extremes"),
    ]


def _truth() -> list[Any]:
    return [
        _lines("Alignment", *_with_control("val", "spectrum/alignment")),
        _lines("Eigenvalue error", *_with_control("val", "spectrum/eigenvalue_error")),
        _figure("Learned and true eigenfunctions", "spectrum_eigenfunctions"),
    ]


def _with_control(split: str, metric: str) -> list[str]:
    return [f"{split}/{metric}", f"{split}/untrained/{metric}"]


def _lines(title: str, *metrics: str) -> panels.LinePlot:
    return panels.LinePlot(title=title, x=_STEP, y=list(metrics), title_x="step")


def _bars(title: str, *metrics: str) -> panels.BarPlot:
    return panels.BarPlot(title=title, metrics=list(metrics), range_x=(0, 1))


def _figure(title: str, name: str) -> panels.MediaBrowser:
    return panels.MediaBrowser(title=title, media_keys=[f"figures/{name}"])


def _kind_and_keys(panel: Any) -> tuple[str, list[Any]]:
    if isinstance(panel, panels.LinePlot):
        return "lines", panel.y
    if isinstance(panel, panels.BarPlot):
        return "bars", panel.metrics
    if isinstance(panel, panels.MediaBrowser):
        return "figure", panel.media_keys
    return "table", [panel.table_name]
