"""What a model may add to the papers' equations: exact walls, exchange and separate relaxation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.models.compartments import Compartment, Values
from dipy_cmm.models.parameters import T2, Derived, Kind, Parameter

EXCHANGE_RATE = Parameter(
    "exchange_rate",
    "1/s",
    "exchange rate across the wall",
    (0.0, 200.0),
    warp=25.0,
    start=0.25,
    kind=Kind.EXCHANGE_RATE,
)
R2_DIFFERENCE = Parameter(
    "r2_difference",
    "1/s",
    "1/T2 less that of",
    (-60.0, 60.0),
    (-np.inf, np.inf),
    kind=Kind.RELAXATION_DIFFERENCE,
)
# With a shorter T2 a compartment is gone by the first echo, and any fraction of it fits.
_OWN_T2 = replace(T2, bounds=(0.01, T2.bounds[1]))
# A sealed cell is given this rate, in 1/s, so that its residence time stays finite.
_SLOWEST_EXCHANGE = 1e-4


@dataclass(frozen=True)
class Extensions:
    """The equations that a model's options select.

    Attributes
    ----------
    exact : bool
        Whether walls are exact, as opposed to following the Gaussian phase approximation.
    exchange : bool
    separate : bool
        Whether each compartment relaxes at its own rate.
    fits_t2 : bool
        Whether the signal includes the decay from TE = 0, which otherwise the baselines absorb.
    """

    exact: bool = False
    exchange: bool = False
    separate: bool = False
    fits_t2: bool = False

    def kernels(self, compartments: Mapping[str, Compartment]) -> dict[str, str]:
        """Each role's kernel. Raises for a compartment that cannot be extended so."""
        kernels = {role: compartment.kernel for role, compartment in compartments.items()}
        cell = exchanging_roles(compartments)[0] if self.exchange else None
        for role, compartment in compartments.items():
            if role == cell:
                kernels[role] = compartment.leaky_kernel
            elif self.exact and compartment.restricted:
                if not compartment.exact_kernel:
                    raise InputError(
                        f"{type(compartment).__name__} has no exact wall. "
                        'restriction="exact" and exchange are for Sphere and Cylinder, and the '
                        "first also for SphereGDR and CylinderGDR."
                    )
                kernels[role] = compartment.exact_kernel
        return kernels

    def require(self, gtab: PGSETable, *, restricted: bool) -> None:
        """Raise for an acquisition that these equations do not cover."""
        if self.separate and gtab.echo_time is None:
            raise InputError(
                'relaxation="separate" needs echo times. Give echo_time (--echo_time).'
            )
        if self.exact and restricted and any(waveform.turns for waveform in gtab.shapes[0]):
            raise InputError(
                'restriction="exact" and exchange need gradients that keep to one axis, but a '
                "waveform of this acquisition turns. The default restriction takes any."
            )
        if self.exchange and self.separate and gtab.filled("mixing_time").any():
            raise InputError(
                'exchange with relaxation="separate" is not supported for stimulated echoes, in '
                "whose mixing time water crosses the wall but T2 does not act. Use one of the two."
            )

    def parameters(self, compartments: Mapping[str, Compartment]) -> dict[str, Parameter]:
        """Those that are added to the compartments' own, under their full names."""
        self.kernels(compartments)
        added = [EXCHANGE_RATE] if self.exchange else []
        if self.separate and self.fits_t2 and len(compartments) > 1:
            added += [
                replace(_OWN_T2, name=f"{role}_{T2.name}", role=role) for role in compartments
            ]
        elif self.fits_t2:
            added.append(T2)
        elif self.separate:
            reference = (_pools(compartments) or list(compartments))[-1]
            added += [
                replace(
                    R2_DIFFERENCE,
                    name=f"{role}_{R2_DIFFERENCE.name}",
                    description=f"{R2_DIFFERENCE.description} {reference}",
                    role=role,
                )
                for role in compartments
                if role != reference
            ]
        return {parameter.name: parameter for parameter in added}


def choose_parameter(given: str, valid: Collection[str]) -> str:
    """The valid name that `given` means. For an extension's, the error names the option."""
    name = str(given).lower()
    if name not in {known.lower() for known in valid}:
        separate = 'relaxation="separate" (--relaxation separate)'
        if name == EXCHANGE_RATE.name:
            raise InputError(f"{name} needs exchange=True (--exchange).")
        for parameter, baseline in ((T2, "and"), (R2_DIFFERENCE, "without")):
            ending = f"_{parameter.name}"
            if name.endswith(ending) and not any(known.endswith(ending) for known in valid):
                raise InputError(f'{name} needs {separate}, {baseline} baseline="t2".')
    return choose("parameter", given, valid)


def _pools(compartments: Mapping[str, Compartment]) -> list[str]:
    """The roles that could be the space around the cells. One called ec is taken to be."""
    pools = [r for r, c in compartments.items() if c.gaussian and c.parameters and not c.thin]
    return ["ec"] if "ec" in pools else pools


def exchanging_roles(compartments: Mapping[str, Compartment]) -> tuple[str, str]:
    """The cell, and the pool outside it. Raises unless there is one of each."""
    cells = [role for role, compartment in compartments.items() if compartment.leaky_kernel]
    pools = _pools(compartments)
    if len(cells) == len(pools) == 1:
        return cells[0], pools[0]
    names = " and ".join(type(compartment).__name__ for compartment in compartments.values())
    advice = " Give the role ec to the pool around the cells." * (len(pools) > len(cells) == 1)
    raise InputError(
        f"Exchange is not supported for {names}. It needs one Sphere or Cylinder, and one Ball, "
        f"Zeppelin, Pancake or Tensor around it.{advice}"
    )


def exchange_quantities(cell: Compartment) -> tuple[Derived, ...]:
    """What follows from the rate of exchange and the cell's own parameters."""
    dimension = cell.dimension

    def permeability(values: Values) -> NDArray:
        return values[EXCHANGE_RATE.name] * values["radius"] / dimension

    def residence_time(values: Values) -> NDArray:
        # The mean time of first exit: that at the wall, and that of diffusing to it.
        at_wall = 1 / np.maximum(values[EXCHANGE_RATE.name], _SLOWEST_EXCHANGE)
        diffusivity = np.maximum(values["diffusivity"] * 1e6, 1e-9)
        return at_wall + values["radius"] ** 2 / (dimension * (dimension + 2) * diffusivity)

    return (
        Derived("permeability", "µm/s", "of the cell's wall", permeability, Kind.PERMEABILITY),
        Derived(
            "residence_time",
            "s",
            "mean time that water stays in a cell",
            residence_time,
            Kind.RESIDENCE_TIME,
        ),
    )
