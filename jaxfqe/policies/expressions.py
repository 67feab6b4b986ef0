"""Expressions on named columns, in a subset of Python's syntax. They are never executed as code."""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from jaxfqe._core.formatting import format_list, format_value

MAX_LENGTH, MAX_DEPTH, MAX_LAG = 10_000, 100, 20

_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_ORDERINGS: dict[type[ast.cmpop], Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_UNARY_FUNCTIONS: dict[str, Any] = {"abs": np.abs, "round": np.round}
_REDUCTIONS = {"min": np.minimum, "max": np.maximum}
_SYNTAX = (
    "Use comparisons, `in`, `is None`, + - * / // % **, and, or, not, `x if condition else y`, "
    "abs(x), round(x), min(x, y), max(x, y), previous(name, lag) and column('name')."
)


class Variable(NamedTuple):
    """A column's value `lag` steps ago, or the element at `element_index` of that value."""

    name: str
    lag: int = 0
    element_index: int | None = None


class Values(NamedTuple):
    """Numbers or text at n rows, or a scalar for all rows."""

    array: Shaped[np.ndarray, "*n"]
    is_missing: Bool[np.ndarray, "*n"] = np.zeros((), bool)
    labels: frozenset[str] | None = None  # every text that occurs in a column

    @property
    def is_text(self) -> bool:
        return self.array.dtype.kind in "UT"


@dataclasses.dataclass(frozen=True)
class Expression:
    """A parsed expression.

    A missing value equals no other value, as `None` in Python. Arithmetic and ordering propagate
    it, and `and`, `or` and conditions follow Kleene's three-valued logic.
    """

    tree: ast.expr

    @classmethod
    def from_text(cls, text: str) -> Expression:
        """Parse `text`, or raise `ValueError`."""
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it has {len(text):,} characters, but the limit is {MAX_LENGTH:,}.")
        depth_error = ValueError(f"it is nested more than {MAX_DEPTH} levels deep.")
        try:
            with warnings.catch_warnings(action="ignore"):  # of escape sequences in text
                tree = ast.parse(" ".join(text.strip().splitlines()), mode="eval").body
        except SyntaxError as error:
            location = f" at character {error.offset}" if error.offset else ""
            raise ValueError(
                f"its syntax is invalid{location} ({error.msg}). Write it as in "
                "\"'drug' if age > 50 else 'none'\", with column('name') for a name with spaces."
            ) from None
        except (RecursionError, MemoryError):
            raise depth_error from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise depth_error
        return cls(tree)

    def evaluate(
        self, get_values: Callable[[Variable], Values], component: tuple[int, int] = (0, 1)
    ) -> Values:
        """Evaluate the expression at all rows.

        Args:
            get_values: Looks up a variable. It is called for the variables of every branch.
            component: The index and the size of the tuples of which a result is one element.

        Raises:
            ValueError: If the expression has an unsupported construct, or mixes text and numbers.
        """
        with np.errstate(all="ignore"):  # a result that is not finite is marked as missing
            return _Evaluator(get_values).evaluate_result(self.tree, component)


@dataclasses.dataclass(frozen=True)
class _Evaluator:
    get_values: Callable[[Variable], Values]

    def evaluate_result(self, node: ast.expr, component: tuple[int, int]) -> Values:
        index, size = component
        if isinstance(node, ast.IfExp):
            branches = (self.evaluate_result(each, component) for each in (node.body, node.orelse))
            return _select(self._evaluate_condition(node.test), *branches)
        elements = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        if len(elements) != size:
            raise ValueError(f"{_quote(node)} has size {len(elements)}, but must have size {size}.")
        return self._evaluate(elements[index])

    def _evaluate(self, node: ast.expr) -> Values:
        match node:
            case ast.Constant(str(text)):
                return Values(np.asarray(text))
            case ast.Constant(int(number) | float(number)) if abs(number) < 1e308:
                is_int64 = isinstance(number, int) and number < 2**63
                return Values(np.asarray(number, np.int64 if is_int64 else float))
            case ast.IfExp():
                return self.evaluate_result(node, (0, 1))
            case ast.BoolOp(boolean_operator, operands):
                conditions = list(map(self._evaluate_condition, operands))
                return _combine(conditions, isinstance(boolean_operator, ast.Or))
            case ast.UnaryOp(ast.Not(), operand):
                return _negate(self._evaluate_condition(operand))
            case ast.UnaryOp(sign, operand) if type(sign) in _ARITHMETIC:
                return self._apply(_ARITHMETIC[type(sign)], operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in _ARITHMETIC:
                return self._apply(_ARITHMETIC[type(symbol)], left, right)
            case ast.Compare(left, symbols, others):
                comparisons = map(self._compare, [left, *others], symbols, others)
                return _combine(list(comparisons), False)
            case ast.Call(ast.Name(name), [operand], []) if name in _UNARY_FUNCTIONS:
                return self._apply(_UNARY_FUNCTIONS[name], operand)
            case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name in _REDUCTIONS:
                return self._apply(lambda *x: functools.reduce(_REDUCTIONS[name], x), *operands)
        return self.get_values(_parse_variable(node))

    def _evaluate_condition(self, node: ast.expr) -> Values:
        values = self._evaluate(node)
        if values.is_text:
            raise ValueError(f"{_quote(node)} is text, not a condition. Compare it with `==`.")
        return Values(values.array != 0, values.is_missing)

    def _apply(self, function: Callable[..., np.ndarray], *nodes: ast.expr) -> Values:
        operands = [_require_numbers(self._evaluate(node), node) for node in nodes]
        array = np.asarray(function(*(operand.array.astype(float) for operand in operands)))
        masks = (operand.is_missing for operand in operands)
        return Values(array, functools.reduce(operator.or_, masks, ~np.isfinite(array)))

    def _compare(self, left: ast.expr, symbol: ast.cmpop, right: ast.expr) -> Values:
        values = self._evaluate(left)
        if type(symbol) in _ORDERINGS:
            values = _require_numbers(values, left)
            other = _require_numbers(self._evaluate(right), right)
            result = _ORDERINGS[type(symbol)](*_match_precision(values.array, other.array))
            return Values(result, values.is_missing | other.is_missing)
        match symbol, right:
            case (ast.Eq() | ast.NotEq(), _) | (ast.Is() | ast.IsNot(), ast.Constant(None)):
                candidates = [right]
            case ast.In() | ast.NotIn(), ast.Tuple(elements) | ast.List(elements) | ast.Set(
                elements
            ):
                candidates = elements
            case _:
                raise ValueError(
                    f"{_quote(ast.Compare(left, [symbol], [right]))} is not supported. Follow `in` "
                    "with a list such as ['a', 'b'], and `is` with None."
                )
        masks = (self._is_equal(values, left, candidate) for candidate in candidates)
        result = Values(functools.reduce(operator.or_, masks, np.zeros((), bool)))
        return _negate(result) if isinstance(symbol, ast.NotEq | ast.NotIn | ast.IsNot) else result

    def _is_equal(self, values: Values, node: ast.expr, other_node: ast.expr) -> np.ndarray:
        if isinstance(other_node, ast.Constant) and other_node.value is None:
            return values.is_missing
        other = self._evaluate(other_node)
        if values.is_text and other.is_text:
            _require_known_label(values, node, other)
            _require_known_label(other, other_node, values)
        else:
            values, other = _require_numbers(values, node), _require_numbers(other, other_node)
        is_equal = operator.eq(*_match_precision(values.array, other.array))
        return np.asarray(is_equal & ~values.is_missing & ~other.is_missing)


def _parse_variable(node: ast.expr) -> Variable:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("column"), [ast.Constant(str(name))], []):
            return Variable(name)
        case ast.Subscript(operand, ast.Constant(int(index))):
            if (variable := _parse_variable(operand)).element_index is None:
                return variable._replace(element_index=int(index))
        case ast.Call(ast.Name("previous"), [operand, *lags], []) if len(lags) <= 1:
            variable = _parse_variable(operand)
            lag = getattr(lags[0], "value", None) if lags else 1
            if type(lag) is not int or not 1 <= lag <= MAX_LAG - variable.lag:
                raise ValueError(f"the lag in {_quote(node)} must be from 1 to {MAX_LAG}.")
            return variable._replace(lag=variable.lag + lag)
    raise ValueError(f"{_quote(node)} is not supported. {_SYNTAX}")


def _quote(node: ast.expr) -> str:
    return format_value(node.value if isinstance(node, ast.Constant) else ast.unparse(node))


def _negate(condition: Values) -> Values:
    return Values(~condition.array, condition.is_missing)


def _combine(conditions: list[Values], is_disjunction: bool) -> Values:
    """Apply `or` or `and`, whose result is known if one known operand decides it."""
    is_decided = has_missing = np.zeros((), bool)
    for condition in conditions:
        is_decided = is_decided | (condition.array == is_disjunction) & ~condition.is_missing
        has_missing = has_missing | condition.is_missing
    return Values(is_decided == is_disjunction, has_missing & ~is_decided)


def _select(condition: Values, if_true: Values, if_false: Values) -> Values:
    arrays = if_true.array, if_false.array
    if if_true.is_text != if_false.is_text:  # as in "'none' if age < 18 else 10"
        arrays = if_true.array.astype(str), if_false.array.astype(str)
    is_missing = np.where(condition.array, if_true.is_missing, if_false.is_missing)
    return Values(np.where(condition.array, *arrays), is_missing | condition.is_missing)


def _require_numbers(values: Values, node: ast.expr) -> Values:
    """Convert text such as the labels "1" and "2" of a categorical column to numbers."""
    if not values.is_text:
        return values
    try:
        return Values(
            np.where(values.is_missing, "0", values.array).astype(float), values.is_missing
        )
    except ValueError:
        raise ValueError(
            f"{_quote(node)} is text, but is used as a number. Compare text with `==` or `in`, "
            "and with quoted text."
        ) from None


def _require_known_label(column: Values, node: ast.expr, constant: Values) -> None:
    """Raise for a constant that `column` never equals, which is most likely misspelled."""
    if column.labels and constant.array.ndim == 0 and constant.array.item() not in column.labels:
        raise ValueError(
            f"{_quote(node)} is never {format_value(constant.array.item())}. "
            f"Its values are {format_list(sorted(column.labels))}."
        )


def _match_precision(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round two float operands alike, so that a float32 column can equal the constant 0.1."""
    if left.dtype.kind == right.dtype.kind == "f":
        dtype = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        return left.astype(dtype), right.astype(dtype)
    return left, right
