"""What was found of a scan's noise, and the model options that follow from it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.models.options import Options


@dataclass(frozen=True)
class NoiseEstimate:
    """What `measure_noise` found.

    Attributes
    ----------
    kind : {"raw", "processed", "real", "unknown"}
        Processed magnitudes were averaged, filtered or denoised. Real-valued data has no floor.
    notes : list of str
        What was measured, or what is assumed and why.
    floor : float or None
        The σ of one raw acquisition, in the average volume and voxel.
    spread : float or None
        The same from the standard deviation. Filters and unstated averages make it less.
    volume_sigma : (N,) ndarray or None
        Each volume's noise over the average, if that varies beyond what `averages` explains.
    n_voxels : int
        How many voxels were measured.
    volume_floor : (N,) ndarray or None
        Each volume's floor over `floor`, if it does not follow the volume's noise.
    voxel_sigma : (...) ndarray or None
        Each voxel's noise over the average, if that varies across the image.
    pooled : bool
        Whether the fit is given the spread. Otherwise it estimates that in each voxel.
    assumed : bool
        Whether the data leaves the height of its floor open.
    denoised : bool
        Whether a denoiser or a wide filter left residuals that understate a fit's errors.
    from_air : bool
        Whether it was measured in the background, and not in the tissue.
    lost_detail : (...) ndarray or None
        The error that smoothing adds to each voxel's signal. The fit's σ includes it.
    """

    kind: str
    notes: list[str] = field(default_factory=list)
    floor: float | None = None
    spread: float | None = None
    volume_sigma: NDArray | None = None
    n_voxels: int = 0
    volume_floor: NDArray | None = None
    voxel_sigma: NDArray | None = None
    pooled: bool = False
    assumed: bool = False
    denoised: bool = False
    from_air: bool = False
    lost_detail: NDArray | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for a model, as in ``get_model(name, gtab, **estimate.options)``."""
        options: dict[str, Any] = {"volume_sigma": self.volume_sigma}
        if self.pooled:
            options["sigma"] = self._in_voxels(self.floor if self.kind == "raw" else self.spread)
            if self.lost_detail is not None:
                options["sigma"] = np.hypot(options["sigma"], self.lost_detail)
        if self.kind == "processed" or (self.kind == "raw" and not (self.pooled or self.assumed)):
            options["noise_floor"] = self._in_voxels(self.floor)
            options["volume_floor"] = self.volume_floor
        elif self.kind == "real":
            options["noise"] = "gaussian"
        return {name: value for name, value in options.items() if value is not None}

    def of_volumes(self, rows: NDArray) -> "NoiseEstimate":
        """The estimate for ``data[..., rows]``."""
        if self.volume_sigma is None and self.volume_floor is None:
            return self
        noise = None if self.volume_sigma is None else self.volume_sigma[rows]
        # σ is that of the average volume, which the choice changes.
        scale = 1.0 if noise is None else float(noise.mean())
        return replace(
            self,
            floor=self.floor and self.floor * scale,
            spread=self.spread and self.spread * scale,
            volume_sigma=None if noise is None else noise / scale,
            volume_floor=None if self.volume_floor is None else self.volume_floor[rows] / scale,
        )

    def volume_floors(self, gtab: PGSETable) -> NDArray:
        """The σ that sets each volume's floor in the average voxel, or 0 if there is none."""
        relative = self.volume_floor
        if relative is None:
            relative = 1 / Options(volume_sigma=self.volume_sigma).precision(gtab)
        return (self.floor or 0.0) * relative

    def _in_voxels(self, level: Any) -> Any:
        return level if self.voxel_sigma is None else level * self.voxel_sigma
