"""The JSON records that stand beside a stack and a registration."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import read_text

FORMAT_VERSION = 1


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Write fields, which may hold arrays and paths. NaN, which JSON lacks, becomes null."""
    text = json.dumps(
        {"format_version": FORMAT_VERSION, **fields},
        default=lambda value: str(value) if isinstance(value, Path) else value.tolist(),
    )
    plain = json.loads(text, parse_constant=lambda _: None)
    path.write_text(json.dumps(plain, indent=1) + "\n", encoding="utf-8")


@contextmanager
def reading_record(path: Path, command: str) -> Iterator[dict[str, Any]]:
    """Yield the fields that `command` wrote. One that the block misses gives an InputError."""
    if not path.is_file():
        raise InputError(f"{path.parent} holds no {path.name}. Give a folder that {command} wrote.")
    try:
        fields = json.loads(read_text(path))
        version = fields.pop("format_version")
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, but only {FORMAT_VERSION} can be read.")
        yield fields
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error
