"""The settings of warm-up's windows. A *step* is one of the run's ``warmup_steps``."""

# Initial windows, which reach the bulk of the posterior.
INITIAL_DRAWS_PER_STEP = 4  # at most, over all the windows
RESTART_DRAWS_PER_STEP = 2  # the same, from another start
INITIAL_LEAPFROG_STEPS = 3
INITIAL_ACCEPTANCE, INITIAL_WALK_ACCEPTANCE = 0.8, 0.3
WALKS_PER_DIMENSION = 2  # for each draw, if there is no gradient
STEADY_LOG_GROWTH = -1.5, 0.8  # of any scale from one window to the next

# The multi-start search for a better mode.
STARTS, STARTS_WITHOUT_GRADIENT = 8, 4
STARTS_WITH_DISCRETE_SITES = 2
MOST_DISPERSED, MOST_DISPERSED_CELLS = 128, 2**13  # positions that later starts are spread like
CANDIDATES_PER_START, MOST_CANDIDATES_PER_START = 6, 32
SEARCH_WORK_PER_STEP = 2_000_000  # in elements that the density's operators read and write
WORK_PER_EVALUATION, WORK_PER_COORDINATE = 2000, 100  # the same, for the search's own arithmetic
EVALUATIONS_PER_START, EVALUATIONS_WITHOUT_GRADIENT = 100, 25
DIFFERENCE, UNSCALED_DIFFERENCE = 0.1, 0.001  # for a gradient, with and without a mass matrix
MOST_STARTS, MOST_CELLS_OF_STARTS = 512, 2**14  # in one round
MOST_ITERATIONS, PATIENCE = 16, 5
NEGLIGIBLE_LOG_MASS = 5.0
WIDER_PEAK = 5.0  # in log density; a peak that is this much lower may yet hold more mass
HIGH_PEAK, EQUAL_HEIGHT = 20.0, 0.05  # in log density, below the chain's and between two peaks
MANY_PEAKS, LEAST_SHARE_CONVERGED = 3, 0.75  # that show a rugged density
NEARBY_PEAK = 200.0  # in log density; a lower start has most likely not converged
OUTLYING_DISTANCE, MOST_OUTLYING = 8.0, 8  # in standard deviations, and in coordinates

# Slow windows, which estimate the mass matrix.
EXTRA_SLOW_WINDOWS = 4
MOST_SLOW_THINNING, MOST_SLOW_WALK_THINNING = 4, 32
STEADY_GROWTH = 1.5  # of any scale from one window to the next
NEGLIGIBLE_NOISE = 0.004  # of a fit that needs no second window
LEAST_SHARE_MOVED = 0.2
MOST_DRAWS_PER_FIT, MOST_CELLS_PER_FIT = 600, 2**21

# Final windows, which tune the kernel's own transition and its thinning.
MAX_THINNING = 1024
MOST_EVALUATIONS_PER_DRAW = 8192
MEASURABLE_TIME = 3.0  # a short window underestimates a longer autocorrelation time

CELLS_SHOWN_PER_WINDOW = 2**17  # of the draws, which only hooks see
VALUES_KEPT = 128  # of the last window, which show whether float32 can hold the draws
CHECKED_EVERY = 5  # of the positions kept from a window, for NaN gradients and rounding
