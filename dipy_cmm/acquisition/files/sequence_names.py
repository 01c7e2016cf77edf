"""Recognise the sequences that sidecars and tables name, so that none is taken for pulses."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import TextTable
from dipy_cmm.acquisition.files.columns import Column, Columns, Remarks


def _word(pattern: str) -> str:
    return rf"(?<![a-z])({pattern})(?![a-z])"


# A sequence's name or type, by the column that it sets.
_DECLARED = {
    "unknown_shape": r"ogse|oscillat|trse|twice.?refoc|double.?spin.?echo|bipolar|waveform|fwf"
    r"|b.?tensor|^\W*(t?cos(ine)?|sine?)\W*$",
    "stimulated": r"stimulated|steam|pgste",
}
# In a sidecar, these could as well describe the read-out.
_OTHER_SHAPES = (
    r"(motion|flow|vel(ocity)?|acc(el\w*)?).?comp|double.?(diff|pfg|puls)|[1-9][\d.]*.?hz|"
    r"^\W*(m[123]\W?)+(se|comp\w*)?\W*$|"  # within a longer name, M2 may be a mouse
    + _word(r"mcse|do?de|dpfg|[at]?cos(ine)?")
)
_SINE = _word(r"t?sin(e|usoid\w*)?")
_SQUARE = r"square|swogse"
_PULSES = r"pgs(t?e)|monopolar|" + _word(r"pulse[ds]?|sde")
_PLANAR, _SPHERICAL, _STE = r"planar|" + _word("pte"), r"spherical(?!.?(mean|av))", _word("ste")
_LINEAR = _word("lte|linear")
_NAME_COLUMN = (
    r"(seq(uence)?|grad(ient)?|waveform|encoding|pulse|b?tensor|method|series|scan|acq(uisition)?)?"
    r"(type|shape|name)?"
)
_TRAIN_COLUMN = r"freq|hz|cycl|period|osc|ogse|lobe|omega|ω"
# What is written in a column that only some of a table's sequences have.
_NOT_APPLICABLE = re.compile(r"[-–—]*|n/?a|nan|none", re.IGNORECASE)
_TRAINS = ("cycles", "frequency")


def declared_sequence(where: str, declared: object) -> Columns:
    """What a sequence's name or type says: that it is no pair of pulses, or no spin echo."""
    return {
        name: Column(np.ones(1), where)
        for name, pattern in _DECLARED.items()
        if re.search(pattern, str(declared), re.IGNORECASE)
    }


def with_blanks_as_zero(table: TextTable, named: dict[str, tuple[int, str | None]]) -> TextTable:
    """People leave out the cycles of a pulse and the mixing time of a spin echo, or add "Hz"."""
    own = {named[name][0] for name in named.keys() & {*_TRAINS, "mixing_time"}}
    if not own:
        return table
    cells = [
        [
            "0" if i in own and _NOT_APPLICABLE.fullmatch(cell) else cell
            for i, cell in enumerate(row)
        ]
        for row in table.cells
    ]
    if "frequency" in named and named["frequency"][1] != "kHz":
        index = named["frequency"][0]
        for row in cells:
            row[index] = re.sub(r"(?i)(?<=\d) ?hz$", "", row[index])
    return replace(table, cells=cells)


def declare_rows(table: TextTable, columns: Columns, used: set[int], remarks: Remarks) -> set[int]:
    """Add to `columns` what the table's unused ones say of its sequences. Returns their places."""
    read, lines = set(), np.array(table.lines)
    for index, label in (item for header in table.headers for item in enumerate(header)):
        letters = re.sub(r"[\W_]", "", label.lower())
        if index in used or not letters:
            continue
        cells = np.array([row[index] for row in table.cells])
        if re.fullmatch(_NAME_COLUMN, letters):
            found = _named_rows(table, cells, columns)
        elif (trains := _suspected_trains(letters, cells, columns)).any():
            found = {"unknown_shape": trains, "shaped": trains}
            remarks.note(
                f"The column {label[:40]!r} of {table.path} seems to describe oscillating "
                "gradients. If it holds the cycles within δ, or their frequency, name it 'cycles' "
                "or 'frequency'. If the gradients are pulses, remove it."
            )
        else:
            continue
        for name, values in found.items():
            read.add(index)
            if name in ("unknown_shape", "stimulated", "shaped") and name in columns:
                values = np.maximum(values, columns[name].values)
            new = Column(values, str(table.path), lines)
            columns[name] = replace(columns.get(name, new), values=values * 1.0)
    return read


