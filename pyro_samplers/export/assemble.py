"""The object of whichever ArviZ is installed, built from NumPy arrays with named dimensions."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

_SAMPLE_DIMS = ("chain", "draw")
_ARVIZ_DIMS = (*_SAMPLE_DIMS, "sample")  # az.extract stacks the first two into the third


@dataclass
class Variable:
    """An array to export, with the plates that name its dimensions."""

    values: np.ndarray
    plates: dict[int, str] = field(default_factory=dict)  #: by axis, not counting chain and draw
    is_flattened: bool = False  #: so the dimensions of its site are gone
    kept: np.ndarray | None = None  #: which rows of its one dimension to export, if not all

    @classmethod
    def of(cls, tensor: Tensor, plates: dict[int, str], is_flattened: bool = False) -> "Variable":
        return cls(tensor.numpy(force=True), plates, is_flattened)


def assemble(
    groups: Mapping[str, Mapping[str, Variable]],
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
    attrs: Mapping[str, str],
) -> Any:
    # Imported here because together they take seconds.
    import arviz
    import xarray

    names = {name for variables in groups.values() for name in variables}
    if unknown := sorted(set(dims) - names):
        warnings.warn(f"dims names {unknown}, but the export has {sorted(names)}.", stacklevel=3)
    labels = _labels(names)
    datasets = {}
    for group, variables in groups.items():
        if variables:
            arrays, sizes = _name_dimensions(group, variables, dims, labels)
            dataset = xarray.Dataset(arrays, _coordinates(sizes, coords), dict(attrs))
            for name, variable in variables.items():
                if variable.kept is not None:
                    dataset = _with_rows(dataset, labels[name], variable.kept)
            datasets[group] = dataset
    tree = xarray.DataTree.from_dict(datasets)
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def _with_rows(dataset: Any, label: str, kept: np.ndarray) -> Any:
    """Keep some rows of a variable, with their labels.

    If other variables share the dimension, this one gets its own.
    """
    dim = dataset[label].dims[-1]
    if sum(dim in other.dims for other in dataset.data_vars.values()) == 1:
        return dataset.isel({dim: kept})
    own = _unused(f"{label}_{dim}", dataset.variables)
    return dataset.assign({label: dataset[label].isel({dim: kept}).rename({dim: own})})


def _labels(names: Collection[str]) -> dict[str, str]:
    """Rename the variables that xarray would refuse or mistake for a dimension."""
    labels = {}
    taken = {*names, *_ARVIZ_DIMS}
    for name in sorted(names):
        label = name.replace("/", ".")
        if label != name or name in _ARVIZ_DIMS:
            label = _unused(label, taken)
            taken.add(label)
            warnings.warn(f"ArviZ cannot hold a variable {name!r}; it is {label!r}.", stacklevel=4)
        labels[name] = label
    return labels


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _name_dimensions(
    group: str,
    variables: Mapping[str, Variable],
    dims: Mapping[str, Sequence[str]],
    labels: Mapping[str, str],
) -> tuple[dict[str, Any], dict[str, int]]:
    leading = () if group == "observed_data" else _SAMPLE_DIMS
    reserved = {*labels.values(), *_SAMPLE_DIMS}
    arrays: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    for name, variable in variables.items():
        sizes.update(zip(leading, variable.values.shape, strict=False))
        shape = variable.values.shape[len(leading) :]
        given = () if variable.is_flattened else dims.get(name, ())
        chosen = [given] if isinstance(given, str) else list(given)
        if group in ("log_likelihood", "log_prior"):  # which lack event dimensions
            chosen = chosen[: len(shape)]
        _check_chosen(name, chosen, shape, sizes, reserved)
        sizes.update(zip(chosen, shape, strict=False))
        for axis in range(len(chosen), len(shape)):
            dim = _unused(
                variable.plates.get(axis, "").replace("/", "."), {*reserved, *_ARVIZ_DIMS}
            )
            # One plate name may be used with several sizes.
            if not dim or dim in chosen or sizes.get(dim, shape[axis]) != shape[axis]:
                dim = _unused(f"{labels[name]}_dim_{axis}", reserved)
            sizes[dim] = shape[axis]
            chosen.append(dim)
        arrays[labels[name]] = ((*leading, *chosen), variable.values)
    return arrays, sizes


def _check_chosen(
    name: str,
    chosen: list[str],
    shape: tuple[int, ...],
    sizes: Mapping[str, int],
    reserved: Collection[str],
) -> None:
    if len(chosen) > len(shape) or len(set(chosen)) < len(chosen):
        raise ValueError(
            f"dims[{name!r}] is {chosen}, but the site has shape {shape}. Give one distinct name "
            "for each dimension, leaving out chain and draw."
        )
    for dim, size in zip(chosen, shape, strict=False):
        if dim in reserved:
            raise ValueError(f"dims[{name!r}] uses {dim!r}, a name that is taken. Choose another.")
        if sizes.get(dim, size) != size:
            raise ValueError(
                f"dims[{name!r}] uses {dim!r} for {size} entries, but elsewhere it has "
                f"{sizes[dim]}. Give the two dimensions different names."
            )


def _coordinates(sizes: Mapping[str, int], coords: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for dim, size in sizes.items():
        key = "sample" if dim == "sample_" and dim not in coords else dim  # the plate's own name
        result[dim] = np.asarray(coords[key]) if key in coords else np.arange(size)
        if result[dim].shape != (size,):
            raise ValueError(
                f"coords[{key!r}] has shape {result[dim].shape}. Give it {size} labels."
            )
    return result
