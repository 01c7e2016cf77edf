"""Settle the units of b-values and times, from what physics allows."""

import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.files.columns import SYMBOLS, TIMES, Column, Columns
from dipy_cmm.acquisition.table import b_value

TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6}  # how many make a second
B_UNITS = {"s/mm2": 1.0, "ms/um2": 1e-3, "s/m2": 1e6, "s/um2": 1e-6}  # how many make one s/mm²
STRENGTH_UNITS = {"T/m": 1.0, "mT/m": 1e3, "G/cm": 100.0, "T/mm": 1e-3}

G_COLUMN_ADVICE = (
    "If that column holds b-values, say --b_unit s/mm2. Otherwise correct it, or give its unit "
    f"with --b_unit: {', '.join(STRENGTH_UNITS)}."
)

_HIGHEST_B = 2e5  # s/mm²; q-space scans of fixed white matter reach half of it
_STRONGEST_GRADIENT = 3.0  # T/m, of a microimaging probe
# What the longest value of each time can be, in s.
_POSSIBLE_TIMES = {
    "small_delta": (5e-5, 0.5),
    "big_delta": (5e-4, 3.0),
    "echo_time": (2e-3, 2.0),
    "rise_time": (2e-5, 0.01),
    "mixing_time": (1e-3, 3.0),
    "plateau": (5e-4, 0.4),
}


def plain_unit(text: str) -> str:
    """Spell a unit as the tables above do: ms/µm² becomes ms/um2."""
    text = unicodedata.normalize("NFKC", text)
    return text.replace("\N{GREEK SMALL LETTER MU}", "u").replace("^", "").replace(" ", "")


def times_in_seconds(columns: Columns, unit: str | None, notes: list[str]) -> dict[str, NDArray]:
    """Convert every time. `unit` is the user's word for those whose source has none."""
    unit = unit and choose("time unit", unit, TIME_UNITS)
    times = {name: columns[name] for name in TIMES if name in columns}
    times = {name: c for name, c in times.items() if name in TIMES[:3] or c.values.any()}
    readings = {name: _time_readings(name, column, unit) for name, column in times.items()}
    # Times that could be in either unit are in the unit of their companions.
    companions = {options[0] for options in readings.values() if len(options) == 1}
    seconds, inferred = {}, {option: list[str]() for option in TIME_UNITS}
    for name, column in times.items():
        options = readings[name] if len(readings[name]) == 1 else sorted(companions)
        if len(options) != 1:
            raise InputError(
                f"{column.source}: {SYMBOLS.get(name, name)} = {column.peak:g} could be in s "
                "or in ms. Say which with --time_unit (time_unit in Python)."
            )
        seconds[name] = column.values / TIME_UNITS[options[0]]
        if options[0] not in (column.unit, column.usual_unit, unit):
            inferred[options[0]].append(SYMBOLS.get(name, name))
    notes += [f"Read {', '.join(names)} in {key}." for key, names in inferred.items() if names]
    return seconds


def _time_readings(name: str, column: Column, unit: str | None) -> list[str]:
    if column.unit:
        return [column.unit]
    shortest, longest = _POSSIBLE_TIMES[name]
    possible = [key for key in ("s", "ms") if shortest <= column.peak / TIME_UNITS[key] <= longest]
    if column.usual_unit in possible:
        return [column.usual_unit]
    if unit:
        return [unit]
    if not possible and name == "rise_time" and shortest <= column.peak * 1e-6 <= longest:
        return ["us"]  # as consoles show it, beside other times in ms
    if not possible and column.peak != 0:
        raise InputError(
            f"{column.where(int(np.argmax(column.values)))}: {SYMBOLS.get(name, name)} = "
            f"{column.peak:g} is possible neither in s nor in ms. "
            "If it is in µs, say --time_unit us."
        )
    return possible or [column.usual_unit or "s"]


