"""The sample statements in the body of a scan, as one stacked site each for the handlers outside.

A handler may set a site's value, but its distribution is known only after the loop. So the handlers
process the site at the first step, with a placeholder made from that step's distribution, and
postprocess it after the last step, with the true one.

Our own samplers score a site as they meet it. They get a latent's placeholder, masked, and after
the loop its density as a factor. They get the other sites after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta, Unit
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _ENUM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..compiler import Leaves, is_eager
from ..target import ModelError
from ..target.density import guard_everything, log_terms, weighted
from ..target.latent import repeated_site
from ..target.program import SiteMessenger, is_isolated
from ..target.setup.mistakes import refuse_misshapen_data
from ..target.site import Site
from .stacked import Scored, Stacked, same_support


@dataclass
class _StackedSite:
    first: Site  #: the statement at the first step
    msg: Any  #: for the handlers outside
    handlers: list[Messenger]  #: those that have processed it
    is_scored: bool  #: whether it reaches one of our samplers
    given: Tensor | None = None  #: the values from outside, in the order of the steps
    steps: list[Any] = field(default_factory=list)  #: each step's distribution, if not scored


class ScanMessenger(Messenger):
    """The handler around each step, which hides the step's sample statements from all others."""

    def __init__(self, length: int, in_order: Callable[[Tensor], Tensor]) -> None:
        self._length, self._in_order = length, in_order
        self._outside = _PYRO_STACK[::-1]
        last = self._outside[-1] if self._outside else None
        self._sampler = last if isinstance(last, SiteMessenger) and last.scores else None
        self._sites: dict[str, _StackedSite] = {}
        self.index = 0  #: of the step, until the loop is compiled
        self._given: dict[str, Tensor] = {}
        self._rows: dict[str, Leaves] = {}

    @property
    def may_compile(self) -> bool:
        """Whether this package is running the model, and a step draws nothing."""
        return is_isolated() and all(site.is_scored for site in self._sites.values())

    def given_rows(self) -> Leaves:
        """The values from outside that cover every step."""
        return tuple(self._whole().values())

    def _whole(self) -> dict[str, Tensor]:
        pairs = [(name, site.given) for name, site in self._sites.items()]
        return {name: x for name, x in pairs if x is not None and len(x) == self._length}

    @contextmanager
    def step(self, given: Leaves) -> Iterator[list[Tensor]]:
        """Handle one step, with a row of ``given_rows``. The list then holds the sites' rows."""
        self._given, self._rows = dict(zip(self._whole(), given, strict=True)), {}
        rows: list[Tensor] = []
        with self:
            yield rows
        if missing := self._sites.keys() - self._rows.keys():
            raise _irregular(min(missing))
        rows += [leaf for name in self._sites for leaf in self._rows[name]]
        self.index += 1

    def _pyro_sample(self, msg: Any) -> None:
        msg["stop"], name = True, msg["name"]
        if site_is_subsample(msg):
            if (msg["fn"].subsample_size or math.inf) < msg["fn"].size:
                raise ModelError(f"Plate {name!r} subsamples, which it cannot do inside scan.")
            return
        if name in self._rows:
            raise repeated_site(name)
        if name.endswith("_unobserved"):  # the entries that obs_mask leaves idle keep their prior
            msg["mask"] = None
        if name not in self._sites:
            if self.index:
                raise _irregular(name)
            self._sites[name] = self._announce(Site(msg))
        site = self._sites[name]
        if name in self._given:
            msg["value"], msg["is_observed"] = self._given[name], site.msg["is_observed"]
        elif site.given is not None and self.index < len(site.given):
            msg["value"], msg["is_observed"] = site.given[self.index], site.msg["is_observed"]
        elif draw := site.msg.get("draw_step"):
            msg["value"] = draw(Site(msg))
        elif not (site.msg["is_observed"] and site.first.msg["is_observed"]):
            msg["value"], msg["is_observed"] = None, False

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        site, stacked = Site(msg), self._sites[msg["name"]]
        value = torch.as_tensor(site.value)
        value = value.expand(np.broadcast_shapes(value.shape, site.shape))
        if not stacked.is_scored:
            stacked.steps.append(site)
            self._rows[site.name] = (value,)
            return
        has_gaps = isinstance(site.mask, Tensor) and not site.is_latent
        terms = torch.zeros(value.shape[: value.dim() - len(site.fn.event_shape)])
        if site.mask is not False:
            stand_in = value.new_ones(()) if has_gaps else None
            terms = weighted(site, log_terms(site, guard_everything, stand_in))
            terms = terms.sum(tuple(range(-site.folded_dims, 0))) if site.folded_dims else terms
        if not stacked.msg["is_observed"]:
            self._rows[site.name] = same_support(site.fn, stacked.first.fn), terms
        else:
            self._rows[site.name] = (value if value.numel() else terms.new_zeros(()), terms)

    def _announce(self, first: Site) -> _StackedSite:
        """Let the handlers outside process a site."""
        if self._sampler:
            refuse_misshapen_data(first)
        fn, value, shape = first.fn, first.value, first.shape
        if not first.is_latent:
            shape = torch.Size(np.broadcast_shapes(np.shape(value), shape))
            value = torch.as_tensor(value).expand(self._length, *shape)
        batch_shape = shape[: len(shape) - len(fn.event_shape)]
        _refuse_enumeration(first.name, batch_shape, self._outside)
        fn = fn.expand((self._length, *batch_shape)).to_event()
        infer = {key: x for key, x in first.msg["infer"].items() if key != "enumerate"}
        msg = first.msg | {"fn": fn, "value": value, "is_observed": not first.is_latent}
        msg |= {"infer": infer, "scale": 1.0, "mask": None, "cond_indep_stack": ()}
        msg |= {"done": False, "stop": False, "is_stacked": True}
        site = _StackedSite(first, msg, [], False)
        for handler in self._outside:
            site.handlers.append(handler)
            if self._sampler and handler is self._sampler:
                self._sampler.hold(msg)
                site.is_scored = True
                break
            handler._process_message(msg)
            _refuse_changes(msg, fn)
            if msg["stop"]:
                break
        if site.is_scored and not msg["is_observed"]:
            masked = msg | {"mask": False}
            site.handlers[-1]._process_message(masked)
            msg["value"] = masked["value"]
        if msg["value"] is not None and msg["value"] is not value:
            site.given = self._in_order(self._as_rows(first.name, msg["value"], shape))
        return site

    def _as_rows(self, name: str, value: Any, shape: torch.Size) -> Tensor:
        value = torch.as_tensor(value)
        while value.dim() > len(shape) + 1 and len(value) == 1:  # as Predictive pads it
            value = value[0]
        if value.dim() <= len(shape):
            return value.expand(self._length, *shape)
        is_short = len(value) < self._length
        # A forecast draws the later steps, but a density needs them all.
        if len(value) > self._length or (is_short and (self._sampler or self._is_reversed())):
            raise ValueError(
                f"Site {name!r} is given {len(value)} rows, and its scan has {self._length} steps."
            )
        return value

    def _is_reversed(self) -> bool:
        return bool(self._in_order(torch.arange(2))[0])

    def finish(self, stacks: Sequence[Tensor]) -> None:
        """Complete the sites from their stacked rows, and let the handlers postprocess them."""
        remaining = iter(stacks)
        for site in self._sites.values():
            msg = site.msg
            if site.is_scored:
                _score(site, next(remaining), next(remaining))
            else:
                order = self._in_order(torch.arange(self._length)).tolist()
                msg["value"] = next(remaining)
                msg["fn"] = Stacked.of([site.steps[n] for n in order], msg["value"])
            msg["done"] = True
            for handler in reversed(site.handlers):
                handler._postprocess_message(msg)


