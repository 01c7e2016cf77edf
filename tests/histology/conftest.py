import numpy as np
import pytest

from dipy_cmm.simulation import histology_phantom
from dipy_cmm.workflows.histology import RegisterHistologyFlow, StackFlow


@pytest.fixture(scope="session")
def block():
    return histology_phantom(sections=16, size=220, seed=1)


@pytest.fixture(scope="session")
def project(block, tmp_path_factory):
    """A folder with the phantom, its stack and its registration."""
    folder = tmp_path_factory.mktemp("histology")
    block.save(folder)
    StackFlow().run(
        [folder / "sections"], block.pixel_size, block.spacing, out_dir=folder / "stack"
    )
    RegisterHistologyFlow().run(
        folder / "stack", folder / "t2.nii.gz", [folder / "landmarks.csv"], out_dir=folder / "reg"
    )
    return folder


@pytest.fixture(scope="session")
def tissue_pixels(block):
    def pixels(section):
        points = np.random.default_rng(section).uniform(0, block.size, (600, 2))
        return points[np.isfinite(block.cell_fraction(block.to_block(section, points)))]

    return pixels
