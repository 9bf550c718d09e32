"""The expressions of `forbid`. Python's parser reads them, but `eval` never runs them."""

import ast
import json
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from rungway.spec.errors import suggest
from rungway.spec.space import ChoiceParameter, Parameter

_Term = Callable[[Mapping[str, Any]], Any]

_WORDS = {"true": True, "false": False, "null": None}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # In floats, so that 9 ** 9 ** 9 overflows and does not run for hours.
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "len": len, "max": max, "min": min}
_SYNTAX = "use parameters, numbers, quoted text, lists, + - * / // % **, comparisons, and, or, not"
_COMMON_MISTAKES = ". Equality is ==, and a name such as `lambda` goes in backticks"


class RuleError(ValueError):
    pass


class ForbidRule:
    """A test that forbids configurations. An absent parameter never makes it true."""

    def __init__(self, text: str, space: Mapping[str, Parameter]) -> None:
        self.text = text
        self.names: set[str] = set()
        self._space = space
        self._quoted: dict[str, str] = {}
        source = re.sub("`([^`]*)`", self._unquote, " ".join(text.splitlines()).strip())
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source, mode="eval").body
        except (SyntaxError, ValueError, MemoryError) as error:
            cause = getattr(error, "msg", error)
            raise RuleError(f"cannot be read ({cause}); {_SYNTAX}{_COMMON_MISTAKES}") from None
        self._term = self._compile(tree)
        if isinstance(tree, ast.BinOp | ast.Call | ast.List | ast.Tuple) or not self.names:
            raise RuleError("must be a test of parameters, such as batch_size * width > 4096")

    def holds(self, params: Mapping[str, Any]) -> bool | None:
        """Evaluate the rule. Return None if it depends on an absent or ill-typed value."""
        return _truth(self._term, params)

    def _unquote(self, quoted: re.Match[str]) -> str:
        """Replace a name in backticks by an identifier that Python can parse."""
        name = f"__quoted_{len(self._quoted)}"
        self._quoted[name] = quoted[1]
        return f" {name} " if quoted.start() else f"{name} "

    def _compile(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value=None | int() | float() | str() as value):
                return lambda _: value
            case ast.Name(id=word) if word in _WORDS and word not in self._space:
                return lambda _: _WORDS[word]
            case ast.Name() | ast.Attribute():
                return operator.itemgetter(self._parameter(node))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                terms = [self._compile(item) for item in items]
                return lambda params: [term(params) for term in terms]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                term = self._compile(operand)
                return lambda params: not term(params)
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _ARITHMETIC:
                return _on_numbers(_ARITHMETIC[type(sign)], [self._compile(operand)])
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
                terms = [self._compile(left), self._compile(right)]
                return _on_numbers(_ARITHMETIC[type(sign)], terms)
            case ast.BoolOp(op=joint, values=parts):
                return _joined([self._compile(part) for part in parts], isinstance(joint, ast.Or))
            case ast.Compare(ops=signs) if all(type(sign) in _COMPARISONS for sign in signs):
                return self._comparison(node)
            case ast.Call(func=ast.Name(id=name), args=given, keywords=[]) if name in _FUNCTIONS:
                terms = [self._compile(argument) for argument in given]
                return lambda params: _FUNCTIONS[name](*(term(params) for term in terms))
        raise RuleError(
            f"cannot hold {ast.unparse(node)[:60]!r}; {_SYNTAX}, and {', '.join(_FUNCTIONS)}"
        )

    def _name(self, node: ast.expr) -> str:
        written = ast.unparse(node)
        return self._quoted.get(written, written)

    def _parameter(self, node: ast.expr) -> str:
        name = self._name(node)
        if name not in self._space:
            raise RuleError(
                f"{name[:60]} is not a parameter; {suggest(name, self._space)} "
                "(text goes in quotes, and a name with - or / in `backticks`)"
            )
        self.names.add(name)
        return name

    def _comparison(self, node: ast.Compare) -> _Term:
        sides = [node.left, *node.comparators]
        terms = [self._compile(side) for side in sides]
        for sign, left, right in zip(node.ops, sides, sides[1:], strict=False):
            is_equality = isinstance(sign, ast.Eq | ast.NotEq)
            if is_equality or isinstance(right, ast.List | ast.Tuple):
                self._check_values(left, right)
            if is_equality:
                self._check_values(right, left)
        links = [
            _linked(_COMPARISONS[type(sign)], left, right)
            for sign, left, right in zip(node.ops, terms, terms[1:], strict=False)
        ]
        return _joined(links, decisive=False)

    def _check_values(self, named: ast.expr, other: ast.expr) -> None:
        """Reject a constant that the parameter never takes, which would forbid nothing or all."""
        name = self._name(named)
        if (parameter := self._space.get(name)) is None:
            return
        for item in getattr(other, "elts", [other]):
            if not isinstance(item, ast.Constant):
                continue
            if isinstance(parameter, ChoiceParameter):
                if item.value not in parameter.values:
                    known = ", ".join(map(json.dumps, parameter.values))[:200]
                    raise RuleError(f"{name} is never {item.value!r}, but one of {known}")
            elif isinstance(item.value, str):
                raise RuleError(f"{name} is a number; drop the quotes of {item.value!r}")


def _truth(term: _Term, params: Mapping[str, Any]) -> bool | None:
    try:
        return bool(term(params))
    except (KeyError, TypeError, ValueError):
        return None


def _linked(compare: Callable[[Any, Any], Any], left: _Term, right: _Term) -> _Term:
    return lambda params: compare(left(params), right(params))


def _joined(terms: list[_Term], decisive: bool) -> _Term:
    """Join terms with `or` (`decisive` is True) or `and` (False), in three-valued logic."""

    def evaluate(params: Mapping[str, Any]) -> bool:
        truths = [_truth(term, params) for term in terms]
        if decisive in truths:
            return decisive
        if None in truths:
            raise KeyError
        return not decisive

    return evaluate


def _on_numbers(operation: Callable[..., Any], terms: list[_Term]) -> _Term:
    def evaluate(params: Mapping[str, Any]) -> Any:
        values = [term(params) for term in terms]
        if not all(isinstance(value, int | float) for value in values):
            raise TypeError  # Text and lists multiply into any amount of memory.
        try:
            return operation(*values)
        except ArithmeticError:
            return math.inf

    return evaluate
