"""A self-contained HTML page, built from sections of text, tables and figures."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

_ENCODING = {"png": {"compress_level": 3}, "jpeg": {"quality": 85, "subsampling": 0}}


@dataclass(frozen=True)
class Table:
    """Cells are shown as text, floats to four significant digits."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Picture:
    """A figure. Make it with ``matplotlib.figure.Figure``: pyplot is slow and keeps state."""

    figure: Figure
    caption: str
    # As PNG, a hundred sections would make a page of over 100 MB.
    photograph: bool = False

    def data_url(self) -> str:
        kind, image = "jpeg" if self.photograph else "png", io.BytesIO()
        self.figure.savefig(image, format=kind, pil_kwargs=dict(_ENCODING[kind]))
        return f"data:image/{kind};base64," + base64.b64encode(image.getvalue()).decode()


@dataclass(frozen=True)
class Alert:
    """A paragraph that needs the reader's attention."""

    text: str


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it. A plain string is a paragraph."""

    title: str
    blocks: Sequence[str | Alert | Table | Picture]


def write_page(path: str | Path, title: str, sections: Sequence[Section]) -> None:
    """Write a page that needs no network. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dipy_cmm.report"), autoescape=True
    )
    page = environment.get_template("page.html").stream(title=title, sections=sections)
    page.dump(str(path), encoding="utf-8")
