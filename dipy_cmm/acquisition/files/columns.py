"""Numbers as a file gives them, before their units and frame are settled."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError

TIMES = ("small_delta", "big_delta", "echo_time", "rise_time", "mixing_time", "plateau")
# What an option can give, and any of a scan's files.
SYMBOLS = {
    "small_delta": "δ",
    "big_delta": "Δ",
    "echo_time": "TE",
    "averages": "averages",
    "rise_time": "rise time",
    "mixing_time": "mixing time",
    "cycles": "cycles",
    "frequency": "frequency",
    "waveform": "waveform",
}


@dataclass(frozen=True)
class Column:
    """One quantity: a value for each measurement, or one for all.

    Attributes
    ----------
    source : str
        The file or option that gave it.
    lines : array of int, optional
        Each value's line in that file.
    unit : str, optional
        The unit that the source states. For vectors, their frame.
    usual_unit : str, optional
        The unit that the format prescribes, and that hand-made files don't always keep to.
        For vectors, the format's frame, and for averages "magnitudes" if those may be what was
        averaged.
    files : tuple of Path
        For waveforms, which are read later, the files that hold them.
    """

    values: NDArray
    source: str
    lines: NDArray | None = None
    unit: str | None = None
    usual_unit: str | None = None
    files: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def where(self, row: int) -> str:
        """Where a measurement's value came from, to start a message with."""
        if self.lines is not None:
            place = f"{self.source}, line {self.lines[min(row, len(self) - 1)]}"
        else:
            place = self.source
        in_one_line = len(self) > 1 and (self.lines is None or self.lines[0] == self.lines[-1])
        return f"{place}, entry {row + 1}" if in_one_line else place

    def part(self, rows: slice | NDArray) -> Self:
        """The values of some measurements."""
        lines = None if self.lines is None else self.lines[rows]
        return replace(self, values=self.values[rows], lines=lines)

    @property
    def peak(self) -> float:
        """The largest value."""
        return float(np.max(self.values))


# Keyed by PGSETable's argument names. "strength" (G) or "weighting" (b or G) may replace "bvals".
# sequences.py turns further ones into its arguments, and "waveform" holds only files' names.
Columns = dict[str, Column]


@dataclass
class Remarks:
    """What reading a scan has to tell the user.

    Attributes
    ----------
    notes : list of str
        What was inferred or ignored.
    doubts : list of str
        What could not be settled, and may make the results wrong.
    files : list of Path
        The files that were read.
    """

    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def note(self, sentence: str) -> None:
        """Add a note."""
        self.notes.append(sentence)

    def doubt(self, sentence: str) -> None:
        """Add a doubt."""
        self.doubts.append(sentence)

    def merged_notes(self, images: list[Path]) -> list[str]:
        """Each note once, and one for all those that differ only in the file that they name."""
        names = sorted(map(str, {*self.files, *images}), key=len, reverse=True)
        stems = [str(image.with_name(image.name.partition(".")[0])) for image in images]
        files = [*map(re.escape, names), *(re.escape(stem) + r"\.[\w.]*\w" for stem in stems)]
        pattern = re.compile(rf"(?<!\S)({'|'.join(files)})(?=[.,:;]?(?:\s|$))")
        groups: dict[tuple[str, str], list[str]] = {}
        for note in dict.fromkeys(self.notes):
            parts = pattern.split(note)
            before, name, after = parts if len(parts) == 3 else (note, "", "")
            groups.setdefault((before, after), []).append(name)
        notes = []
        for (before, after), (*others, last) in groups.items():
            each = f"{'each' if before else 'Each'} of {', '.join(others)} and " if others else ""
            notes.append(f"{before}{each}{last}{after}")
        return notes


def weighting(columns: Columns) -> Column:
    """The column of b, of gradient strength, or of either."""
    return next(columns[name] for name in ("bvals", "strength", "weighting") if name in columns)


def field_numbers(path: Path, key: str, value: Any) -> NDArray:
    """A sidecar's field as numbers. The message never shows its text, which may be private."""
    try:
        values = np.array(value, dtype=float).ravel()
    except (TypeError, ValueError):
        values = np.array([])
    if isinstance(value, bool) or not len(values) or not np.isfinite(values).all():
        raise InputError(f"{path}: {key} is missing, or is not a number or a list of numbers.")
    return values
