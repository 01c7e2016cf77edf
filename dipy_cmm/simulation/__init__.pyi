from .heart import heart_phantom as heart_phantom
from .noise import add_rician_noise as add_rician_noise
from .phantom import Phantom as Phantom
from .tumour import tumour_phantom as tumour_phantom
from .ventricle import VentricleAnatomy as VentricleAnatomy
from .ventricle import ventricle_anatomy as ventricle_anatomy
