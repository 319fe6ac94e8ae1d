"""The kinds of part that a stored transition has. A tag never changes, though its class may."""

from __future__ import annotations

from ...geometry.eigenbasis import Linear
from ...geometry.local_scales import LocalScales
from ...geometry.location_scale import LocationScale
from ...geometry.log_gaps import LogGaps
from ...geometry.metric import Dense, Diagonal, LowRank, Sparse
from ...geometry.rotation import Rotation
from ...geometry.skew import Skew
from ...geometry.transform import Composed, Transform
from ...target.minibatch import Plate
from ...transitions.compose import Composition, RandomScan, Repeated
from ...transitions.flow import FlowFunctions, FlowProposal
from ...transitions.ghmc import GeneralisedHMC
from ...transitions.gibbs import Conditional, ConditionalDraw, WithinGibbs
from ...transitions.independent import (
    ChainedProposal,
    CustomProposal,
    Importance,
    IndependentMove,
    MixedProposal,
    StudentProposal,
)
from ...transitions.mala import MALA
from ...transitions.metropolis import Metropolis
from ...transitions.modes import LabelledJump, ModeJump
from ...transitions.moves import CrankNicolsonMove, CustomMove, SubspaceMove, WalkMove
from ...transitions.nuts import NoUTurn
from ...transitions.rejection import AcceptReject
from ...transitions.reparameterised import (
    Interweaving,
    Reparameterised,
    ScaleMove,
    TransformedDensity,
    TransformedTerms,
)
from ...transitions.resampling import Interleaved, Resampling
from ...transitions.state import State
from ...transitions.step_size import StepSize
from ...transitions.stochastic import GradientEstimate, StochasticLangevin
from ...transitions.student import Student
from ...transitions.sweep import Groups, PlateSweep, Sweep
from ...transitions.tempering import Ladder, Reference, Replica
from ...transitions.unadjusted import UnadjustedLangevin
from ...transitions.windows import Continuous, Leap, Nearby, Whole

KINDS: dict[str, type] = {
    "sequence": tuple,
    "diagonal metric": Diagonal,
    "dense metric": Dense,
    "low-rank metric": LowRank,
    "sparse metric": Sparse,
    "transform": Transform,
    "location-scale transform": LocationScale,
    "local scales": LocalScales,
    "log gaps": LogGaps,
    "rotation": Rotation,
    "linear transform": Linear,
    "Yeo-Johnson transform": Skew,
    "composed transform": Composed,
    "plate": Plate,
    "composition": Composition,
    "repetition": Repeated,
    "mixture": RandomScan,
    "conditional draw": ConditionalDraw,
    "flow": FlowFunctions,
    "flow proposal": FlowProposal,
    "generalised HMC": GeneralisedHMC,
    "Metropolis-adjusted Langevin": MALA,
    "Metropolis-Hastings": Metropolis,
    "mode jump": ModeJump,
    "mode jump with labels": LabelledJump,
    "random walk": WalkMove,
    "random walk in a subspace": SubspaceMove,
    "Crank-Nicolson move": CrankNicolsonMove,
    "user's move": CustomMove,
    "no-U-turn": NoUTurn,
    "rejection": AcceptReject,
    "iterated SIR": Resampling,
    "iterated SIR with local moves": Interleaved,
    "independent move": IndependentMove,
    "Student-t proposal": StudentProposal,
    "user's independent proposal": CustomProposal,
    "mixture of proposals": MixedProposal,
    "chain of proposals": ChainedProposal,
    "importance weights": Importance,
    "state": State,
    "step size": StepSize,
    "gradient estimate": GradientEstimate,
    "stochastic-gradient Langevin": StochasticLangevin,
    "Student-t": Student,
    "independent groups": Groups,
    "sweep": Sweep,
    "plate sweep": PlateSweep,
    "transformed density": TransformedDensity,
    "transformed terms": TransformedTerms,
    "reparameterised": Reparameterised,
    "interweaving": Interweaving,
    "scale move": ScaleMove,
    "tempering reference": Reference,
    "tempered density": Replica,
    "parallel tempering": Ladder,
    "unadjusted Langevin": UnadjustedLangevin,
    "whole support": Whole,
    "nearby integers": Nearby,
    "distant integers": Leap,
    "continuous window": Continuous,
    "conditional density": Conditional,
    "Gibbs block": WithinGibbs,
}
TAGS = {kind: tag for tag, kind in KINDS.items()}
