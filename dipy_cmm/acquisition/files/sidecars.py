"""Scanner parameter files: BIDS sidecars, and which reader takes a vendor's file."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import read_text
from dipy_cmm.acquisition.files.columns import Column, Columns, field_numbers
from dipy_cmm.acquisition.files.sequence_names import declared_sequence
from dipy_cmm.acquisition.files.vendors import read_agilent, read_bruker

# Each quantity's keys, best first, and the unit that goes with the key.
_BIDS_KEYS: dict[str, dict[str, str | None]] = {
    "small_delta": {"SmallDelta": "s", "DiffGradientDuration": "ms"},
    "big_delta": {"BigDelta": "s", "LargeDelta": "ms", "DiffGradientSeparation": "ms"},
    "echo_time": {"EchoTime": "s"},
    "mixing_time": {"MixingTime": "s"},
    "averages": {"NumberOfAverages": "magnitudes"},
    "discarded": {"NumberOfVolumesDiscardedByUser": None},
}
_BIDS_SEQUENCE_KEYS = (
    "PulseSequenceType",
    "PulseSequenceDetails",
    "PulseSequenceName",
    "SequenceName",
    "DiffusionScheme",
)
_FREE_TEXT_KEYS = ("ProtocolName", "SeriesDescription")
# Operators type these fields, so a short word counts only where it stands alone.
_WAVEFORM_WORD = re.compile(
    r"(?i:fwf|ogse|oscillat\w+?|waveform|b.?tensor|twice.?refoc|bipolar|pgste|trse"
    r"|(?<![a-z])(steam|qti|[lps]te|dde|mdd)(?![a-z]))"
)


def is_sidecar(path: str | Path) -> bool:
    """Whether a file is one of the three kinds, whatever it is called."""
    return _reader(path) is not None


def read_sidecar(path: str | Path) -> Columns:
    """Read timing and counts, as far as the file has them, and a vendor's b and directions."""
    reader = _reader(path)
    if reader is None:
        raise InputError(f"{path} is not a BIDS sidecar, a Bruker method or an Agilent procpar.")
    return reader(Path(path))


def named_waveform(path: Path) -> str | None:
    """The field and word by which a BIDS sidecar's free text hints at another sequence."""
    if _reader(path) is not _read_bids:
        return None
    fields = _bids_fields(path)
    for key in _FREE_TEXT_KEYS:
        if found := _WAVEFORM_WORD.search(str(fields.get(key.lower(), ""))):
            return f"{key} in {path} says {found[0]!r}"
    return None


def descriptive_fields(path: Path) -> dict[str, Any]:
    """A BIDS sidecar's fields as written, without the numbers that a table takes from it."""
    taken = {key.lower() for keys in _BIDS_KEYS.values() for key in keys}
    return {key: v for key, v in _json_object(path).items() if _reduced(key) not in taken}


def _reader(path: str | Path) -> Callable[[Path], Columns] | None:
    start = read_text(path)[:2000].lstrip()
    if start.startswith("{") or Path(path).suffix.lower() == ".json":
        return _read_bids
    if re.search(r"^[ \t]*##JCAMP-?DX=", start, re.MULTILINE):
        return read_bruker
    if re.match(r"[A-Za-z_]\w*\s+\d+\s+[12](\s+[-+\d.e]+){8}\s*\n\s*\d+\s", start):
        return read_agilent
    return None


def _bids_fields(path: Path) -> dict[str, Any]:
    """A JSON object, with its keys reduced to lower-case letters and digits."""
    return {_reduced(key): value for key, value in _json_object(path).items()}


def _reduced(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def _json_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path), strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a BIDS sidecar: it holds no JSON object.")
    return fields


def _read_bids(path: Path) -> Columns:
    fields = _bids_fields(path)
    columns: Columns = {}
    for key in _BIDS_SEQUENCE_KEYS:
        columns |= declared_sequence(f"{path} ({key})", fields.get(key.lower(), ""))
    for name, keys in _BIDS_KEYS.items():
        key = next((key for key in keys if fields.get(key.lower()) not in (None, "n/a", "")), "")
        if key:
            values = field_numbers(path, key, fields[key.lower()])
            columns[name] = Column(values, f"{path} ({key})", usual_unit=keys[key])
    if "averages" in columns and not columns["averages"].values.all():
        del columns["averages"]  # some scanners write 0 for "not recorded"
    return columns
