from . import double as double
from . import single as single
