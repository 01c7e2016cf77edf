"""The page that describes a fit: first what needs attention, then the maps and the evidence."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.summary import acquisition_table
from dipy_cmm.geometry.affines import checked_affine
from dipy_cmm.inference.attention.bounds import varying_parameters
from dipy_cmm.inference.attention.sample import above_noise, spread_sample
from dipy_cmm.models.fit import LEFT_OUT_BITS, CompartmentFit
from dipy_cmm.models.posterior import UNMIXED_RHAT, Posterior
from dipy_cmm.models.voxels import checked_data
from dipy_cmm.report import fit_charts
from dipy_cmm.report.fit_findings import findings as find_problems
from dipy_cmm.report.fit_methods import further_text, methods_text
from dipy_cmm.report.fit_summary import summary_table
from dipy_cmm.report.page import Alert, Charts, Section, Table, Viewer, write_page
from dipy_cmm.report.signal_curves import Voxel, as_fitted, one_voxel
from dipy_cmm.report.viewer import Source, map_viewer
from dipy_cmm.report.viewer_layers import fit_layers, mapped_quantities, selection_layers
from dipy_cmm.report.viewer_window import Image
from dipy_cmm.study.marked import title_of

if TYPE_CHECKING:
    from dipy_cmm.inference.selection import Selection

Block = str | Alert | Table | Charts | Viewer

_MAX_DETAILED = 2
_RUNNER_UP_SHARE = 0.15  # a second model is detailed if it wins this many voxels
_MAX_LISTED_VOXELS = 6
_ROOT = re.compile(r"(?<![^\s(])(?:[A-Za-z]:)?[/\\]")


def write_fit_report(
    path: str | Path,
    fits: Sequence[CompartmentFit],
    data: ArrayLike,
    affine: ArrayLike | None,
    *,
    title: str,
    notes: Sequence[str] = (),
    findings: Mapping[str, Sequence[str]] | None = None,
    selection: "Selection | None" = None,
    posteriors: Mapping[str, Posterior] | None = None,
    further: Mapping[str, CompartmentFit] | None = None,
    anatomy: Mapping[str, Image] | None = None,
) -> None:
    """Write one HTML page that needs no network.

    Parameters
    ----------
    path : str or Path
    fits : sequence of CompartmentFit
        One or more fits of `data`. Of several, the one or two most often selected are detailed.
    data : (..., N) array_like
    affine : (4, 4) array_like or None
        It gives the voxels their size and orientation.
    title : str
    notes : sequence of str
        Sentences about the acquisition and the noise. Absolute paths lose their folders.
    findings : mapping of model name to sequence of str, optional
        From `findings`, which is run for any that are missing. With a selection, each model is
        to be judged on the voxels that it won.
    selection : Selection, optional
        Among `fits`, in their order.
    posteriors : mapping of model name to Posterior, optional
    further : mapping of name to CompartmentFit, optional
        Other fits of `data` to map and tabulate too, as in ``{"pooled": fit}``.
    anatomy : mapping of name to (values, affine), optional
        Images on any grid to show under the maps, beside the b=0 image.
    """
    if isinstance(fits, CompartmentFit) or not fits:
        raise InputError("A report needs a list of one or more fits.")
    fits = list(fits)
    if len(fits) == 1 or (selection is not None and np.all(selection.best < 0)):
        selection = None
    data = checked_data(data, len(fits[0].model.gtab), fits[0].shape)
    affine = None if affine is None else checked_affine(affine)
    findings, posteriors, further = findings or {}, posteriors or {}, further or {}
    for name, fit in further.items():
        if fit.shape != fits[0].shape:
            raise InputError(f"The {name} fit has shape {fit.shape}, not {fits[0].shape}.")
    detailed = _most_selected(fits, selection)

    alerts: list[Block] = []
    for fit in detailed + [f for f in fits if f not in detailed and f.model.name in findings]:
        name, prefix = fit.model.name, f"{fit.model.name}: " * (len(fits) > 1)
        won = None
        if selection is not None:
            # What a model does where another explains the data better is of no concern.
            won, prefix = _chosen(fit, fits, selection), f"Where {name} was selected: "
        texts = findings[name] if name in findings else find_problems(fit, data, won)
        alerts += [Alert(prefix + _without_folders(text)) for text in texts]
        if name in posteriors:
            alerts += _unmixed(fit, posteriors[name])
    clean = "Nothing: no value is undetermined or on a bound, and the residuals look like noise."
    if selection is not None:
        clean += f" That holds for {_names(detailed)}, each in the voxels where it was selected."
    sections = [Section("What needs attention", alerts or [clean])]
    fitted = np.any([fit.fitted for fit in detailed], axis=0)
    if np.count_nonzero(fitted) > 1:
        sources = _sources(detailed, further, selection, alone=len(fits) == 1)
        viewer = map_viewer(sources, fitted, data, fits[0].model.gtab, affine, anatomy or {})
        sections.append(Section("Maps", [viewer]))
    sections.append(Section("Acquisition", _acquisition(detailed[0], affine, notes)))
    if selection is not None:
        sections.append(Section("Model selection", _selection(selection, detailed)))
    for fit in detailed:
        if fit.fitted.any():
            name = fit.model.name
            chosen = _chosen(fit, fits, selection)
            sections += [
                Section(f"Values: {name}", _values(fit)),
                Section(f"Signal and residuals: {name}", _signals(fit, data, chosen)),
            ]
            if name in posteriors and varying_parameters(fit.model):
                blocks = _posterior(fit, data, posteriors[name], chosen)
                sections.append(Section(f"Posterior: {name}", blocks))
    sections += [Section(f"Values: {n}", _values(f)) for n, f in further.items() if f.fitted.any()]
    methods = methods_text(
        [fit.model for fit in detailed],
        also=[fit.model.name for fit in fits if fit not in detailed],
        criterion=None if selection is None else selection.criterion.upper(),
        sampled=bool(posteriors),
        settings=detailed[0].settings,
    )
    others = [further_text(name, fit, fits) for name, fit in further.items()]
    write_page(path, title, [*sections, Section("Methods", [methods, *others])])


def _sources(
    detailed: list[CompartmentFit],
    further: Mapping[str, CompartmentFit],
    selection: "Selection | None",
    *,
    alone: bool,
) -> dict[str, Source]:
    """What the viewer switches between."""
    shown = {fit.model.name: fit for fit in detailed}
    if alone:
        shown = {"with a prior" if detailed[0].settings.get("prior") else "plain": detailed[0]}
    sources: dict[str, Source] = {
        name: partial(fit_layers, fit) for name, fit in {**shown, **further}.items()
    }
    if selection is not None:
        sources["model selection"] = partial(selection_layers, selection)
    return sources


def _names(fits: Sequence[CompartmentFit]) -> str:
    return " and ".join(fit.model.name for fit in fits)


def _most_selected(
    fits: list[CompartmentFit], selection: "Selection | None"
) -> list[CompartmentFit]:
    if selection is None:
        return fits[:_MAX_DETAILED]
    wins = selection.voxels_won
    first, *others = np.argsort(-wins, kind="stable")[:_MAX_DETAILED]
    return [fits[first], *(fits[k] for k in others if wins[k] > _RUNNER_UP_SHARE * wins.sum())]


def _chosen(
    fit: CompartmentFit, fits: list[CompartmentFit], selection: "Selection | None"
) -> NDArray[np.bool_]:
    """The voxels from which examples are taken: those that the model won, if it competed."""
    won = selection is None or np.asarray(selection.best) == fits.index(fit)
    return np.asarray(fit.fitted & won)


def _typical_and_worst(fit: CompartmentFit, among: NDArray) -> dict[str, Voxel]:
    """The voxels of median and of greatest rmse. Of an even number, the better is typical."""
    flat = np.flatnonzero(above_noise(fit, among))
    flat = flat[np.argsort(np.take(fit.maps["rmse"], flat))]
    picks = {flat[-1]: "worst", flat[(len(flat) - 1) // 2]: "typical"}
    return {
        kind: tuple(map(int, np.unravel_index(index, fit.shape)))
        for index, kind in reversed(picks.items())
    }


def _acquisition(
    fit: CompartmentFit, affine: ArrayLike | None, notes: Sequence[str]
) -> list[Block]:
    text = f"{len(fit.model.gtab)} measurements on {' × '.join(map(str, fit.shape or (1,)))} voxels"
    if affine is not None:
        sizes = voxel_sizes(np.asarray(affine))
        text += f" of {' × '.join(f'{size:.4g}' for size in sizes)} mm"
    text += f", of which {np.count_nonzero(fit.fitted):,} were fitted."
    return [text, Table(*acquisition_table(fit.model.gtab)), *map(_without_folders, notes)]


def _without_folders(note: str) -> str:
    """Cut absolute paths down to file names: pages are shared, and folders name people."""
    for start in reversed([found.start() for found in _ROOT.finditer(note)]):
        # A folder's name may hold spaces, so only the file system knows where a path ends.
        ends = [found.end() for found in re.finditer(r"[/\\]", note) if found.start() > start]
        folders = [end for end in ends if os.path.isdir(note[start:end])]  # noqa: PTH112
        note = note[:start] + note[max(folders, default=start) :]
    return note


def _values(fit: CompartmentFit) -> list[Block]:
    legend = "Over all fitted voxels. The standard error is the median of those that are finite."
    (_, *header), rows = summary_table(fit)
    worded = [[title_of(fit.quantities[row[0]]), *row] for row in rows]
    blocks: list[Block] = [legend, Table(["quantity", "map", *header], worded)]
    if np.count_nonzero(fit.fitted) <= _MAX_LISTED_VOXELS:
        blocks.append(_voxel_table(fit, mapped_quantities(fit)))
    return blocks


def _voxel_table(fit: CompartmentFit, names: list[str]) -> Table:
    voxels = [tuple(map(int, index)) for index in np.argwhere(fit.fitted)]

    def cell(name: str, voxel: Voxel) -> str:
        value, error = fit.maps[name][voxel], fit.maps[f"{name}_stderr"][voxel]
        if fit.at_bound[name][voxel]:
            return f"on a bound ({value:.2g})"
        if np.isinf(error):
            return "undetermined"
        return f"{value:.4g} ± {error:.2g}" + (", leaning" if fit.leaning[name][voxel] else "")

    rows = [
        [title_of(fit.quantities[n]), fit.quantities[n].unit, *(cell(n, v) for v in voxels)]
        for n in names
    ]
    return Table(["quantity", "unit", *(f"voxel {list(v or '')}" for v in voxels)], rows)


def _signals(fit: CompartmentFit, data: NDArray, among: NDArray) -> list[Block]:
    voxels, examples = _typical_and_worst(fit, among), []
    bits = fit.maps.rows.get(LEFT_OUT_BITS, np.zeros((0, 1), np.uint8))
    for kind, voxel in voxels.items():
        one = one_voxel(fit, data, voxel)
        title = f"{kind.capitalize()} voxel {list(voxel)}, rmse {one.fit.rmse.item():.3g}"
        examples += [
            fit_charts.decay_chart(one, title),
            fit_charts.signal_chart(one, f"{kind.capitalize()} voxel: every measurement"),
        ]
    sample = spread_sample(fit, data, among)
    blocks: list[Block] = [
        Charts(
            examples,
            "Dots are measured and lines fitted, the noise floor included. Left: the mean of each "
            "shell. Right: every measurement, those of a shell ordered by their fitted signal.",
        ),
        Charts(
            [fit_charts.agreement_chart(sample), fit_charts.residual_chart(sample)],
            f"The residuals of {len(sample.data):,} of the voxels. Left: the local average tilts "
            "by noise alone where the signal takes few values. Right: the mean of each shell with "
            "its 95% interval, which holds 0 if the model is adequate.",
        ),
    ]
    if len(spoilt := bits[bits.any(axis=1)]):
        counts = np.unpackbits(spoilt, axis=1, count=len(fit.model.gtab)).sum(axis=0)
        most = np.where(fit.fitted, fit.maps["outliers"], -1).argmax()
        voxel = tuple(map(int, np.unravel_index(most, fit.shape)))
        charts = [
            fit_charts.left_out_chart(counts / np.count_nonzero(fit.fitted)),
            fit_charts.signal_chart(one_voxel(fit, data, voxel), f"Voxel {list(voxel)}"),
        ]
        caption = "Outliers. Left: how often each was left out. Right: the voxel that lost most."
        blocks.append(Charts(charts, caption))
    return blocks


def _selection(selection: "Selection", detailed: list[CompartmentFit]) -> list[Block]:
    stored, wins = selection.maps.rows, selection.voxels_won
    compared = stored["best"] >= 0
    weights = stored["weights"][compared].mean(axis=0)
    medians = [np.median(stored[n][compared], axis=0) for n in ("relative_aic", "relative_bic")]
    rows = [
        [
            selection.names[k],
            selection.n_parameters[k],
            f"{wins[k]:,} ({wins[k] / wins.sum():.0%})",
            f"{weights[k]:.2f}",
            *(f"{median[k]:.1f}" for median in medians),
        ]
        for k in np.argsort(-wins, kind="stable")
    ]
    header = ["model", "parameters", "best in", "mean weight", "median ΔAIC", "median ΔBIC"]
    shown = _names(detailed)
    text = f"Selected by {selection.criterion.upper()}. The rest of this page details {shown}, "
    text += "with maps of all voxels, and with signals and residuals from where each was selected."
    text += " The viewer maps the best model and its weight: near 1, no other model comes close."
    return [text, Table(header, rows)]


def _unmixed(fit: CompartmentFit, posterior: Posterior) -> list[Alert]:
    posterior = posterior.flattened()
    rhat = [posterior.rhat[name] for name in varying_parameters(fit.model)]
    count = np.count_nonzero(np.any(np.greater(rhat, UNMIXED_RHAT), axis=0))
    text = (
        f"The chains of {fit.model.name} have not mixed (R-hat over {UNMIXED_RHAT}) in {count:,} "
        f"of {np.count_nonzero(np.isfinite(posterior.acceptance)):,} voxels, where the posterior's "
        "summaries are unreliable."
    )
    return [Alert(text)] if count else []


def _posterior(
    fit: CompartmentFit, data: NDArray, posterior: Posterior, chosen: NDArray
) -> list[Block]:
    sampled = np.asarray(np.isfinite(posterior.acceptance) & fit.fitted)
    if not sampled.any():
        return ["No voxel was sampled."]
    flat, kept = posterior.flattened(), posterior.maps.region.take(sampled)
    names = varying_parameters(fit.model)
    rows = [
        [
            title_of(fit.quantities[name]),
            fit.quantities[name].unit,
            *(
                format(np.median(summary[name][kept]), spec)
                for summary, spec in (
                    (flat.mean, ".4g"),
                    (flat.std, ".2g"),
                    (flat.ess, ".0f"),
                    (flat.rhat, ".3f"),
                )
            ),
        ]
        for name in names
    ]
    header = ["median over voxels", "unit", "mean", "std. deviation", "effective samples", "R-hat"]

    among = sampled & chosen
    voxel = _typical_and_worst(fit, among if among.any() else sampled)["typical"]
    one = as_fitted(one_voxel(fit, data, voxel))
    try:
        chains, origin = Posterior(posterior.names, posterior.maps.indexed(voxel)).chains, ""
    except InputError:
        chains = one.fit.model.sample(one.data, keep_chains=True, n_jobs=1, progress=False).chains
        origin = ", sampled anew with the default sampler"
    charts = [fit_charts.posterior_chart(chains[name], one.fit, name) for name in names]
    caption = (
        f"The typical voxel {list(voxel)}{origin}. The dashed line is the fitted value, and the "
        "curve shows its standard error, unless it is undetermined. The posterior keeps to the "
        "bounds and the standard error does not, so next to a bound the posterior is narrower."
    )
    return [Table(header, rows), Charts(charts, caption)]
