"""Dataclasses as pytrees, and pytrees that hold objects besides arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast, dataclass_transform

import jax
import numpy as np

from jaxfqe._core.typing import PyTree


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` as part of its structure, so a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


def host_only(**options: Any) -> Any:
    """Declare a field of a `pytree` that JAX transformations reset to its default."""
    return dataclasses.field(metadata={"host_only": True}, **options)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, host_only, dataclasses.field)
)
def pytree[Class: type](cls: Class) -> Class:
    """Make `cls` a frozen dataclass whose fields are the children of a JAX pytree."""
    decorate = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)
    dataclass: Any = decorate(cls)
    fields = dataclasses.fields(dataclass)
    return jax.tree_util.register_dataclass(
        cls,
        data_fields=[field.name for field in fields if not field.metadata],
        meta_fields=[field.name for field in fields if "static" in field.metadata],
        drop_fields=[field.name for field in fields if "host_only" in field.metadata],
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Compares an unhashable object by identity, since its `==` may compare arrays."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _as_hashable(leaf: object) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return _ByIdentity(leaf)
    return leaf


@pytree
class PartitionedPyTree:
    """A pytree whose arrays are traced, while its other leaves select the compiled program."""

    arrays: list[Any]  # None at the index of any other leaf
    objects: tuple[Hashable, ...] = static()  # None at the index of an array
    structure: Any = static()
    cache_key: Hashable = static(default=None)  # distinguishes objects that were mutated

    def combine(self) -> PyTree:
        """Return the pytree that was partitioned."""
        objects = (leaf.value if isinstance(leaf, _ByIdentity) else leaf for leaf in self.objects)
        pairs = zip(self.arrays, objects, strict=True)
        return self.structure.unflatten(other if array is None else array for array, other in pairs)


def partition(
    tree: PyTree, array_types: tuple[type, ...] = (jax.Array, np.ndarray, np.generic)
) -> PartitionedPyTree:
    """Separate the leaves of `tree` that are instances of `array_types` from the others."""
    leaves, structure = jax.tree.flatten(tree)
    return PartitionedPyTree(
        [leaf if isinstance(leaf, array_types) else None for leaf in leaves],
        tuple(None if isinstance(leaf, array_types) else _as_hashable(leaf) for leaf in leaves),
        structure,
    )


@pytree
class PyTreeSequence:
    """Pytrees of equal structure and shapes, over which one compiled loop can iterate.

    Unlike stacking, it copies nothing, and it stores a leaf that all of them share only once.
    """

    shared: list[Any]  # None at the index of a leaf that differs
    distinct: list[list[Any]]  # for each pytree; None at the index of a shared leaf
    structure: Any = static()

    @classmethod
    def from_trees(cls, trees: Sequence[PyTree]) -> PyTreeSequence:
        rows = [jax.tree.leaves(tree) for tree in trees]
        shared = [
            first if all(leaf is first for leaf in others) else None
            for first, *others in zip(*rows, strict=True)
        ]
        distinct = [
            [leaf if common is None else None for leaf, common in zip(row, shared, strict=True)]
            for row in rows
        ]
        return cls(shared, distinct, jax.tree.structure(trees[0]))

    def get_tree(self, index: int | jax.Array) -> PyTree:
        """Return the pytree at `index`, which may be traced."""
        if isinstance(index, int):
            leaves = self.distinct[index]
        else:
            leaves = jax.lax.switch(index, [lambda row=row: row for row in self.distinct])
        pairs = zip(self.shared, leaves, strict=True)
        return self.structure.unflatten(
            leaf if common is None else common for common, leaf in pairs
        )

    def map(self, function: Callable[[PyTree], jax.Array]) -> jax.Array:
        """Stack `function(tree)` of each pytree along a new leading axis."""
        if len(self.distinct) == 1:
            return function(self.get_tree(0))[None]
        indices = np.arange(len(self.distinct), dtype=np.int32)
        return jax.lax.map(lambda index: function(self.get_tree(index)), indices)


def get_signature(tree: PyTree) -> Hashable:
    """Return the structure, shapes and dtypes of `tree`, which select a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
    return cast(Hashable, (structure, types))
