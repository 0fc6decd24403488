"""Sizes of dynamic axes that remember how they were computed, so that a tape holds `x.shape[1] - 2` and not `6`."""

import ast
import operator
from collections.abc import Callable
from typing import Any, Self

OnEscape = Callable[[str, ast.expr, Any], Any]
"""Is told the operator, the expression and the value when a size becomes a plain Python value. Returns the value."""

MOST_NODES = 200
"""A sum that grows in a loop is no longer followed beyond this."""

ARITHMETIC: dict[str, type[ast.operator]] = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "truediv": ast.Div,
    "floordiv": ast.FloorDiv,
    "mod": ast.Mod,
    "pow": ast.Pow,
}
COMPARISONS: dict[str, type[ast.cmpop]] = {
    "eq": ast.Eq,
    "ne": ast.NotEq,
    "lt": ast.Lt,
    "le": ast.LtE,
    "gt": ast.Gt,
    "ge": ast.GtE,
}


class Followed:
    plain: Any
    code: ast.expr
    on_escape: OnEscape

    def __hash__(self) -> int:
        return hash(self.plain)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __neg__(self) -> Any:
        return follow(-self.plain, ast.UnaryOp(ast.USub(), self.code), self.on_escape)


class FollowedInt(Followed, int):
    pass


class FollowedFloat(Followed, float):
    pass


def follow(number: Any, code: ast.expr, on_escape: OnEscape) -> Any:
    if not isinstance(number, int | float) or sum(1 for _ in ast.walk(code)) > MOST_NODES:
        return number
    followed = FollowedInt(number) if isinstance(number, int) else FollowedFloat(number)
    followed.plain, followed.code, followed.on_escape = number, code, on_escape
    return followed


def _plain(number: Any) -> Any:
    return number.plain if isinstance(number, Followed) else number


def _code(number: Any) -> ast.expr:
    if isinstance(number, Followed):
        return number.code
    return ast.Constant(float(number) if isinstance(number, float) else number)


def _arithmetic(name: str, reflected: bool) -> Callable[[Followed, Any], Any]:
    def method(self: Followed, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = getattr(operator, name)(_plain(left), _plain(right))
        return follow(value, ast.BinOp(_code(left), ARITHMETIC[name](), _code(right)), self.on_escape)

    return method


def _comparison(name: str) -> Callable[[Followed, Any], Any]:
    def method(self: Followed, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        code = ast.Compare(self.code, [COMPARISONS[name]()], [_code(other)])
        return self.on_escape("bool", code, getattr(operator, name)(self.plain, _plain(other)))

    return method


def _conversion(kind: type) -> Callable[[Followed], Any]:
    def method(self: Followed) -> Any:
        code = ast.Call(ast.Name(kind.__name__), [self.code], [])
        return self.on_escape(kind.__name__, code, kind(self.plain))

    return method


for _name in ARITHMETIC:
    setattr(Followed, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(Followed, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in COMPARISONS:
    setattr(Followed, f"__{_name}__", _comparison(_name))
for _kind in (int, float, bool):
    setattr(Followed, f"__{_kind.__name__}__", _conversion(_kind))
