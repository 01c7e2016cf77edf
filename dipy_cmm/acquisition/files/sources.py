"""Collect what each of a series' files says, and choose among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.files.columns import SYMBOLS, TIMES, Column, Columns, Remarks, weighting
from dipy_cmm.acquisition.files.companions import (
    beside_image,
    companion,
    stem,
    tables_beside,
    timing_beside,
    unread_beside,
)
from dipy_cmm.acquisition.files.formats import read_columns, read_quantity, read_vectors
from dipy_cmm.acquisition.files.sequences import lobe_fields
from dipy_cmm.acquisition.files.sidecars import is_sidecar, named_waveform, read_sidecar
from dipy_cmm.acquisition.files.units import b_values, times_in_seconds

NO_SIDECAR = "ignore"
# What a sidecar may say of the number of volumes.
_COUNTS = ("repetitions", "discarded", "echoes", "movie_frames")
# What any file may add to the table, and no option gives.
_SEQUENCE = ("unknown_shape", "stimulated", "b_delta")
_WAVEFORM_COLUMNS = ("cycles", "frequency", "mixing_time", "waveform", "waveforms", *_SEQUENCE)


@dataclass
class Sources:
    """What the files of one series say.

    Attributes
    ----------
    path : Path
        The file with the b-values.
    columns : Columns
        Each quantity, from the source that ranks first.
    scanner : Columns
        The sidecars' counts of volumes and, beside another table, their b and directions.
    bvec : Column or None
        A bvec file that lies beside a table with directions of its own.
    """

    path: Path
    columns: Columns
    scanner: Columns = field(default_factory=dict)
    bvec: Column | None = None

    def __len__(self) -> int:
        return len(weighting(self.columns))


def given_column(name: str, value: Any) -> Column:
    """An option's value: numbers in s from Python, or typed numbers or a file in any unit."""
    if name == "waveform":
        paths = [Path(path) for path in ([value] if isinstance(value, str | Path) else value)]
        first, *_ = (read_quantity(name, path) for path in paths)
        return replace(first, files=tuple(paths))
    if isinstance(value, str | Path):
        if Path(value).exists():
            return read_quantity(name, value)
        value = [value]
    typed = any(isinstance(item, str | Path) for item in np.ravel(value)[:1])
    try:
        values = np.array(value, dtype=float).ravel()
    except (TypeError, ValueError):
        shown = " ".join(map(str, np.ravel(value)[:5]))
        raise InputError(f"--{name} {shown} is neither a number nor an existing file.") from None
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"--{name} needs a finite number or a file.")
    unit = "Hz" if name == "frequency" else "s"
    return Column(values, f"--{name}") if typed else Column(values, name, unit=unit)


def count_measurements(files: Sequence[Path]) -> int:
    """How many measurements some acquisition files describe."""
    return len(_main_source(files, Remarks()))