def _score(site: _StackedSite, rows: Tensor, terms: Tensor) -> None:
    """Hand a site's density to the sampler. A latent's rows say if its support stayed the same."""
    msg, first = site.msg, site.first
    nothing = terms.new_empty((*terms.shape, 0))
    if not msg["is_observed"]:
        if is_eager() and not rows.all():
            raise ModelError(
                f"The bounds of latent site {first.name!r} change from step to step of a scan. "
                "Sample it between fixed bounds and rescale it, or use a Python loop."
            )
        terms = torch.where(rows.all(), terms, -math.inf)
        msg = msg | {"name": f"{first.name} (steps)", "fn": Unit(terms), "value": nothing}
        msg |= {"is_observed": True, "prior_of": first.name}
    elif first.is_factor:
        msg |= {"fn": Unit(terms), "value": nothing}
    elif first.is_deterministic:
        msg |= {"fn": Delta(rows, terms, rows.dim() - terms.dim()), "value": rows}
    else:
        msg |= {"fn": Scored(terms, first.fn.event_shape), "value": rows}
    if first.mask is False:
        msg["mask"] = False
    site.handlers[-1]._process_message(msg)


def _refuse_changes(msg: Any, placeholder: Any) -> None:
    has_shape = any(torch.is_tensor(msg[key]) and msg[key].dim() for key in ("mask", "scale"))
    if msg["fn"] is not placeholder or has_shape:
        raise ModelError(
            f"Site {msg['name']!r} is inside scan, and a plate, a reparameteriser or a mask or "
            "scale with dimensions is around it. Move that into the body. Predictive needs "
            "parallel=False, and an ELBO needs vectorize_particles=False."
        )


def _refuse_enumeration(name: str, batch_shape: Sequence[int], handlers: list[Messenger]) -> None:
    """Pyro would add up a site's terms over the enumerated values, as if they were events."""
    for handler in handlers:
        if isinstance(handler, EnumMessenger) and _ENUM_ALLOCATOR.next_available_id:
            if math.prod(batch_shape[: (handler.first_available_dim or -1) + 1 or None]) > 1:
                raise ModelError(
                    f"Site {name!r} is inside scan and has dimensions that Pyro's enumeration "
                    "uses. Use a Python loop, or a kernel of pyro_samplers."
                )


def _irregular(name: str) -> ModelError:
    return ModelError(f"Site {name!r} appears in only some steps of a scan. Hide it with a mask.")
