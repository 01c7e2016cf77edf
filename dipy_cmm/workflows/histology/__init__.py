"""The commands that stack sections, register them to MRI, and compare repeat scans."""

from dipy_cmm.workflows.histology.carry import CarryFlow
from dipy_cmm.workflows.histology.register import RegisterHistologyFlow
from dipy_cmm.workflows.histology.repeat import RepeatFlow
from dipy_cmm.workflows.histology.show import ShowHistologyFlow
from dipy_cmm.workflows.histology.stack import StackFlow

__all__ = ["CarryFlow", "RegisterHistologyFlow", "RepeatFlow", "ShowHistologyFlow", "StackFlow"]