def _named_rows(table: TextTable, cells: NDArray, columns: Columns) -> dict[str, NDArray]:
    """The values that a column of sequences' names sets."""
    trains = np.zeros(len(cells), dtype=bool)
    for name in columns.keys() & set(_TRAINS):
        trains |= columns[name].values > 0
    spherical, stimulated = _meanings_of_ste(table, cells, columns)
    other = _matches(f"{_DECLARED['unknown_shape']}|{_OTHER_SHAPES}", cells)
    # Cycles describe a cosine, but no other train.
    unknown = other & ~trains | _matches(_SINE, cells) | _matches(_SQUARE, cells) & trains
    rows = {"unknown_shape": unknown, "stimulated": stimulated, "shaped": other | unknown}
    found: dict[str, NDArray] = {name: marked for name, marked in rows.items() if marked.any()}
    planar = _matches(_PLANAR, cells) & ~_matches("echo.?planar", cells)
    if (planar | spherical).any() and not columns.keys() & {"b_delta", "btens"}:
        found["b_delta"] = np.select([planar, spherical], [-0.5, 0.0], 1.0)
    # A name that every row has may be that of a whole family of sequences.
    pulses = _matches(_PULSES, cells) & ~other & other.any()
    if (pulses & trains).any():
        if "cycles" in columns and (counted := pulses & (columns["cycles"].values > 0)).any():
            row = int(counted.argmax())
            raise InputError(
                f"{table.where(row)}: {cells[row][:40]} has cycles = "
                f"{columns['cycles'].values[row]:g}, but a pulse has 0. If the column counts "
                "lobes, give the cosine's cycles within δ instead, or give --waveform."
            )
        found["frequency"] = columns["frequency"].values * ~pulses  # a pulse's nominal one
    return found


def _meanings_of_ste(table: TextTable, cells: NDArray, columns: Columns) -> tuple[NDArray, NDArray]:
    """The rows of spherical encoding and of stimulated echoes, both of which are called STE."""
    spherical, stimulated = _matches(_SPHERICAL, cells), _matches(_DECLARED["stimulated"], cells)
    either = _matches(_STE, cells) & ~spherical & ~stimulated
    if _matches(f"{_LINEAR}|{_PLANAR}", cells).any() or columns.keys() & {"b_delta"}:
        return spherical | either, stimulated
    if either.any() and "mixing_time" not in columns:
        if "btens" in columns:
            return spherical, stimulated
        raise InputError(
            f"{table.where(int(either.argmax()))}: STE could be a stimulated echo or spherical "
            "tensor encoding. Write STEAM or spherical."
        )
    return spherical, stimulated | either


def _suspected_trains(letters: str, cells: NDArray, columns: Columns) -> NDArray[np.bool_]:
    """The rows that an unknown column sets apart from pulses, if it is named like a train's."""
    none = np.zeros(len(cells), dtype=bool)
    is_bare = letters in ("n", "f")
    if columns.keys() & set(_TRAINS) or not (is_bare or re.search(_TRAIN_COLUMN, letters)):
        return none
    weighted = next(columns[name] for name in ("bvals", "strength") if name in columns).values > 0
    pulse = r"[01]" if "lobe" in letters else "0"
    pulses = _matches(rf"^({pulse}([.,]0*)?|no|false|{_NOT_APPLICABLE.pattern})$", cells)
    if not (pulses & weighted).any():
        return none
    if is_bare:  # it could number anything, unless it goes with the lobes' length
        lengths = columns["small_delta"].values if "small_delta" in columns else np.ones(len(cells))
        if np.isin(lengths[weighted & ~pulses], lengths[weighted & pulses]).any():
            return none
    return weighted & ~pulses


def _matches(pattern: str, cells: NDArray) -> NDArray[np.bool_]:
    distinct, places = np.unique(cells, return_inverse=True)
    return np.array([bool(re.search(pattern, cell, re.IGNORECASE)) for cell in distinct])[places]
