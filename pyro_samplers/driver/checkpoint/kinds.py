"""The kinds of part that a stored transition has. A tag never changes, though its class may."""

from __future__ import annotations

from ...geometry.metric import Dense, Diagonal, LowRank
from ...geometry.transform import Transform
from ...target.minibatch import Plate
from ...transitions.compose import Cycle, Switch
from ...transitions.conditional_draw import ConditionalDraw
from ...transitions.flow import FlowFunctions, FlowProposal
from ...transitions.langevin import KineticLangevin
from ...transitions.mala import MALA
from ...transitions.metropolis import Metropolis
from ...transitions.modes import LabelledJump, ModeJump
from ...transitions.moves import CrankNicolsonMove, ForeignMove, WalkMove
from ...transitions.nuts import NoUTurn
from ...transitions.rejection import AcceptReject
from ...transitions.resampling import Interleaved, Resampling
from ...transitions.sources import (
    ChainedSource,
    ForeignSource,
    Importance,
    MixedSource,
    SourceMove,
    StudentProposal,
)
from ...transitions.state import State
from ...transitions.step_size import StepSize
from ...transitions.stochastic import Estimate, StochasticLangevin
from ...transitions.student import Student
from ...transitions.sweep import Groups, Sweep
from ...transitions.tailored import ChartDensity, ChartTerms, InChart, Interwoven, StretchMove
from ...transitions.tempering import Ladder, Reference, Rung
from ...transitions.unadjusted import UnadjustedLangevin
from ...transitions.windows import Continuous, Leap, Nearby, Whole
from ...transitions.within import Conditional, Within

KINDS: dict[str, type] = {
    "sequence": tuple,
    "diagonal metric": Diagonal,
    "dense metric": Dense,
    "low-rank metric": LowRank,
    "transform": Transform,
    "plate": Plate,
    "composition": Cycle,
    "mixture": Switch,
    "conditional draw": ConditionalDraw,
    "flow": FlowFunctions,
    "flow proposal": FlowProposal,
    "generalised HMC": KineticLangevin,
    "Metropolis-adjusted Langevin": MALA,
    "Metropolis-Hastings": Metropolis,
    "mode jump": ModeJump,
    "mode jump with labels": LabelledJump,
    "random walk": WalkMove,
    "Crank-Nicolson move": CrankNicolsonMove,
    "user's move": ForeignMove,
    "no-U-turn": NoUTurn,
    "rejection": AcceptReject,
    "iterated SIR": Resampling,
    "iterated SIR with local moves": Interleaved,
    "independent move": SourceMove,
    "Student-t proposal": StudentProposal,
    "user's independent proposal": ForeignSource,
    "mixture of proposals": MixedSource,
    "chain of proposals": ChainedSource,
    "importance weights": Importance,
    "state": State,
    "step size": StepSize,
    "gradient estimate": Estimate,
    "stochastic-gradient Langevin": StochasticLangevin,
    "Student-t": Student,
    "independent groups": Groups,
    "sweep": Sweep,
    "transformed density": ChartDensity,
    "transformed terms": ChartTerms,
    "reparameterised": InChart,
    "interweaving": Interwoven,
    "scale move": StretchMove,
    "tempering reference": Reference,
    "tempered density": Rung,
    "parallel tempering": Ladder,
    "unadjusted Langevin": UnadjustedLangevin,
    "whole support": Whole,
    "nearby integers": Nearby,
    "distant integers": Leap,
    "continuous window": Continuous,
    "conditional density": Conditional,
    "Gibbs block": Within,
}
TAGS = {kind: tag for tag, kind in KINDS.items()}
