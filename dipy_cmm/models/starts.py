import numpy as np
from scipy.spatial.transform import Rotation
def random_starts(space, count, seed=0):
    rng = np.random.default_rng(seed)
    P=len(space.free)
    return np.c_[rng.uniform(0.02,0.98,(count,P)), Rotation.random(count, rng=rng).as_matrix().reshape(-1,9), np.zeros(count)]
def planned_starts(space):
    s=random_starts(space, 10)
    s[0]=np.r_[np.full(len(space.free),.5),np.eye(3).ravel(),0]
    return s
