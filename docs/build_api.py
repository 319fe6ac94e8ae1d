"""Writes api.md from the docstrings of the public names. Run it with ``make docs``."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyro_samplers
from pyro_samplers import compiler, geometry, proposals, transitions

PAGE = Path(__file__).with_name("api.md")
#: The public names of each module. Of the last three, they are what writing a kernel takes.
NAMES = {
    pyro_samplers: [name for name in pyro_samplers.__all__ if name != "proposals"],
    proposals: proposals.__all__,
    transitions: [
        *["Density", "State", "Stats", "StepSize", "Transition"],
        *["acceptance_of", "choose", "scalar", "select"],
    ],
    geometry: ["Fit", "Metric", "as_torch", "identity_like", "unit_metric"],
    compiler: ["repeat", "when"],
}
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises):\n")


def page() -> str:
    contents, bodies = [], []
    for module, names in NAMES.items():
        names = sorted(names)
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        contents.append(f"`{module.__name__}`: {links}")
        bodies.append(f"## {module.__name__}")
        bodies += _markdown(module.__doc__) if module is transitions else []
        bodies += [part for name in names for part in _entry(name, getattr(module, name))]
    head = ["# API reference", "Built from the docstrings by `make docs`."]
    return "\n\n".join(head + contents + bodies) + "\n"


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isfunction(item) or (inspect.isclass(item) and _has_own_constructor(item)):
        yield f"```text\n{_signature(name, item)}\n```"
    yield from _markdown(item.__doc__ or "")
    for member_name, member in _members(item).items():
        member = member.__func__ if isinstance(member, staticmethod) else member
        is_property = isinstance(member, property | cached_property)
        is_method = inspect.isfunction(member)
        if (is_property or is_method) and member.__doc__ and not member_name.startswith("_"):
            title = f"{name}.{member_name}"
            yield f"**`{_signature(title, member, width=1000) if is_method else title}`**"
            yield from _markdown(member.__doc__)


def _members(item: Any) -> dict[str, Any]:
    """A class's own, and those of its bases that have no entry."""
    public = [getattr(module, name) for module, names in NAMES.items() for name in names]
    bases = takewhile(lambda base: base not in public, getattr(item, "__mro__", ())[1:])
    ours = [base for base in bases if base.__module__.startswith("pyro_samplers")]
    kinds = [*reversed(ours), item] if inspect.isclass(item) else []
    return {name: member for kind in kinds for name, member in vars(kind).items()}


def _has_own_constructor(kind: type) -> bool:
    return getattr(kind.__init__, "__module__", "").startswith("pyro_samplers")


def _signature(name: str, item: Any, width: int = 100) -> str:
    """Without annotations, whose text differs between Python's versions."""
    parts, starred = [], False
    for parameter in inspect.signature(item).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= parameter.kind in (parameter.VAR_POSITIONAL, parameter.KEYWORD_ONLY)
        bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        default = "" if parameter.default is parameter.empty else f"={_shown(parameter.default)}"
        parts += [] if bare == "self" else [bare + default]
    line = f"{name}({', '.join(parts)})"
    return line if len(line) <= width else f"{name}(\n    " + ",\n    ".join(parts) + ",\n)"


def _shown(value: Any) -> str:
    if isinstance(value, tuple) and value:
        return f"({', '.join(map(_shown, value))})"
    return getattr(value, "__name__", None) or repr(value)


def _markdown(docstring: str) -> Iterator[str]:
    for block in re.split(r"\n\n(?=\S)", inspect.cleandoc(docstring)) if docstring else ():
        text, literal, code = block.partition("::\n\n")
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif section := _SECTION.match(block):
            items = re.split(r"\n(?=    \S)", block[section.end() :])
            items = [" ".join(item.replace("``", "`").split()) for item in items]
            if section[1] == "Returns":
                yield "*Returns:* " + " ".join(items)
            else:
                yield f"*{section[1]}:*"
                yield "\n".join(re.sub(r"^([\w, *]+):", r"- `\1`:", item) for item in items)
        else:
            yield text.replace("``", "`") + literal[:1]
            if code:
                yield "```py\n" + inspect.cleandoc("\n" + code) + "\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
