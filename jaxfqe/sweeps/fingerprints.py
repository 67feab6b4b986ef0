"""Digests of settings that are equal in every process, and differ when the settings do."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxfqe.io.schema import get_field_names
from jaxfqe.sweeps.fingerprint_schema import get_class_schemas, get_stable_names

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def compute_fingerprint(value: object, version: int = 2) -> str:
    """Hash arrays by content, objects by state, and functions by bytecode and captured values.

    Args:
        value: Any setting of a sweep.
        version: The checkpoint version. The versions differ only for user-defined classes.

    Returns:
        16 hexadecimal digits. They are stored in checkpoints, so they must stay the same.
    """
    return _compute_digest(value, version, ()).hex()[:16]


def _compute_digest(value: object, version: int, ancestor_ids: tuple[int, ...]) -> bytes:
    if id(value) in ancestor_ids:
        return b"cycle"
    digest = hashlib.sha256()
    for child in _iterate_children(value, version):
        if not isinstance(child, bytes):
            child = _compute_digest(child, version, (*ancestor_ids, id(value)))
        digest.update(b"|" + child)
    return digest.digest()


def _iterate_children(value: object, version: int) -> Iterator[object]:
    match value:
        case np.generic() if value.dtype.kind in "biufU":
            yield value.item()
        case jax.Array() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            yield from (str(value.dtype), jax.random.key_data(value))
        case np.ndarray() | jax.Array():
            array = np.asarray(value)
            content = array.tolist() if array.dtype.kind in "OT" else array.tobytes()
            yield from (str(array.dtype), array.shape, content)
        case Mapping():
            yield from value.items()
        case list() | tuple():
            yield from value
        case set() | frozenset():
            yield from sorted(compute_fingerprint(member, version) for member in value)
        case types.ModuleType():
            yield get_stable_names().get(value, value.__name__)
        case types.CodeType():
            yield from (value.co_code, value.co_consts, value.co_names)
        case types.FunctionType():
            yield from _iterate_function_children(value)
        case types.MethodType():
            yield from (value.__func__, value.__self__)
        case functools.partial():
            yield from (value.func, value.args, value.keywords)
        case type():
            yield get_stable_names().get(value, value.__qualname__)
            yield _get_user_members(value, version)
        case _:
            yield from _iterate_object_children(value)


def _get_user_members(cls: type, version: int) -> list[object]:
    """Return the methods and public attributes of a user-defined class, and nothing otherwise."""
    methods = {name: member for name, member in vars(cls).items() if _is_user_function(member)}
    if version == 1 or not methods:
        return list(methods.values())
    # The function behind lazy annotations closes over the class's module and line number.
    return [
        (name, member)
        for name, member in vars(cls).items()
        if not name.startswith("__annotate" if name in methods else "_")
    ]


def _iterate_object_children(value: Any) -> Iterator[object]:
    if dataclasses.is_dataclass(value):  # attributes other than fields are caches
        yield from (type(value), _get_field_values(value))
    elif callable(value) and hasattr(value, "__wrapped__"):  # such as a jitted function
        yield value.__wrapped__
    elif hasattr(value, "detach") and hasattr(value, "numpy"):  # a torch tensor
        yield value.detach().cpu().numpy()
    elif hasattr(value, "__array__"):
        yield np.asarray(value)
    elif getattr(value, "__dict__", None):
        yield from (type(value), vars(value))
    elif type(value).__repr__ is object.__repr__:
        yield type(value)
    else:
        text = repr(value)
        yield (text if isinstance(value, str) else re.sub(" at 0x[0-9a-fA-F]+", "", text)).encode()


def _get_field_values(instance: Any) -> list[object]:
    """Return the fields in the schema, then newer non-default fields, then those of a subclass."""
    schemas = get_class_schemas()
    values: list[object] = []
    base_fields: tuple[str, ...] = ()
    if base := next((cls for cls in type(instance).__mro__ if cls in schemas), None):
        attributes, base_fields = schemas[base][1].attributes.values(), get_field_names(base)
        # The default of `per_step` is None, and was False in the checkpoints of 0.1.0.
        values += [
            bool(instance.per_step) if name == "per_step" else getattr(instance, name)
            for name in attributes
        ]
        values += [
            (field.name, getattr(instance, field.name))
            for field in dataclasses.fields(base)
            if field.name not in attributes and not _has_default_value(instance, field)
        ]
    subclass_fields = (name for name in get_field_names(instance) if name not in base_fields)
    return values + [getattr(instance, name) for name in subclass_fields]


def _has_default_value(instance: object, field: dataclasses.Field[Any]) -> bool:
    factory = field.default_factory
    default = field.default if factory is dataclasses.MISSING else factory()
    return compute_fingerprint(getattr(instance, field.name)) == compute_fingerprint(default)


def _iterate_function_children(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__)
    yield [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if not _is_user_function(function):
        yield get_stable_names().get(function, function.__qualname__)
        return
    yield function.__code__
    yield [function.__globals__.get(name) for name in _iterate_names(function.__code__)]


def _is_user_function(value: object) -> bool:
    """Library functions are hashed by name instead, since their globals hold caches."""
    return (
        isinstance(value, types.FunctionType)
        and not value.__code__.co_filename.startswith((*_LIBRARY_PATHS, "<frozen"))
        and not (value.__module__ or "").startswith("jaxfqe.")
    )


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