def b_values(
    columns: Columns, seconds: Mapping[str, NDArray], unit: str | None, notes: list[str]
) -> NDArray:
    """Return b in s/mm², from a column of b, of gradient strength G, or of either."""
    unit = unit and choose("b unit", plain_unit(unit), B_UNITS | STRENGTH_UNITS)
    kind = next(name for name in ("bvals", "strength", "weighting") if name in columns)
    column = columns[kind]
    if (column.values < 0).any():
        raise InputError(f"{column.where(int(np.argmin(column.values)))}: b or G is negative.")
    if kind == "weighting":
        is_strength = unit in STRENGTH_UNITS if unit else _holds_strength(columns, seconds)
        kind = "strength" if is_strength else "bvals"
    if kind == "strength" and unit in B_UNITS and column.unit is None:
        notes.append(f"Read the G column of {column.source} as b-values.")
        kind = "bvals"
    valid = STRENGTH_UNITS if kind == "strength" else B_UNITS
    if unit and unit not in valid:
        holds = "gradient strengths" if kind == "strength" else "b-values"
        raise InputError(f"{column.source} holds {holds}, which cannot be in {unit}.")
    stated = unit or column.unit
    if kind == "bvals":
        unit = stated or inferred_b_unit(column, seconds)
        if unit is None:
            raise InputError(
                f"{column.source}: the largest b is {column.peak:g}, which leaves its unit open. "
                f"Give it with --b_unit (b_unit in Python): {', '.join(B_UNITS)}."
            )
        if not stated and unit != (column.usual_unit or "s/mm2"):
            notes.append(f"Read b in {unit}.")
        bvals = column.values / B_UNITS[unit]
        if "strength" in columns and column is not columns["strength"] and "big_delta" in seconds:
            _compare_with_strength(bvals, columns["strength"], seconds, notes)
        return bvals
    if "small_delta" not in seconds or "big_delta" not in seconds:
        raise InputError(f"{column.source} gives gradient strengths, but not both δ and Δ.")
    unit = stated or _strength_unit(column)
    if not stated and unit != column.usual_unit:
        notes.append(f"Read gradient strengths in {unit}.")
    bvals = _b_from_strength(column, unit, seconds)
    strongest = column.peak / STRENGTH_UNITS[unit]
    if 0 < bvals.max() < 30 or (not stated and bvals.max() > _HIGHEST_B and strongest > 1.5):
        raise InputError(
            f"{column.source}: the G column reaches {column.peak:g}. In {unit}, that gives b up "
            f"to {bvals.max():,.0f} s/mm², which no diffusion scan has. {G_COLUMN_ADVICE}"
        )
    return bvals


def _compare_with_strength(
    bvals: NDArray, column: Column, seconds: Mapping[str, NDArray], notes: list[str]
) -> None:
    implied = _b_from_strength(column, column.unit or _strength_unit(column), seconds)
    if not np.allclose(implied, bvals, rtol=0.25, atol=0.05 * bvals.max()):
        notes.append(
            f"Ignored the G column of {column.source}. With δ and Δ it gives b up to "
            f"{implied.max():,.0f} s/mm², and the b column {bvals.max():,.0f}: check the timing."
        )


def inferred_b_unit(column: Column, seconds: Mapping[str, NDArray]) -> str | None:
    """The one unit in which a column of b-values is plausible, if there is one."""
    peak, values = column.peak, column.values
    if peak >= 1e7:
        return "s/m2"
    if 100 <= peak <= 1e6 or peak <= 0.01:
        return "s/mm2"
    # No one sets out to measure at 2 s/mm², nor only at 20,000 s/mm².
    if peak < 100 and ((values > 0.01) & (values < (5 if peak < 30 else 0.5))).any():
        return "ms/um2"
    if peak < 100 and "small_delta" in seconds:
        reachable = b_value(_STRONGEST_GRADIENT, seconds["small_delta"], seconds["big_delta"])
        if peak / B_UNITS["ms/um2"] > reachable.max():
            return "s/mm2"
    return None


def _strength_unit(column: Column) -> str:
    # Imaging gradients lie between 10 mT/m and 10 T/m.
    return "T/m" if column.peak < 10 else "mT/m"


def _b_from_strength(column: Column, unit: str, seconds: Mapping[str, NDArray]) -> NDArray:
    # Swapped times could make b negative. Sorted here, they are named by the table's own check.
    pair = seconds["small_delta"], seconds["big_delta"]
    shape = (seconds.get(name, 0.0) for name in ("rise_time", "cycles"))
    strength = column.values / STRENGTH_UNITS[unit]
    return b_value(strength, np.minimum(*pair), np.maximum(*pair), *shape)


def _holds_strength(columns: Columns, seconds: Mapping[str, NDArray]) -> bool:
    """Tell Camino's `x y z G Δ δ TE` from `x y z b Δ δ [TE]`, in a table with no header."""
    column = columns["weighting"]
    unit = _strength_unit(column)
    if not 100 <= _b_from_strength(column, unit, seconds).max() <= 1e5:
        return False
    # Under 1 it is a usual G in T/m, and too low a b in ms/µm² to size cells with.
    usual_strength = column.peak / STRENGTH_UNITS[unit] < 1
    like_camino = unit == "T/m" and columns["big_delta"].peak < 0.5
    if usual_strength == like_camino:
        return like_camino
    raise InputError(
        f"{column.source}: the fourth column, which reaches {column.peak:g}, could be b or the "
        "gradient strength. Add a header, or give its unit with --b_unit (b_unit in Python): "
        f"{', '.join(B_UNITS | STRENGTH_UNITS)}."
    )
