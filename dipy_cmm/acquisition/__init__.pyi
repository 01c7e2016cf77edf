from .protocols import breast_protocol as breast_protocol
from .protocols import heart_protocol as heart_protocol
from .table import PGSETable as PGSETable
from .table import pgse_table as pgse_table
