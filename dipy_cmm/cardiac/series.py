"""Write a diffusion series quickly."""

import gzip
import shutil
import tempfile
from pathlib import Path

from numpy.typing import ArrayLike

from dipy_cmm._support.images import save_map


def save_series(path: Path, data: ArrayLike, affine: ArrayLike) -> None:
    """Write like `save_map`, but leave the contents of a .gz file uncompressed.

    Noisy floats shrink by only a tenth, and that takes longer than fitting them.
    """
    if path.suffix != ".gz":
        save_map(path, data, affine)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        plain = Path(scratch, path.stem)
        save_map(plain, data, affine)
        with plain.open("rb") as source, gzip.GzipFile(path, "wb", 0, mtime=0) as target:
            shutil.copyfileobj(source, target)
