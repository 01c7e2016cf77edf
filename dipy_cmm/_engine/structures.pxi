# The data that the engine works on. `workspace.pxi` fills it from Python.

cdef enum:
    MAX_COMPARTMENTS = 5
    MAX_SLOTS = 28
    MAX_UNKNOWNS = 36
    MAX_INPUTS = 4
    MAX_CEILINGS = 2
    NOISE_TERMS = NOISE_DEGREE + 1

# A kernel's output columns: the signal, its derivatives by c2² and c3² (at the expense of c1²),
# then by each of its inputs.
cdef enum:
    SIGNAL = 0
    BY_SQUARE2 = 1
    BY_SQUARE3 = 2
    BY_INPUT = 3
    KERNEL_COLUMNS = BY_INPUT + MAX_INPUTS

# These four follow the enumerations in layout.py.
cdef enum:
    TENSOR, CYLINDER, SPHERE, GAMMA_CYLINDER, GAMMA_SPHERE, BINGHAM_CYLINDER, ASTROSTICKS

cdef enum:
    INTERVAL, FRACTION, TORTUOUS

cdef enum:
    GAUSSIAN, RICIAN, RICIAN_MEAN

cdef enum:
    FITTED_BASELINES, MEASURED_BASELINES, DIVIDED_BASELINES


cdef struct Scheme:
    # Measurements sorted by baseline group, then timing. Each group is padded to whole lanes.
    int size
    int n_groups
    int n_runs
    const int* source  # row in the data, or -1 for padding
    const int* group_start
    const int* run_start  # a run is a stretch with one timing
    const int* run_table
    const double* run_log_delta
    const double* tables[2]  # of the GPD, for cylinders and spheres
    real* b
    real* direction[3]
    real* echo_time
    real* precision  # σ over this measurement's noise
    real* is_reference


cdef struct Slot:
    # One physical value. See slots.pxi.
    int rule
    int unknown  # its coordinate in Point.position, or -1
    int other[MAX_CEILINGS]  # its ceilings or, if tortuous, a diffusivity and a fraction
    double warp


cdef struct Model:
    int n_compartments
    int n_slots
    int n_free
    int n_turns
    int t2_slot
    int turn_axis[3]
    int axis_matters[3]
    int kernel[MAX_COMPARTMENTS]
    int inputs[MAX_COMPARTMENTS][MAX_INPUTS]
    int fraction[MAX_COMPARTMENTS]
    int oriented[MAX_COMPARTMENTS]
    Slot slots[MAX_SLOTS]


cdef struct Noise:
    int likelihood
    bint sigma_free
    double unit  # of σ, the floor and the baselines, in the data's units
    double floor
    double scale  # of z or μ²/σ² in the argument of the three polynomials
    real bessel[NOISE_TERMS]
    real mean[NOISE_TERMS]
    real information[NOISE_TERMS]


cdef struct Point:
    double position[MAX_SLOTS]  # each in [0, 1]
    double frame[3][3]  # frame[i] is axis i
    double sigma
    double cost  # negative log-likelihood, but for a constant
    double* baselines


cdef struct Quadratic:
    # The cost near a point. Unknowns: positions, turns, then ln σ if it is solved for.
    # The baselines, as relative changes, have been eliminated.
    int size
    double matrix[MAX_UNKNOWNS][MAX_UNKNOWNS]  # column `size` is the gradient
    double baseline_decrease  # what the baselines alone would gain
    double* coupling  # per group: a row of its products with the unknowns and the residual
    double* stiffness  # per group: its own curvature, or 0 if it is held


cdef struct Voxel:
    Scheme scheme
    Model model
    Noise noise
    int baseline_rule
    int n_samples
    const double* lower
    const double* upper
    double first_baseline[2]  # its bounds
    double value[MAX_SLOTS]
    double slope[MAX_SLOTS][MAX_SLOTS]  # of each value by each position
    double chi_square  # Σ residual²/σ², or its Rician counterpart
    Quadratic local
    Point trial
    const Point* last_evaluated  # the point that the columns and values describe
    int stride  # between neighbouring columns of one block
    real* data  # times the weight
    real* weight  # 0 for a sample that is left out
    real* used
    real* cosine[3]
    real* square[3]
    real* outputs  # KERNEL_COLUMNS for each compartment
    real* scratch  # four columns
    real* level  # weight × S0 × T2 decay
    real* expected  # level × mixed signal
    real* residual
    real* sensitivity  # square root of each sample's information, relative to Gaussian noise
    real* jacobian


cdef inline real* nth(Voxel* v, real* block, int index) noexcept nogil:
    return block + index * v.stride


cdef inline void copy_point(Voxel* v, Point* target, const Point* source) noexcept nogil:
    cdef double* baselines = target.baselines
    target[0] = source[0]
    target.baselines = baselines
    memcpy(baselines, source.baselines, v.scheme.n_groups * sizeof(double))
