from .protocols import breast_protocol as breast_protocol
from .protocols import heart_protocol as heart_protocol
from .reading import read_scheme as read_scheme
from .table import PGSETable as PGSETable
from .table import pgse_table as pgse_table
from .writing import FSL_EXTENSIONS as FSL_EXTENSIONS
from .writing import write_fsl as write_fsl
from .writing import write_scheme as write_scheme
