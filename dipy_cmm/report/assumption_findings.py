"""The finding on an assumption that fails, from the record that `check_assumptions` left."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dipy_cmm.inference.assumptions.check import SETTING
from dipy_cmm.inference.assumptions.rivals import Assumption
from dipy_cmm.inference.attention.case import Case
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.uncertainty import Mark
from dipy_cmm.report.finding import Cause, Finding
from dipy_cmm.report.fit_summary import voxel_count

# A value that is marked in a smaller share of the affected voxels gets its own count.
_MOST = 0.9
# What the rival has, and what it means if the data prefers that.
_WORDS = {
    Assumption.SEALED_WALLS: ("leaky walls", "water crosses the cells' walls (exchange)"),
    Assumption.SHARED_T2: ("separate T2", "the compartments differ in T2"),
    Assumption.ONE_SIZE: ("a spread of sizes", "the cells vary in size"),
    Assumption.SIMPLE_OUTSIDE: (
        "a freer outside compartment",
        "diffusion outside the cells is not of the form that the model gives it",
    ),
    Assumption.GAUSSIAN_PHASE: (
        "exact walls",
        "the Gaussian phase approximation fails for these cells and gradients",
    ),
    Assumption.PULSES: (
        "oscillating gradients",
        "some volumes that are given as pulses behave as oscillating gradients",
    ),
    Assumption.NO_CROSS_TERMS: (
        "cross terms",
        "imaging gradients add to the diffusion weighting, and the table leaves them out",
    ),
    Assumption.UNMIXED_VOXELS: (
        "mixed voxels",
        "voxels hold some of their neighbours' signal, as after smoothing or interpolation",
    ),
}
# What the user can do about a cause that lies in the scan.
_REMEDIES = {
    Assumption.NO_CROSS_TERMS: (
        "Give the b-values and directions that the scanner computed for each volume."
    ),
    Assumption.UNMIXED_VOXELS: (
        "If it was smoothed, fit the raw image: --prior spatial or dipy_cmm_filter lowers the "
        "noise without this bias."
    ),
}


def assumption_findings(case: Case) -> Iterator[Finding]:
    """The cause, the values that it moves, and what they are under each rival."""
    record = case.fit.settings.get(SETTING) or {}
    if not record.get("failed"):
        return
    sentences = [_cause(record), _marked(case.fit, record), _values(case.fit, record)]
    if record["oscillating"]:
        yield Finding(
            Cause.ASSUMPTION, " ".join([sentences[0], _trains(case.fit, record), *sentences[1:]])
        )
        return
    if record["preferred"] and not record["explains_misfit"]:
        sentences.append("No rival removes the misfit, so the cause may lie elsewhere too.")
    if Assumption.UNMIXED_VOXELS in record["failed"] and len(record["failed"]) > 1:
        sentences.append("Mixing with the fluid or tissue nearby can feign the other causes too.")
    if faint := [each for each in record.get("faint", ()) if each not in record["failed"]]:
        sentences.append(
            f"Adding {rival_name(faint)} explains a little more, but may only make up for the "
            "approximations of the leaky model."
        )
    sentences += [_REMEDIES[each] for each in _REMEDIES if each in record["failed"]]
    if record.get("folder"):
        sentences.append(_folder(record))
    explains = [Cause.MISFIT] if record["explains_misfit"] and record["preferred"] else []
    # However small the region, it comes before what is merely undetermined.
    yield Finding(Cause.ASSUMPTION, " ".join(sentences), explains=explains)


def rival_name(relaxes: Iterable[str]) -> str:
    """What a rival has, in words, from the values of the assumptions that it relaxes."""
    return _listed([_WORDS[Assumption(each)][0] for each in relaxes])


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _meaning(relaxes: Iterable[str]) -> str:
    return ", and ".join(_WORDS[Assumption(each)][1] for each in relaxes)


def _cause(record: Mapping[str, Any]) -> str:
    failed = record["failed"]
    if not record["preferred"] and Assumption.SEALED_WALLS in failed:
        return (
            "The data cannot rule out leaky walls, which would give other values: it fits as well "
            "if water crosses the cells' walls (exchange)."
        )
    if not record["preferred"] and Assumption.ONE_SIZE in failed:
        return (
            "The data cannot rule out that the cells vary in size by 25%, which would give other "
            "values. The leaky model has only one size."
        )
    if not record["preferred"]:
        return (
            "Exact walls would give other values than the Gaussian phase approximation does, and "
            "the data fits them as well."
        )
    if not record["ties"]:
        return f"The data prefers {rival_name(failed)}: it seems that {_meaning(failed)}."
    shared = [each for each in failed if all(each in tie for tie in record["ties"])]
    candidates = [[each for each in own if each not in shared] for own in (failed, *record["ties"])]
    opening = "The data prefers"
    if shared:
        opening = f"{opening} {rival_name(shared)}: it seems that {_meaning(shared)}."
        if not all(candidates):
            return opening
        opening += " It also prefers"
    return (
        f"{opening} {', or '.join(map(rival_name, candidates))}, and cannot tell which. "
        f"Either {'; or '.join(map(_meaning, candidates))}."
    )


def _folder(record: Mapping[str, Any]) -> str:
    relaxes = [each for each in record["failed"] if each != Assumption.UNMIXED_VOXELS]
    text = f"{record['folder']}/ holds the fit with {rival_name(relaxes)}"
    if Assumption.NO_CROSS_TERMS in relaxes:
        text += ", on a table that was estimated from the data"
    if record["ties"] or record.get("faint"):
        text += ", and marks the values that the other candidates would move"
    elif Assumption.SEALED_WALLS in relaxes:
        text += ", and marks any values that a spread of sizes would move"
    if open_ := record.get("undetermined"):
        shares = _listed([f"{name} in {share:.0%}" for name, share in open_.items()])
        text += f". That fit asks more of the data, and leaves undetermined {shares} of the voxels"
    return f"{text}."


def _marked(fit: CompartmentFit, record: Mapping[str, Any]) -> str:
    names, marks = [], fit.flattened().marks
    for name in (name for name in record["moved"] if name in fit.model.space.parameters):
        count = int(np.count_nonzero(marks[name] & Mark.MODEL_DEPENDENT))
        is_rarer = 0 < count < _MOST * record["voxels"]
        names.append(name + f" (in {count:,})" * is_rarer)
    where = voxel_count(record["voxels"], record["judged"])
    if record["judged"] < np.count_nonzero(fit.flattened().fitted):
        where = where.replace("%)", "% of those judged)")
    return f"Values are marked as model-dependent in {where}: {', '.join(names)}."


def _values(fit: CompartmentFit, record: Mapping[str, Any]) -> str:
    def values(medians: Mapping[str, float]) -> str:
        units = {name: fit.model.parameters[name].unit for name in medians}
        return ", ".join(
            f"{x:.{1 if units[n] else 2}f} {units[n]}".strip() for n, x in medians.items()
        )

    plain, *rivals = record["fits"]
    if not plain["medians"]:
        return ""
    parts = [f"{values(each['medians'])} with {rival_name(each['relaxes'])}" for each in rivals]
    return (
        f"There the medians of {_listed([*plain['medians']])} are {values(plain['medians'])} as "
        f"fitted. From the best rival to the worst, they are {'; '.join(parts)}."
    )


def _trains(fit: CompartmentFit, record: Mapping[str, Any]) -> str:
    gtab, rows = fit.model.gtab, list(record["oscillating"])
    timings = np.unique(np.round([gtab.small_delta[rows], gtab.big_delta[rows]], 4), axis=1).T
    where = " or ".join(f"δ = {1e3 * small:g}, Δ = {1e3 * big:g} ms" for small, big in timings)
    return f"They are among the {len(rows)} with {where}. If so, give their cycles as --cycles."
