"""The step of dipy_fit_cmm that tests the model's assumptions, and writes extended/."""

from typing import Any

from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.robust import with_left_out
from dipy_cmm.models.saving import amend_manifest
from dipy_cmm.workflows.fit_pooled import POOLED, undetermined_shares
from dipy_cmm.workflows.fit_study import Subject, notable_fits, subfolder

EXTENDED = "extended"
# The rise in the share of undetermined values from which extended/ comes with a warning.
_MORE_UNDETERMINED = 0.25


def judge_assumptions(subject: Subject) -> None:
    """Mark the values that a failed assumption moves, and fit the best rival everywhere."""
    if not subject.study.checks_assumptions:
        return
    from dipy_cmm.inference.artefacts.marks import Artefacts
    from dipy_cmm.inference.assumptions.check import SETTING, check_assumptions

    mask, parallel = subject.plan.scan.mask, subject.study.parallel
    for fit, where in notable_fits(subject):
        check = check_assumptions(fit, subject.data, where, n_jobs=parallel["n_jobs"])
        own = subfolder(subject.plan, fit.model)
        if check.extended is not None:
            prior = _prior_for(check.extended, fit.settings.get("prior"))
            extended = check.extended.fit(subject.data, mask=mask, prior=prior, **parallel)
            if subject.robust is not None:
                extended = with_left_out(extended, subject.robust)
            if "artefacts" in fit.maps:
                Artefacts(fit.maps["artefacts"], 0.0, 0.0).mark(extended)
            check.mark_extended(extended)
            subject.save_further_fit(fit, EXTENDED, extended)
            check.record["folder"] = (own / EXTENDED).as_posix()
            before, after = (undetermined_shares(each, where) for each in (fit, extended))
            check.record["undetermined"] = {
                name: share
                for name, share in after.items()
                if share > before.get(name, 0) + _MORE_UNDETERMINED
                and name in check.record["fits"][0]["medians"]
            }
        if check.tested and not check.failed:
            subject.say(f"{fit.model.name}: the data gives no reason to prefer a rival model.")
            saved = subject.outputs.folder / own
            amend_manifest(saved, subject.staging(own), settings={SETTING: check.record})
        if check.failed:
            subject.save_fit(fit)
            if (pooled := subject.further_fits.get((own / POOLED).as_posix())) is not None:
                check.mark(pooled)
                subject.save_further_fit(fit, POOLED, pooled)


def _prior_for(rival: CompartmentModel, prior: Any) -> Any:
    """Of a stated prior, the part that the rival's own parameters and bounds can take."""
    if prior is None or isinstance(prior, str):
        return prior
    bounds = {name: parameter.bounds for name, parameter in rival.space.parameters.items()}
    kept = {n: p for n, p in prior.items() if n in bounds and bounds[n][0] <= p[0] <= bounds[n][1]}
    return kept or None