def gather_sources(
    files: Sequence[Path],
    given: Columns,
    remarks: Remarks,
    *,
    sidecars: Sequence[str | Path] = (),
    image: Path | None = None,
) -> Sources:
    """Take each quantity from the first source that has it, and report those that differ.

    The order is: options, the sidecars that the user named, the table, the timing files beside
    the image or the table, the sidecars beside the image, and any other table that agrees on b.
    """
    sources = _main_source(files, remarks)
    main, own = sources.path, dict(sources.columns)
    if "echo_time" in own and not own["echo_time"].values.any():
        del own["echo_time"]  # Camino's format has no other way to say "unknown"
    named = [Path(path) for path in sidecars if path != NO_SIDECAR]
    named += [path for path in files if path != main and is_sidecar(path)]
    found = beside_image(image or main, [".method", ".procpar", ".json"])
    found = [] if NO_SIDECAR in sidecars else _without(found, [main, *named])
    remarks.files += named + found

    ranked = [*map(read_sidecar, named), *_nearer_than_table(main, own, image, found), own]
    for anchor in dict.fromkeys((image or main, main)):
        known = {name: column for columns in (*ranked, given) for name, column in columns.items()}
        ranked.append(timing_beside(anchor, known, remarks.files))
    # Among JSON files, a nearer one replaces what it inherits. That is no disagreement.
    inherited = [read_sidecar(path) for path in found if path.suffix.lower() == ".json"]
    ranked += [read_sidecar(path) for path in found if path.suffix.lower() != ".json"]
    ranked.append({name: c for columns in reversed(inherited) for name, c in columns.items()})
    for columns in reversed(ranked):
        names = _COUNTS if columns is own else (*_COUNTS, "bvals", "bvecs", "btens")
        sources.scanner |= {name: columns[name] for name in names if name in columns}
    sources.columns = {name: column for name, column in own.items() if name not in _COUNTS}
    _choose(sources.columns, given, ranked, remarks)
    for columns in ranked:
        # A scanner's b-matrices are in its own frame, but a file of them is in the table's.
        for name in columns.keys() & {*_SEQUENCE, *["btens"] * ("bvals" not in columns)}:
            sources.columns.setdefault(name, columns[name])
    if given.keys() & {"cycles", "frequency"}:
        for name in {"cycles", "frequency"} - given.keys():
            sources.columns.pop(name, None)
    if image:
        _consult_other_tables(sources, image, remarks)
    if "bvecs" in own and own["bvecs"].unit is None and own["bvecs"].usual_unit != "fsl":
        sources.bvec = _bvec_beside(main, image, remarks)
    _report_unread(sources, image or main, named + found, remarks)
    return sources


def _nearer_than_table(
    table: Path, own: Columns, image: Path | None, sidecars: list[Path]
) -> list[Columns]:
    """What an image's own sidecars say, where a table that it only inherits has one value."""
    if image is None or stem(table) == stem(image) or table not in tables_beside(image):
        return []
    constant = [
        name for name in (*TIMES, "averages") if name in own and not np.ptp(own[name].values)
    ]
    nearer = (read_sidecar(path) for path in sidecars if stem(path) == stem(image))
    return [{name: columns[name] for name in constant if name in columns} for columns in nearer]


