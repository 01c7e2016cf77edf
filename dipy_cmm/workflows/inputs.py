"""Turn a command's files and options into scans, or into an acquisition alone.

A command shares the options like this::

    @acquisition_options
    def run(self, input_files, *, out_dir="", **acquisition):
        '''Summary.

        Parameters
        ----------
        input_files : variable string
            {scan_files}
        out_dir : string, optional
            Output folder.
        {acquisition_options}
        '''
        for scan in find_scans(input_files, **acquisition):
            ...

A command that takes no image writes {acquisition_files}, and calls `find_acquisition`.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.file_names import is_image
from dipy_cmm.workflows.subjects import expand, is_pattern, pair_with, subject_names

if TYPE_CHECKING:  # importing the library takes seconds, which --help should not wait for
    from dipy_cmm.acquisition.files.scan import DiffusionScan
    from dipy_cmm.acquisition.table import PGSETable

Run = TypeVar("Run", bound=Callable[..., Any])

_LISTS = {
    "small_delta": "Pulse length δ, in s or ms: a number or a file; for joined images, one each.",
    "big_delta": "Pulse separation Δ, given likewise.",
    "echo_time": "Echo time, given likewise. One number says that it is constant.",
    "averages": "Number of averages of each measurement, given likewise.",
    "rise_time": "Of trapezoids, given likewise. δ runs from a rise's start to the fall's.",
    "cycles": "Cycles of an oscillating gradient within δ, given likewise; 0 is a pulse.",
    "frequency": "The same as a frequency in Hz.",
    "mixing_time": "Of a stimulated echo, given like the echo time. Each has its own S0.",
    "waveform": "A text file of the gradient's shape, or the first of two that end in A and B. "
    "δ is then the first half's length, and Δ the time from its start to the second's. "
    "Among joined images, none stands for one that has no such file.",
    "sidecar": "A BIDS JSON, Bruker method or Agilent procpar file that holds δ, Δ and TE. Those "
    "named like the image fill any gaps; 'ignore' leaves them out.",
}
_WORDS = {
    "b_unit": "s/mm2, ms/um2 or s/m2 (T/m or mT/m for gradient strengths), if the values leave "
    "the unit open.",
    "time_unit": "s or ms, if the values leave the unit open.",
    "bvec_frame": "The frame of the gradient directions: fsl, scanner or array. By default fsl "
    "for bvec files, scanner for MRtrix tables, and array for the rest, unless the files or the "
    "fibres show otherwise.",
    "bvec_lengths": "What vectors that are not of length 1 mean, if the files leave it open: "
    "normalize (b is right), scale (b times their squared length) or ignore (no directions).",
}
# For commands that read an image: each option's type, default and help.
_WITH_IMAGE = {
    "exclude": (
        "variable string",
        None,
        "Volumes to leave out, counted from 1 through all the images, as in 3 10-12.",
    ),
    "trust_files": ("bool", False, "Go on though the signals contradict the table or the mask."),
}
_TABLES = "a Camino scheme, an MDT, MRtrix or text table, or bval and bvec files"
_FILES = {
    "scan_files": f"The image, then its acquisition ({_TABLES}), then optionally a mask. Files "
    "named like the image need not be given. Several images are joined as one scan. For several "
    'subjects, quote patterns: "sub-*/dwi.nii.gz" "sub-*/dwi.scheme".',
    "acquisition_files": f"The acquisition: {_TABLES}.",
}


def acquisition_options(run: Run) -> Run:
    """Show DIPY's parser the shared options in place of a ``run`` method's ``**acquisition``.

    DIPY pairs parameters with the docstring by position, so ``{acquisition_options}`` must be
    the last line of its Parameters section.
    """
    signature = inspect.signature(run)
    *own, _ = signature.parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    options: dict[str, tuple[str, Any, str]] = {
        name: (f"{'variable ' * (name in _LISTS)}string", None, text)
        for name, text in (_LISTS | _WORDS).items()
    }
    if "{acquisition_files}" not in (run.__doc__ or ""):
        options |= _WITH_IMAGE
    shared = [inspect.Parameter(name, kind, default=o[1]) for name, o in options.items()]
    run.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    entries = [f"{name} : {o[0]}, optional\n    {o[2]}" for name, o in options.items()]
    run.__doc__ = inspect.getdoc(run) or ""
    for key, text in {**_FILES, "acquisition_options": "\n".join(entries)}.items():
        run.__doc__ = run.__doc__.replace(f"{{{key}}}", text)
    return run


def find_scans(paths: str | Path | Sequence[str | Path], **options: Any) -> list["DiffusionScan"]:
    """Make one `DiffusionScan` for each subject, and reconcile each as `read_scan` does.

    Parameters
    ----------
    paths : sequence of path
        ``IMAGE [ACQUISITION...] [MASK]``, where the acquisition is a table, a bval file with or
        without a bvec file, and any sidecar. If it is left out, the files named like the image
        are used. ``IMAGE ACQUISITION... IMAGE ACQUISITION... [MASK]`` joins the images as one
        scan. A pattern always means subjects: it must match one file for each, while a plain
        path is shared by all.
    **options
        Those of `read_scan`, with `exclude` as typed. Lists may hold patterns. Numbers given as
        text may be in s or ms.

    Returns
    -------
    list of DiffusionScan
        Show the user each one's ``notes`` and ``describe(scan.gtab)``, write under
        ``out_dir / scan.name``, and read the voxels with ``scan.load()``. Its ``findings()`` are
        what is left in doubt.
    """
    from dipy_cmm.acquisition.files.reconcile import open_diffusion_scan

    checks: dict[str, Any] = {
        "exclude": _volume_indices(options.pop("exclude", None)),
        "trust_files": bool(options.pop("trust_files", False)),
    }
    lists, words = _sorted_options(options)
    paths = _as_list(paths)
    subjects = expand(paths[0])
    files = [pair_with(subjects, path) for path in paths]
    entries = {
        key: [pair_with(subjects, v) if is_pattern(v) else [v] * len(subjects) for v in values]
        for key, values in lists.items()
    }
    scans = []
    for index, name in enumerate(subject_names(subjects)):
        own = [matches[index] for matches in files]
        given = {key: [entry[index] for entry in values] for key, values in entries.items()}
        scans.append(open_diffusion_scan(own, name=name, given=given, **checks, **words))
        if len(subjects) > 1:
            scans[-1].release()
    return scans


def find_acquisition(
    paths: str | Path | Sequence[str | Path], **options: Any
) -> tuple["PGSETable", list[str]]:
    """Read an acquisition that has no image. Returns it, and notes on what was inferred.

    The options are those of `find_scans`, and ``affine``, if there is a grid to go by.
    """
    from dipy_cmm.acquisition.files.reading import read_acquisition

    affine = options.pop("affine", None)
    lists, words = _sorted_options(options)
    files = [file for path in _as_list(paths) for file in expand(path)]
    for file in filter(is_image, files):
        raise InputError(f"{file} is an image, but only acquisition files are needed here.")
    sidecars = lists.pop("sidecar", [])
    given = {key: values[0] if len(values) == 1 else values for key, values in lists.items()}
    gtab, remarks = read_acquisition(files, given, sidecars=sidecars, affine=affine, **words)
    return gtab, remarks.notes + remarks.doubts


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _sorted_options(options: dict[str, Any]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    for name in options.keys() - _LISTS.keys() - _WORDS.keys():
        raise TypeError(f"Unexpected option {name!r}.")
    lists = {name: _as_list(options[name]) for name in _LISTS if options.get(name) is not None}
    for name, values in lists.items():
        if not values:
            raise InputError(f"--{name} needs a value.")
    # DIPY's parser turns the word "none" into None, except in lists.
    lists = {k: v for k, v in lists.items() if not (isinstance(v[0], str) and v == ["None"])}
    return lists, {name: options.get(name) for name in _WORDS}


def _volume_indices(words: Any) -> list[int]:
    """Indices from 0, from numbers and ranges such as "3" and "10-12" that count from 1."""
    indices: list[int] = []
    for word in re.findall(r"[^\s,;]+", " ".join(map(str, _as_list(words or [])))):
        found = re.fullmatch(r"([1-9]\d{0,4})(?:-([1-9]\d{0,4}))?", word)
        if not found or int(found[2] or word) < int(found[1]):
            raise InputError(
                f"--exclude takes volumes, counted from 1, as in 3 10-12, but got {word!r}."
            )
        indices += range(int(found[1]) - 1, int(found[2] or word))
    return indices
