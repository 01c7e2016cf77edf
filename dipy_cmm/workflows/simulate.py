"""The dipy_cmm_simulate command."""

from typing import Any

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.workflows.base import Flow


class SimulateFlow(Flow):
    @classmethod
    def get_short_name(cls) -> str:
        return "cmm_simulate"

    def run(
        self,
        phantom: str = "heart",
        shape: list[int] | None = None,
        voxel_size: list[float] | None = None,
        orientation: str = "RAS",
        tilt: float = 0.0,
        model: str | None = None,
        protocol: str | None = None,
        snr: float | None = None,
        seed: int = 0,
        n_jobs: int = -1,
        out_dir: str = "",
    ) -> None:
        """Simulate a scan of a left ventricle or a tumour, with its truth.

        Writes dwi.nii.gz, dwi.scheme, mask.nii.gz, and a map of each true parameter in truth/.

        Parameters
        ----------
        phantom : string, optional
            heart or tumour.
        shape : variable int, optional
            Voxels along the three axes. By default 48 48 27 for a heart, 64 64 1 for a tumour.
        voxel_size : variable float, optional
            One size or three, in mm. By default 0.1875 for a heart, 0.25 0.25 0.5 for a tumour.
        orientation : string, optional
            Where the three array axes run, such as LPS or SLA. A heart stays the same in world
            coordinates, with shape and voxel_size along world x, y and z.
        tilt : float, optional
            Degrees between a heart's long axis and world z.
        model : string, optional
            The true model. By default cylinder-pancake for a heart, and one for each of a
            tumour's four regions.
        protocol : string, optional
            heart, breast, or a scheme file. By default the phantom's own.
        snr : float, optional
            Of tissue at b=0 and the shortest echo time. By default 50 for a heart and 100 for a
            tumour; inf adds no noise.
        seed : int, optional
            Of the noise.
        n_jobs : int, optional
            Number of threads; -1 is every core.
        out_dir : string, optional
            Output folder.
        """
        from dipy_cmm import acquisition
        from dipy_cmm.simulation import grid, heart, tumour, ventricle
        from dipy_cmm.simulation.phantom import PHANTOM_FILES

        is_heart = choose("phantom", phantom, ("heart", "tumour", "tumor")) == "heart"
        given = {"model": model, "snr": snr, "tilt": tilt or None}
        options: dict[str, Any] = {k: v for k, v in given.items() if v is not None}
        if tilt and not is_heart:
            raise InputError("--tilt is for the heart phantom only.")
        if protocol is not None:
            papers = {"heart": acquisition.heart_protocol, "breast": acquisition.breast_protocol}
            built_in = papers.get(protocol.lower())
            options["gtab"] = built_in() if built_in else acquisition.read_scheme(protocol)
        size, affine = grid.oriented_grid(
            tuple(shape or (ventricle.HEART_SHAPE if is_heart else tumour.TUMOUR_SHAPE)),
            voxel_size or (ventricle.HEART_VOXEL if is_heart else tumour.TUMOUR_VOXEL),
            orientation,
            permute=is_heart,
        )
        simulate = heart.heart_phantom if is_heart else tumour.tumour_phantom
        with self.outputs(out_dir, PHANTOM_FILES) as folder:
            result = simulate(size, affine=affine, seed=seed, n_jobs=n_jobs, **options)
            result.write(folder)
        self.say(
            f"Simulated {' × '.join(map(str, result.data.shape))} values with σ = "
            f"{result.sigma:g}: {result.mask.sum():,} voxels of "
            f"{', '.join(dict.fromkeys(result.models.values()))}. Saved in {out_dir or '.'}"
        )