def _without(paths: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    resolved = {other.resolve() for other in others}
    return [path for path in paths if path.resolve() not in resolved]


def _choose(columns: Columns, given: Columns, ranked: list[Columns], remarks: Remarks) -> None:
    taken: dict[str, list[str]] = {}
    for name, symbol in SYMBOLS.items():
        offers = [source[name] for source in ranked if name in source]
        if name in given:
            differing = [offer.source for offer in offers if not _agree(name, given[name], offer)]
            if differing:
                remarks.note(f"{given[name].source} replaces the {symbol} in {differing[0]}.")
            columns[name] = given[name]
        elif offers:
            chosen, *others = offers
            if chosen is not columns.get(name) and (name != "averages" or _is_averaged(chosen)):
                taken.setdefault(re.sub(r" \(\w+\)$", "", chosen.source), []).append(symbol)
            columns[name] = chosen
            for other in others:
                if _agree(name, chosen, other):
                    continue
                if _agree(
                    name, chosen.part(slice(1)), other
                ):  # joined scans keep the first sidecar
                    remarks.note(f"Ignored {other.source}, which holds for the first volumes only.")
                else:
                    remarks.doubt(
                        f"{chosen.source} gives {symbol} = {_span(chosen)}, but {other.source} "
                        f"gives {_span(other)}. The first was used. If it is wrong, so is the "
                        f"fit: give the right value with --{name}."
                    )
    for source, symbols in taken.items():
        remarks.note(f"Took {', '.join(symbols)} from {source}.")


def _is_averaged(column: Column) -> bool:
    return bool((column.values != 1).any())


def _span(column: Column) -> str:
    return " to ".join(dict.fromkeys(f"{end:g}" for end in (column.values.min(), column.peak)))


def _agree(name: str, first: Column, second: Column) -> bool:
    """Whether two sources give one quantity, in any units and to the digits that people type."""
    ours, theirs = first.values, second.values
    if len(ours) != len(theirs):
        ours, theirs = (np.array([v[v > 0].min(initial=v.max()), v.max()]) for v in (ours, theirs))
    scales = 1e3 ** np.arange(-2, 3) if name in TIMES else [1]
    blank = (ours == 0) | (theirs == 0)
    return any((blank | np.isclose(ours, scale * theirs, rtol=0.02)).all() for scale in scales)


def _main_source(files: Sequence[Path], remarks: Remarks) -> Sources:
    """The file with the b-values, and its columns with any bvec file's."""
    remarks.files += files
    tables = [file for file in files if not is_sidecar(file)]
    if not tables:
        for path in files:
            columns = read_sidecar(path)
            if {"bvals", "bvecs"} <= columns.keys():
                return Sources(path, columns)
        raise InputError(f"{files[0]} holds no b-values. Give bval and bvec files too.")
    if len(tables) > 2:
        raise InputError(
            f"Expected one table, or a bval and a bvec file, but got {len(tables)} files: "
            f"{', '.join(map(str, tables[:4]))}. Timing files go with --small_delta, "
            "--big_delta and --echo_time, and a pattern for several subjects needs quotes."
        )
    main, *vectors = sorted(tables, key=lambda file: "bvec" in file.name.lower())
    columns = read_columns(main, remarks)
    if vectors and "bvecs" in columns:
        raise InputError(f"{main} already holds directions, so {vectors[0]} has no use.")
    if not vectors and "bvecs" not in columns:
        vectors = list(filter(None, [companion(main, "bvecs")]))
        remarks.files += vectors
        remarks.note(
            f"Took directions from {vectors[0]}."
            if vectors
            else "No directions are given: the data count as direction-averaged."
        )
    if vectors:
        columns["bvecs"] = read_vectors(vectors[0])
    return Sources(main, columns)


def _consult_other_tables(sources: Sources, image: Path, remarks: Remarks) -> None:
    """Another table that applies to the image may complete this one, if both agree on b."""
    for path in _without(tables_beside(image), remarks.files):
        try:
            other = read_columns(path, Remarks())
            ours, theirs = (_plain_b(columns) for columns in (sources.columns, other))
        except InputError:
            remarks.note(f"Ignored {path}.")
            continue
        if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=0.02, atol=1):
            remarks.note(f"Ignored {path}, whose b-values differ from those of {sources.path}.")
            continue
        remarks.files.append(path)
        for name in SYMBOLS.keys() - sources.columns.keys():
            if name in other and other[name].values.any():
                sources.columns[name] = other[name]
                remarks.note(f"Took {SYMBOLS[name]} from {path}, which has the same b-values.")


def _plain_b(columns: Columns) -> np.ndarray:
    seconds = times_in_seconds(columns, None, [])
    lobe_fields(columns, seconds, Remarks())
    return b_values(columns, seconds, None, [])


def _bvec_beside(table: Path, image: Path | None, remarks: Remarks) -> Column | None:
    try:
        found = [companion(table, "bvecs"), *(beside_image(image, [".bvec"]) if image else [])]
        for path in filter(None, found):
            remarks.files.append(path)
            return replace(read_vectors(path), lines=None)
    except InputError:  # it was never asked for, so it need not be readable
        pass
    return None


def _report_unread(sources: Sources, anchor: Path, sidecars: list[Path], remarks: Remarks) -> None:
    for path in _without(unread_beside(anchor), remarks.files):
        advice = " If it belongs to this image, name it with --sidecar." * (not path.suffix)
        remarks.note(f"Ignored {path}.{advice}")
    has_tensors = "btens" in sources.columns and sources.columns["btens"].lines is not None
    if not sources.columns.keys() & set(_WAVEFORM_COLUMNS) and not has_tensors:
        for hint in list(filter(None, map(named_waveform, sidecars)))[:1]:
            remarks.doubt(
                f"{hint}, which suggests a sequence other than a pulsed-gradient spin echo, but "
                "no file describes one. Pulses were assumed. If the scan used another waveform, "
                "sizes and fractions are wrong."
            )
