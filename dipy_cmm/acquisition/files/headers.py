"""Recognise the quantities and units that a table's header names."""

import re
from collections.abc import Iterable

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import TextTable
from dipy_cmm.acquisition.files.columns import TIMES
from dipy_cmm.acquisition.files.sequences import TENSOR_NAMES
from dipy_cmm.acquisition.files.units import B_UNITS, STRENGTH_UNITS, TIME_UNITS, plain_unit

_COUNT = r"((n|no|nr|num|number)(of)?)?"
_TRAIN = r"(ogse|osc(illat(ion|ing))?|grad(ient)?|mod(ulation)?|cos(ine)?)"
# Column names, in lower case and with only their letters and digits.
_NAMES = {
    **{axis: rf"(g|u|dir|bvecs?|grad)?{axis}" for axis in "xyz"},
    "bvals": r"(eff(ective)?)?b(val(ue)?s?|factor|eff)?",
    "strength": r"g(rad(ient)?)?(strength|amp(litude)?)?|strength",
    "big_delta": r"(big|large)del(ta)?|deltabig|gsep|(diff)?(grad(ient)?|pulse)?sep(aration)?",
    "small_delta": r"(small|little)del(ta)?|deltasmall|gdur"
    r"|(diff)?(grad(ient)?|pulse)(dur(ation)?|length|width)",
    "delta": r"delta|δ",
    "echo_time": r"te|echotimes?(te)?",
    "averages": r"(n|num|numberof)?(averages|avgs?)|nex|nsa",
    "cycles": rf"{_COUNT}({_TRAIN}?(cyc(les?)?|periods?)(count|ogse)?|osc(illations)?)",
    "frequency": rf"{_TRAIN}?freq(uency)?(ogse)?|f(osc|ogse)|f(?=(in)?k?hz)|hz",
    "rise_time": r"(grad(ient)?)?t?(rise|ramp(up)?)(time|dur(ation)?)?",
    "plateau": r"tp(?=(in)?[mu]?s)|t?plateau|flattop",
    "mixing_time": r"(t|tau|τ)m|t?mix(ing)?(time|period)?|storagetime",
    "b_delta": r"bdelta|bshape",
    "unknown_shape": r"unknownshape",
    **TENSOR_NAMES,
}
_UNITS: dict[str, Iterable[str]] = {
    "bvals": B_UNITS,
    "strength": STRENGTH_UNITS,
    "frequency": ("Hz", "kHz"),
    **dict.fromkeys(TENSOR_NAMES, B_UNITS),
    **dict.fromkeys((*TIMES, "delta"), TIME_UNITS),
}
# How people spell the units out.
_SPELLINGS = {
    "s": r"s(ec(ond)?s?)?",
    "ms": r"(m|milli)s(ec(ond)?s?)?",
    "us": r"(u|micro)s(ec(ond)?s?)?",
    "s/mm2": r"s(ec)?(per)?mm2|mm2s",
    "ms/um2": r"ms(ec)?(per)?um2|um2ms",
    "s/m2": r"s(ec)?(per)?m2",
    "Hz": r"hz|hertz|1s|s1",
    "T/m": r"t(per)?m1?",
    "mT/m": r"mt(per)?m1?",
    "G/cm": r"g(auss)?(per)?cm1?",
}


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", plain_unit(text).lower())


def column_name(label: str) -> tuple[str | None, str | None]:
    """The quantity and the unit in a label such as "Delta (ms)" or "b_ms_um2"."""
    letters = _letters(label)
    for name, pattern in _NAMES.items():
        for unit in (None, *_UNITS.get(name, ())):
            spelling = f"(in)?({_SPELLINGS.get(unit, _letters(unit))})" if unit else ""
            if re.fullmatch(f"({pattern}){spelling}", letters):
                return name, unit
    return None, None


def named_columns(table: TextTable) -> tuple[dict[str, tuple[int, str | None]], list[str]]:
    """Each known quantity's column and stated unit, and the other columns' labels.

    Both are empty unless a header names b or G.
    """
    for position, header in reversed(list(enumerate(table.headers))):
        labels = _labels(header)
        names = [name for name, _ in labels]
        # A comment such as "directions and b values" has a word for each column too.
        known = len(set(names) - {None})
        is_header = known >= 3 or 2 * known >= len(names) + (table.shape[0] == 1)
        if not is_header or not {"bvals", "strength"} & set(names):
            continue
        for row in table.headers[position + 1 : position + 2]:  # a row of units
            labels = [
                (name, unit or column_name(label + below)[1])
                for (name, unit), label, below in zip(labels, header, row, strict=True)
            ]
        deltas = [index for index, name in enumerate(names) if name == "delta"]
        for index, name in zip(deltas, _delta_names(table, header, names, deltas), strict=False):
            names[index] = name
        for name in filter(None, names):
            if names.count(name) > 1 or name == "delta":
                raise InputError(f"{table.path}: more than one column could hold {name}.")
        named = {name: (index, labels[index][1]) for index, name in enumerate(names) if name}
        if len(named.keys() & set("xyz")) in (1, 2):
            raise InputError(f"{table.path}: the header must name all of x, y and z, or none.")
        if "x" not in named and table.shape[1] > 3 and names[:3] == [None] * 3:
            named |= {axis: (index, None) for index, axis in enumerate("xyz")}
        used = {index for index, _ in named.values()}
        return named, [repr(label[:40]) for i, label in enumerate(header) if i not in used]
    return {}, []


def _labels(header: list[str]) -> list[tuple[str | None, str | None]]:
    """Past the exact names, one with a remark in brackets, as "TE (nominal)", fills a gap."""
    labels = [column_name(label) for label in header]
    for index, label in enumerate(header):
        name = column_name(re.split(r"[(\[]", label)[0])[0]
        taken = [other for other, _ in labels].count(name)
        if name and not labels[index][0] and taken < 1 + (name == "delta"):
            labels[index] = name, None
    return labels


def _delta_names(
    table: TextTable, header: list[str], names: list[str | None], deltas: list[int]
) -> list[str]:
    """Which of the columns called "delta" is δ and which Δ."""
    free = [name for name in ("small_delta", "big_delta") if name not in names]
    if len(free) < 2:
        return free
    capital = [header[index].lstrip("([|")[0].isupper() for index in deltas]
    if len(deltas) == 2 and capital[0] == capital[1]:  # a spreadsheet has changed their case
        first, second = table.numbers(deltas).max(axis=0)
        capital = [first > second, first <= second]
    return [free[int(is_capital)] for is_capital in capital]
