"""The encoding of values as a JSON manifest that refers to arrays by index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfqe._core.tracing import require_concrete
from jaxfqe._core.typing import Array
from jaxfqe.io.schema import SCHEMAS, get_stored_names


class NewerFormatError(Exception):
    """The file has a version, class, field or kind of value that this release does not define."""


def encode_value(value: Any, add_array: Callable[[Array], int], location: str = "value") -> Any:
    """Convert `value` to a node of the manifest.

    Args:
        value: The value to encode.
        add_array: Stores a numeric array, and returns its index.
        location: The expression that leads to `value`, for error messages.

    Returns:
        Data that `json.dumps` accepts.

    Raises:
        ValueError: If `value` contains a tracer, a callable or an unsupported type.
    """

    def encode_child(child: object, suffix: str = "") -> Any:
        return encode_value(child, add_array, location + suffix)

    if isinstance(value, jax.Array):
        require_concrete(value, f"{location} is traced. Return it from `jit`, and save it outside.")
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": [str(jax.random.key_impl(value)), encode_child(jax.random.key_data(value))]}
    if isinstance(value, np.generic):
        return {"scalar": encode_child(np.asarray(value))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":  # NumPy would pickle these
        items = [item if type(item) is str else encode_child(item, "[i]") for item in value.flat]
        return {"objects": [value.shape, items]}
    if isinstance(value, np.ndarray | jax.Array):
        return {"array": add_array(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if class_name := get_stored_names().get(type(value)):
        attributes = SCHEMAS[class_name].attributes.items()
        fields = {key: encode_child(getattr(value, name), f".{name}") for key, name in attributes}
        return {"class": [class_name, fields]}
    if type(value) in (list, tuple):
        items = [encode_child(item, f"[{index}]") for index, item in enumerate(value)]
        return {type(value).__name__: items}
    if isinstance(value, Mapping):
        items = [[encode_child(key), encode_child(value[key], f"[{key!r}]")] for key in value]
        return {"dict": items}
    if callable(value):
        raise ValueError(
            f"cannot save {location}, which is a callable. Remove it: save a fit whose Q-function "
            "calls user code as `dataclasses.replace(fit, q=None)`."
        )
    raise ValueError(
        f"cannot save {location}, which has type {type(value).__name__}. A file holds episodes, "
        "results, arrays, numbers and strings, and built-in dicts, lists and tuples of those."
    )


def decode_value(node: Any, read_array: Callable[[int], np.ndarray]) -> Any:
    """Invert `encode_value`.

    Args:
        node: A node of the manifest.
        read_array: Returns the array with an index.

    Returns:
        The value. A field that was added after the file was written takes its default.

    Raises:
        NewerFormatError: If `node` has an unknown kind, class or field.
    """
    if not isinstance(node, dict):
        return node
    decode_child = functools.partial(decode_value, read_array=read_array)
    ((kind, content),) = node.items()
    match kind:
        case "array":
            return read_array(content)
        case "scalar":
            return decode_child(content)[()]
        case "key":
            implementation, key_data = content
            return jax.random.wrap_key_data(decode_child(key_data), impl=implementation)
        case "objects":
            shape, items = content
            return np.fromiter(map(decode_child, items), object).reshape(shape)
        case "list":
            return list(map(decode_child, content))
        case "tuple":
            return tuple(map(decode_child, content))
        case "dict":
            return {decode_child(key): decode_child(item) for key, item in content}
        case "class":
            class_name, fields = content
            return _build_instance(class_name, {key: decode_child(fields[key]) for key in fields})
    raise NewerFormatError(f"unknown kind of value {kind!r}")


def _build_instance(class_name: str, fields: dict[str, Any]) -> Any:
    if class_name not in SCHEMAS:
        raise NewerFormatError(f"unknown class {class_name!r}")
    schema = SCHEMAS[class_name]
    if unknown_fields := fields.keys() - schema.attributes.keys():
        raise NewerFormatError(f"unknown field {min(unknown_fields)!r} of {class_name}")
    return schema.resolve_class()(**{schema.attributes[key]: fields[key] for key in fields})
