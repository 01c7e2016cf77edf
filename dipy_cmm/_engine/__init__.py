"""The Cython fitting engine. Only `models` and `inference` use it.

``_engine.single`` and ``_engine.double`` are its two precisions, as built for this processor.
"""

from types import ModuleType

from dipy_cmm._support.simd import load_build


def __getattr__(name: str) -> ModuleType:
    if name not in ("single", "double"):
        raise AttributeError(name)
    return load_build(f"{__name__}.{name}")
