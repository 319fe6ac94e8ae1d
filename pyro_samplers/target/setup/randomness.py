"""Refuses a density that draws random numbers, even if they seldom change it.

Two runs may well agree on a rare event, so the generators are watched instead. A model that seeds
one leaves it in the same state after every run, and is a fixed function.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...compiler.trace.dispatch import DispatchMode
from ...compiler.trace.recorder import draws_repeat
from ..errors import ModelError
from ..program import PYRO_LOCK
from .generators import generators_near, state_of

#: Runs the model at one point, and returns the terms of its log density.
Run = Callable[[], list[Tensor]]

_SAMPLERS = ("torch.distributions", "pyro.distributions")
_ROUNDS = 8
_LEAST_PAUSE = 0.005  # seconds, in which another thread that draws shows itself


class Seeding:
    """How a model that has passed ``refuse_hidden_draws`` uses torch's global generator."""

    def __init__(self, advances: bool = False, reseeds: bool = False) -> None:
        self._advances, self._reseeds = advances, reseeds
        self._aside = torch.empty(0)  #: the state that is not in use; PYRO_LOCK guards it

    def steadied(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model, made to compile with its seeded draws and to leave the sampler's alone."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._reseeds:
                self._aside = torch.get_rng_state()
            try:
                with draws_repeat(not self._advances):
                    return model(*args, **kwargs)
            finally:
                self._swap()

        return run

    @contextmanager
    def samplers_draws(self) -> Iterator[None]:
        """A context in which the sampler draws, in the middle of a run of the steadied model."""
        self._swap()
        try:
            with draws_repeat(False):
                yield
        finally:
            self._swap()

    def _swap(self) -> None:
        if self._reseeds:
            state, self._aside = self._aside, torch.get_rng_state()
            torch.set_rng_state(state)


def refuse_hidden_draws(run: Run, model: Any) -> Seeding:
    """Raise if the log density draws random numbers, or else say how the model seeds.

    It calls ``run`` once, and more often only if a generator that ``model`` can reach moves.
    """
    with PYRO_LOCK:
        state = torch.get_rng_state()
        torch.rand(())  # or else seeding could lead to the very state that it started from
        moved = _moved_by(run, generators_near(model))
        if not (is_used := torch.default_generator in moved):
            torch.set_rng_state(state)
        if _keep_moving(run, [each for each in moved if not isinstance(each, torch.Generator)]):
            raise _random("NumPy or Python")
        own = [each for each in moved if isinstance(each, torch.Generator)]
        if not own:
            return Seeding()
        if _moved_by(run, own):
            # Models often draw from torch to no effect, as for the first value of a pyro.param.
            if _Influence().reaches(run):
                raise _random("torch")
            return Seeding(advances=True)
        torch.rand(())
        reseeds = is_used and bool(_moved_by(run, [torch.default_generator]))
        if reseeds:
            torch.set_rng_state(state)
        return Seeding(reseeds=reseeds)


def _random(source: str) -> ModelError:
    return ModelError(
        f"The model draws random numbers from {source}, so its log density differs between runs "
        "at the same point. Draw every random quantity with pyro.sample, outside poutine.block, "
        "or once before the run, and remove random subsample indices and dropout."
    )


def _moved_by(action: Callable[[], Any], generators: list[Any]) -> list[Any]:
    """The generators that an action draws from.

    ``random.SystemRandom`` among the results stands for a generator with a fresh seed.
    """
    watched = [each for each in generators if each is not random.SystemRandom]
    before = [state_of(each) for each in watched]
    with _noting_fresh_seeds() as has_seeded:
        action()
    moved = [each for each, state in zip(watched, before, strict=True) if state_of(each) != state]
    return moved + [random.SystemRandom] * has_seeded()


def _keep_moving(run: Run, generators: list[Any]) -> bool:
    """Whether a generator moves in every run, and never in a pause as long as a run."""
    for _ in range(_ROUNDS):
        if not generators:
            return False
        start = time.perf_counter()
        generators = _moved_by(run, generators)
        pause = max(time.perf_counter() - start, _LEAST_PAUSE)
        if threading.active_count() > 1:
            busy = _moved_by(lambda: time.sleep(pause), generators)  # noqa: B023
            generators = [each for each in generators if each not in busy]
    return bool(generators)


@contextmanager
def _noting_fresh_seeds() -> Iterator[Callable[[], bool]]:
    """Notes each generator that this thread seeds from the system, as ``default_rng()`` does."""
    entropy, seed = vars(random)["_urandom"], random.Random.seed
    thread, seeders = threading.get_ident(), set[int]()

    def noted_entropy(size: int) -> bytes:  # behind NumPy's seeds, and ``secrets``
        seeders.add(threading.get_ident())
        return entropy(size)

    def noted_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seeders.add(threading.get_ident() if a is None else 0)
        seed(generator, a, version)

    vars(random)["_urandom"], random.Random.seed = noted_entropy, noted_seed  # type: ignore
    try:
        yield lambda: thread in seeders
    finally:
        vars(random)["_urandom"], random.Random.seed = entropy, seed  # type: ignore[method-assign]


class _Influence(DispatchMode):
    """A mode that follows the numbers that torch draws on this thread through every operator."""

    def __init__(self) -> None:
        super().__init__()
        self._random: WeakSet[Any] = WeakSet()
        self._has_left_torch = False

    def reaches(self, run: Run) -> bool:
        with self, _Exports(self.note_leaving):
            terms = run()
        return self._has_left_torch or self._is_random(terms)

    def note_leaving(self, pytree: Any) -> None:
        """Note if a random value leaves torch.

        A distribution's own rejection loop does no harm, as its result is followed anyway.
        """
        if self._is_random(pytree):
            modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(None))
            self._has_left_torch |= not any(name.startswith(_SAMPLERS) for name in modules)

    def _is_random(self, pytree: Any) -> bool:
        return any(storage in self._random for storage in _storages(pytree))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags or self._is_random((args, kwargs)):
            self._random.update(_storages(result))
            if isinstance(result, int | float):
                self.note_leaving(args)
        return result


class _Exports(TorchFunctionMode):
    """A mode that sees the ways out of torch that are no operators."""

    def __init__(self, note: Callable[[Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            self._note(args)
        return function(*args, **(kwargs or {}))


def _storages(pytree: Any) -> list[Any]:
    tensors = [leaf for leaf in tree_leaves(pytree) if isinstance(leaf, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
