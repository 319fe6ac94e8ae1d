"""The settings of warm-up's windows. A *step* is one of the run's ``warmup_steps``."""

# Initial windows, which reach the bulk of the posterior.
INITIAL_DRAWS_PER_STEP = 4  # at most, over all the windows
RESTART_DRAWS_PER_STEP = 2  # the same, from another start
INITIAL_TRAJECTORY_LENGTH, LEAST_INITIAL_STEPS = 1.5, 3
INITIAL_ACCEPTANCE, INITIAL_WALK_ACCEPTANCE = 0.8, 0.3
WALKS_PER_DIMENSION = 2  # for each draw, if there is no gradient
LEAST_CROSSINGS = 5  # by the log density, of the range between its quartiles
STEADY_LOG_GROWTH = -1.5, 0.8  # of any scale from one window to the next

# The search for modes. Its rounds of optimisation:
STARTS = 8  # in the first round, and half as many with no gradient
STARTS_WITH_DISCRETE_SITES = 2
MOST_DISPERSED, MOST_DISPERSED_CELLS = 128, 2**13  # positions that later starts are spread like
CANDIDATES = 24  # for each later start, of which the highest is taken
EVALUATIONS = 100  # at most, for each start
DIFFERENCE = 0.1  # for a missing gradient, in standard deviations
PATIENCE = 24  # starts that find nothing new, for each peak that has been found
LEAST_ROUNDS, MOST_CELLS_OF_STARTS = 4, 2**13
SEARCH_WORK_PER_STEP = 2_000_000  # in elements that the density's operators read and write
WORK_PER_COORDINATE = 100  # the same, for the search's own arithmetic
VALLEY_DEPTH, EQUAL_HEIGHT = 1.0, 0.05  # in log density
# Its fits: the most modes, the most fits that find none, and the log of how much wider than the
# heaviest mode a lower one may be in each coordinate.
QUICK, THOROUGH = (3, 1, 2), (32, 8, 7)
NEGLIGIBLE_LOG_MASS = 5.0
FAR = 4.0  # in standard deviations of one coordinate

# Slow windows, which estimate the mass matrix.
EXTRA_SLOW_WINDOWS = 4
MOST_SLOW_THINNING, MOST_SLOW_WALK_THINNING = 4, 32
WINDOW_EVALUATIONS = 64  # for a draw, beyond which thinning is not raised
STEADY_GROWTH = 1.5  # of any scale from one window to the next
NEGLIGIBLE_NOISE = 0.004  # of a fit that needs no second window
LEAST_SHARE_MOVED = 0.2
MOST_DRAWS_PER_FIT, MOST_CELLS_PER_FIT = 600, 2**21

# Windows in learned coordinates.
LEAST_STEPS_TO_LEARN, LEAST_DRAWS_TO_LEARN = 50, 48
IDEAL_COST = 4.5  # of an effective draw of a nearly Gaussian posterior, in evaluations
EVALUATIONS_TO_LEARN, WORK_TO_COMPILE = 5000, 1.5e9
WORK_TO_LEARN = 2e6  # in Python, for each coordinate
UNSEEN_COST = 3.0  # of a whole run, over what a short window shows
FUNNEL_DIVERGENCE, FUNNEL_SLOPE = 0.5, 0.6  # of any one coordinate
MOST_COORDINATE_WINDOWS = 5
CHEAP_ROTATION, LARGEST_ROTATION = 256, 1024  # in elements, of a site that is rotated whole
QUICK_TIME = 2.0  # an autocorrelation time that needs no other window

# Final windows, which tune the kernel's own transition and its thinning.
MAX_THINNING = 1024
WORK_PER_DRAW = 5e7  # beyond which a draw is dear
DEAR_TIME = 1.5  # the autocorrelation time that dear draws may keep, as those of NUTS do
WORK_OF_WINDOWS, SPARE_SHARE = 2e8, 0.4  # in Python, and how much of it draws may take for free
LEAST_EVALUATIONS, LEAST_WALK_EVALUATIONS, MOST_EVALUATIONS = 511, 1024, 8192  # allowed to a draw
MEASURABLE_TIME = 3.0  # a short window underestimates a longer autocorrelation time
FULL_WINDOW = 200  # the draws that can measure it; fewer need a shorter one
SMALL_SITE = 4  # in elements
BROKEN_PROMISE = 5.0  # the first one's cost over that promised, at which warm-up adapts again

CELLS_SHOWN_PER_WINDOW = 2**17  # of the draws, which only hooks see
VALUES_KEPT = 128  # of the last window, which show whether float32 can hold the draws
CHECKED_EVERY = 5  # of the positions kept from a window, for NaN gradients and rounding
