"""A Griffe extension that documents the constructor of a `@pytree` class as a dataclass's."""

from __future__ import annotations

from typing import Any

import griffe

_FIELD_FUNCTIONS = ("jaxfqe._core.pytree.static", "jaxfqe._core.pytree.host_only")


class PyTreeExtension(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        for decorator in cls.decorators:
            if decorator.callable_path == "jaxfqe._core.pytree.pytree":
                decorator.value = griffe.ExprName("dataclasses.dataclass")
        for attribute in cls.members.values():
            value = getattr(attribute, "value", None)
            if isinstance(value, griffe.ExprCall) and value.canonical_path in _FIELD_FUNCTIONS:
                options = {argument.name: argument.value for argument in value.arguments}
                factory = options.get("default_factory")
                attribute.value = (
                    griffe.ExprCall(factory, []) if factory else options.get("default")
                )
