"""The dipy_cmm_simulate_synchrotron command."""

from dipy_cmm.workflows.base import Flow


class SimulateSynchrotronFlow(Flow):
    @classmethod
    def get_short_name(cls) -> str:
        return "cmm_simulate_synchrotron"

    def run(
        self,
        size: int = 256,
        mri_voxel_size: float = 26.4,
        rotation: float = 40.0,
        shift: float = 5.0,
        snr: float = 50.0,
        seed: int = 0,
        n_jobs: int = -1,
        out_dir: str = "",
    ) -> None:
        """Simulate X-ray projections and diffusion MRI of one miniature heart.

        Writes projections.nxs, labels.nii.gz, cells.nii.gz, dwi.nii.gz, dwi.scheme, mask.nii.gz,
        and the true maps and pose in truth/.

        Parameters
        ----------
        size : int, optional
            Detector columns of 1.1 µm, from 160 to 640.
        mri_voxel_size : float, optional
            In µm: from an eighth to a 24th of the detector's width.
        rotation : float, optional
            Degrees by which the MRI is turned, about a random axis.
        shift : float, optional
            MRI voxels by which it is moved, in a random direction.
        snr : float, optional
            Of the MRI at b=0 and the shortest echo time.
        seed : int, optional
            Of the pose and all noise.
        n_jobs : int, optional
            Number of threads; -1 is every core.
        out_dir : string, optional
            Output folder.
        """
        from dipy_cmm._support.errors import import_extra
        from dipy_cmm.simulation.synchrotron import SYNCHROTRON_FILES, synchrotron_phantom

        import_extra("h5py", "imaging")  # before the long work
        with self.outputs(out_dir, SYNCHROTRON_FILES) as folder:
            phantom = synchrotron_phantom(
                size,
                mri_voxel_size=mri_voxel_size,
                rotation=rotation,
                shift=shift,
                snr=snr,
                seed=seed,
                n_jobs=n_jobs,
            )
            phantom.write(folder)
        self.say(
            f"Simulated {len(phantom.xray.angles)} projections, and {phantom.mri.mask.sum():,} "
            f"MRI voxels of {mri_voxel_size:g} µm. Saved in {out_dir or '.'}"
        )
