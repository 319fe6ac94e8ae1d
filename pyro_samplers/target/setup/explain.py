"""Puts into words why a log density or its gradient is not finite."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...options import listed
from ..errors import FAILED_EVALUATION
from ..layout import Layout

#: Maps a position to the named terms that sum to its log density.
NamedTerms = Callable[[Tensor], Sequence[tuple[str, Tensor]]]

# Blaming a term takes a backward pass of its own.
_MOST_TERMS_SEARCHED = 200


def explain(
    terms_at: NamedTerms,
    layout: Layout,
    position: Tensor,
    violations: Callable[[], list[str]] = list,
) -> str:
    """Say in sentences what is not finite at a position.

    ``violations`` gives a sentence for each support or parameter range that is not kept.
    """
    position = position.detach()
    if outside := _not_finite(layout, position):
        return f"The value of {listed(outside)} is not finite or is outside its support."
    try:
        terms = terms_at(position)
    except FAILED_EVALUATION as error:
        return f"A solver or factorisation failed: {error!r}."
    faults: dict[str, list[str]] = {}
    for name, term in terms:
        if not term.isfinite():
            faults.setdefault(str(term.item()), []).append(name)
    if not faults:
        return _explain_gradient(terms_at, layout, position)
    found = ", and ".join(f"{kind} at {listed(dict.fromkeys(at))}" for kind, at in faults.items())
    advice = (
        "Look there for NaN in the inputs, a parameter outside its range, or a value outside the "
        "support or on its edge."
    )
    return " ".join([f"The log density is {found}.", *violations()[:1], advice])


@torch.enable_grad()
def _explain_gradient(terms_at: NamedTerms, layout: Layout, position: Tensor) -> str:
    position = position.clone().requires_grad_()

    def spoiled_by(term: Tensor) -> list[str]:
        if not term.requires_grad:
            return []
        (gradient,) = torch.autograd.grad(term, position, retain_graph=True, allow_unused=True)
        return [] if gradient is None else _not_finite(layout, gradient)

    try:
        terms = terms_at(position)
        spoiled = spoiled_by(sum((term for _, term in terms), position.new_zeros(())))
    except RuntimeError as error:
        return f"The gradient is missing: {error}"
    if not spoiled:
        return ""
    culprits = [name for name, term in terms[-_MOST_TERMS_SEARCHED:] if spoiled_by(term)]
    source = f", because of {listed(dict.fromkeys(culprits))}" if culprits else ""
    return (
        f"The gradient with respect to {listed(spoiled)} is not finite{source}. A NaN or infinity "
        "that a mask or torch.where hides from the density still reaches the gradient: replace "
        "such inputs with any finite number first."
    )


def _not_finite(layout: Layout, flat: Tensor) -> list[str]:
    return [name for name, span in layout.spans.items() if not flat[span].isfinite().all()]
