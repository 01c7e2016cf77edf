"""The commands that lead from X-ray projections to a comparison with an MRI fit."""

from dipy_cmm.workflows.synchrotron.compare import CompareFlow
from dipy_cmm.workflows.synchrotron.fractions import FractionsFlow
from dipy_cmm.workflows.synchrotron.reconstruct import ReconstructFlow
from dipy_cmm.workflows.synchrotron.simulate import SimulateSynchrotronFlow
from dipy_cmm.workflows.synchrotron.tensors import RegisterTensorsFlow, StructureTensorFlow

__all__ = [
    "CompareFlow",
    "FractionsFlow",
    "ReconstructFlow",
    "RegisterTensorsFlow",
    "SimulateSynchrotronFlow",
    "StructureTensorFlow",
]
