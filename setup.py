"""Build each Cython source once for every instruction set of the target machine.

A source ``pkg/name.pyx`` becomes the modules ``pkg._name_<instruction set>``, and
``dipy_cmm._support.simd`` picks among them at run time.
"""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WINDOWS = os.name == "nt"
# For AddressSanitizer runs: DIPY_CMM_DEBUG=1 turns the bounds checks on.
DEBUG = bool(os.environ.get("DIPY_CMM_DEBUG"))

if WINDOWS:
    COMMON_FLAGS = ["/O2"]
    X86_FLAGS = {"avx2": ["/arch:AVX2"], "avx512": ["/arch:AVX512"]}
else:
    # Enough for sums to vectorise. -ffast-math would break NaN checks too.
    COMMON_FLAGS = [
        *("-O3", "-fno-math-errno", "-fassociative-math", "-fno-signed-zeros"),
        *("-fno-trapping-math", "-fno-wrapv", "-g" if DEBUG else "-g0"),
    ]
    X86_FLAGS = {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"],
    }


def instruction_sets():
    target = os.environ.get("ARCHFLAGS") or sysconfig.get_platform()
    x86_only = target.endswith(("x86_64", "amd64")) and "arm64" not in target
    return {"baseline": [], **(X86_FLAGS if x86_only else {})}


def variant(source, instruction_set, flags):
    """Cython names a module after its file, so each variant gets a one-line file."""
    name = f"_{source.stem}_{instruction_set}"
    stub = Path("build", "variants", f"{name}.pyx")
    stub.parent.mkdir(parents=True, exist_ok=True)
    text = f'include "{source.as_posix()}"\n'
    if not stub.exists() or stub.read_text() != text:
        stub.write_text(text)
    module = ".".join([*source.parent.parts, name])
    return Extension(module, [stub.as_posix()], extra_compile_args=COMMON_FLAGS + flags)


class ParallelBuild(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()


extensions = [
    variant(source, instruction_set, flags)
    for source in sorted(Path("dipy_cmm").rglob("*.pyx"))
    for instruction_set, flags in instruction_sets().items()
]
directives = {
    "language_level": 3,
    "boundscheck": DEBUG,
    "initializedcheck": DEBUG,
    "wraparound": False,
    "cdivision": True,
}
setup(
    ext_modules=cythonize(extensions, include_path=["."], compiler_directives=directives),
    cmdclass={"build_ext": ParallelBuild},
)
