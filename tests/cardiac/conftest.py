import pytest

from dipy_cmm.simulation import heart_phantom, ventricle_anatomy


@pytest.fixture(scope="package")
def upright():
    return ventricle_anatomy()


@pytest.fixture(scope="package")
def phantom():
    """A tilted heart, smaller than the paper's so that fits are quick."""
    return heart_phantom((32, 32, 18), tilt=30)
