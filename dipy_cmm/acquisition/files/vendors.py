"""Bruker ``method`` and Agilent ``procpar`` files.

Only numbers leave this module. The files also hold user names and paths, so not even a
parser's error message is passed on.
"""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import MAX_TEXT_CELLS, read_text
from dipy_cmm.acquisition.files.columns import (
    Column,
    Columns,
    field_numbers,
)
from dipy_cmm.acquisition.files.sequence_names import declared_sequence
from dipy_cmm.acquisition.files.sequences import trusted_matrices
from dipy_cmm.acquisition.table import MAX_MEASUREMENTS
from dipy_cmm.geometry.frames import unit

_BRUKER_KEYS = {
    "small_delta": "PVM_DwGradDur",
    "big_delta": "PVM_DwGradSep",
    "bvals": "PVM_DwEffBval",
    "averages": "PVM_NAverages",
    "repetitions": "PVM_NRepetitions",
    "echoes": "PVM_NEchoImages",
    "movie_frames": "PVM_NMovieFrames",
}
_AGILENT_KEYS = {
    "small_delta": "tdelta",
    "big_delta": "tDELTA",
    "echo_time": "te",
    "bvals": "bvalue",
    "averages": "nt",
    "repetitions": "images",
    "echoes": "ne",
}


def read_bruker(path: Path) -> Columns:
    """The timing, weighting and counts in a ParaVision ``method`` file."""
    records = _jcamp_records(path)
    # Where both exist, PVM_EchoTime belongs to the EPI read-out.
    keys = _BRUKER_KEYS | {"echo_time": "EchoTime" if "EchoTime" in records else "PVM_EchoTime"}
    wanted = records.keys() & {*keys.values(), "PVM_DwGradVec", "PVM_DwBMat"}
    fields = {key: _jcamp_values(path, key, records[key]) for key in wanted}
    columns = _vendor_columns(path, fields, keys, "ms")
    for key in ("Method", "PVM_DiffPrepMode", "PVM_DwDgSwitch"):
        columns |= declared_sequence(f"{path} ({key})", records.get(key, ""))
    if "PVM_DwGradVec" in fields:
        vectors = field_numbers(path, "PVM_DwGradVec", fields["PVM_DwGradVec"])
        vectors = vectors[: len(vectors) // 3 * 3].reshape(-1, 3)
        if len(fields.get("PVM_DwBMat", [])) == 9 * len(vectors):
            matrices = field_numbers(path, "PVM_DwBMat", fields["PVM_DwBMat"]).reshape(-1, 3, 3)
            vectors = _with_imaging_axes(vectors, matrices)
            if trusted_matrices(matrices, columns.get("bvals"), vectors):
                columns["btens"] = Column(matrices, f"{path} (PVM_DwBMat)")
        columns["bvecs"] = Column(unit(vectors), f"{path} (PVM_DwGradVec)", unit="vendor")
    return columns


def _jcamp_records(path: Path) -> dict[str, str]:
    """Each parameter's text. A line end separates values, whether or not a blank precedes it."""
    text = re.sub(r"\$\$.*", "", read_text(path))
    records = [record.partition("=") for record in re.split(r"(?m)^[ \t]*##\$?", text)[1:]]
    if not all(equals for _, equals, _ in records):
        raise InputError(f"{path} is damaged: it cannot be parsed as a Bruker file.")
    return {key.strip(): value for key, _, value in records}


def _jcamp_values(path: Path, key: str, record: str) -> list[str]:
    """The values after an array's shape, with runs such as ``@15*(0)`` written out."""
    shape = re.match(r"\s*\(([\d\s,]+)\)", record)
    values: list[str] = []
    for run, repeated, single in re.findall(
        r"@(\d{1,9})\s*\*\s*\(\s*([^\s)]+)\s*\)|(\S+)", record[shape.end() if shape else 0 :]
    ):
        if len(values) + int(run or 1) > MAX_TEXT_CELLS:
            raise InputError(f"{path}: {key} has over {MAX_TEXT_CELLS:,} values, the limit.")
        values += [repeated] * int(run) if run else [single]
    if shape and len(values) != math.prod(map(int, re.findall(r"\d{1,9}", shape[1]))):
        raise InputError(f"{path} is damaged: {key} does not have as many values as it declares.")
    return values


def read_agilent(path: Path) -> Columns:
    """The timing, weighting and counts in a VnmrJ ``procpar`` file."""
    fields = _procpar_fields(path)
    fields |= _arrayed(path, fields)
    columns = _vendor_columns(path, fields, _AGILENT_KEYS, "s")
    for key in ("seqfil", "diffpat"):
        columns |= declared_sequence(f"{path} ({key})", fields.get(key, ""))
    axes = [field_numbers(path, k, fields[k]) for k in ("dro", "dpe", "dsl") if k in fields]
    if len(axes) == 3 and len(set(map(len, axes)) - {1}) <= 1:
        vectors = np.column_stack(np.broadcast_arrays(*axes))
        keys = [f"bval{pair}" for pair in ("rr", "rp", "rs", "rp", "pp", "sp", "rs", "sp", "ss")]
        if all(len(fields.get(key, [])) == len(vectors) for key in keys):
            elements = np.column_stack([field_numbers(path, key, fields[key]) for key in keys])
            matrices = elements.reshape(-1, 3, 3)
            vectors = _with_imaging_axes(vectors, matrices)
            if trusted_matrices(matrices, columns.get("bvals"), vectors):
                columns["btens"] = Column(matrices, f"{path} (bvalrr and the like)")
        columns["bvecs"] = Column(unit(vectors), f"{path} (dro, dpe, dsl)", unit="vendor")
    if len(fields.get("image", [])) > 1:  # the EPI's phase references yield no volume
        imaged = field_numbers(path, "image", fields["image"]) == 1
        for name, column in columns.items():
            if len(column) == len(imaged) and imaged.any():
                columns[name] = replace(column, values=column.values[imaged])
    return columns


def _procpar_fields(path: Path) -> dict[str, Any]:
    from nmrglue.fileio.varian import get_parameter  # slow to import

    # Its read_procpar stops at blank lines and at bytes that are not UTF-8.
    lines = [line.strip() for line in read_text(path).split("\n")]
    text = "".join(f"{line}\n" for line in lines if line).encode()
    stream, fields = io.BytesIO(text), {}
    try:
        while stream.tell() < len(text):
            entry = get_parameter(stream)
            fields[entry["name"]] = entry["values"]
    except (IndexError, ValueError):
        raise InputError(f"{path} is damaged: it cannot be parsed as an Agilent file.") from None
    return fields


def _arrayed(path: Path, fields: Mapping[str, Any]) -> dict[str, list[str]]:
    """The parameters that `array` names, with one value for each acquisition.

    Those in brackets vary together. The rest are nested, and the last varies fastest.
    """
    loops = re.findall(r"\([^)]*\)|\w+", "".join(fields.get("array", [])))
    groups = [[name for name in re.findall(r"\w+", loop) if name in fields] for loop in loops]
    groups = [group for group in groups if group]
    sizes = [len(fields[group[0]]) for group in groups]
    if len(groups) < 2:
        return {}
    if math.prod(sizes) > MAX_MEASUREMENTS:
        raise InputError(f"{path} arrays over {MAX_MEASUREMENTS:,} measurements, the limit.")
    return {
        name: [fields[name][step] for step in steps.ravel()]
        for group, size, steps in zip(groups, sizes, np.indices(sizes), strict=True)
        for name in group
        if len(fields[name]) == size
    }


def _vendor_columns(
    path: Path, fields: Mapping[str, Any], keys: Mapping[str, str], time_unit: str
) -> Columns:
    units = {"bvals": "s/mm2"} | dict.fromkeys(("small_delta", "big_delta", "echo_time"), time_unit)
    return {
        name: Column(
            field_numbers(path, key, fields.get(key)), f"{path} ({key})", unit=units.get(name)
        )
        for name, key in keys.items()
        if key in fields or name.endswith("delta")
    }


def _with_imaging_axes(vectors: NDArray, matrices: NDArray) -> NDArray:
    """The imaging gradients weight the "unweighted" volumes too, along the b-matrix's axis."""
    idle = ~vectors.any(axis=1, keepdims=True) & (abs(matrices).sum(axis=(1, 2)) > 0)[:, None]
    return np.where(idle, np.linalg.eigh(matrices)[1][..., -1], vectors)
