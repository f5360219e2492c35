"""A cell and its derivative, written out as C++.

The code is written in terms of ``Real``, ``Mask``, ``splat``, ``choose`` and the functions of ``op::``, which each
platform's header defines: a ``Real`` is a SIMD vector of neurons on a CPU, and one neuron on a GPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .chain import Link


class UnavailableError(Exception):
    """The native back end cannot run this network here. The message says why."""


_SAME = ("copy", "copy_p", "stop_gradient", "broadcast_in_dim", "optimization_barrier")
_FUNCTIONS = (
    "abs", "atan", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor", "log", "log1p", "sin", "sinh", "sqrt", "tan",
    "tanh",
)  # fmt: skip
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "gt": ">", "ge": ">=", "lt": "<",
              "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"}  # fmt: skip
_SPELLINGS = {
    **dict.fromkeys(_SAME, "{0}"),
    **{name: f"op::{name}({{0}})" for name in _FUNCTIONS},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "neg": "-{0}",
    "not": "negate({0})",
    "square": "{0} * {0}",
    "one_minus_square": "(splat(1) - {0}) * (splat(1) + {0})",
    "pow": "op::pow({0}, {1})",
    "rsqrt": "splat(1) / op::sqrt({0})",
    "logistic": "splat(1) / (splat(1) + op::exp(-{0}))",
    "max": "choose(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "choose(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "choose({0} > splat(0), splat(1), choose({0} < splat(0), splat(-1), {0}))",
    "is_finite": "op::abs({0}) < splat(INFINITY)",
    "heaviside_surrogate_gradient": "choose({0} >= splat(0), splat(1), splat(0))",  # BrainPy's own surrogates.
}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# Not a scalar: on one, a sum over neurons or trials would pass for an elementwise operation.
_PROBE = jax.ShapeDtypeStruct((3, 5), jnp.float32)


def cell_source(link: Link) -> str:
    """The body of a C++ struct with the layer's cell.

    ``k`` holds the constants in the order of their sorted names, and ``s`` the state in the cell's own order.
    ``forward`` advances ``s`` and returns the output. ``backward`` takes the state *before* the step, turns ``ds``
    from the later state's gradient into this one's, adds to ``dk``, and returns the current's gradient.
    """
    cell, names = link.kind.cell, sorted(link.constants)

    def forward(k: list, s: list, current: jax.Array) -> tuple:
        constants = dict(zip(names, k, strict=True))
        state, output = Link(current, current, None, constants, link.kind).step(tuple(s), current)
        return list(state), output

    def backward(k: list, s: list, current: jax.Array, ds: list, d_output: jax.Array) -> tuple:
        return jax.vjp(forward, k, s, current)[1]((ds, d_output))

    k, dk = ([f"{array}[{i}]" for i in range(len(names))] for array in ("k", "dk"))
    s, ds = ([f"{array}[{i}]" for i in range(len(cell.state))] for array in ("s", "ds"))
    try:
        forward_body = _body(forward, [k, s, "current"], [*(f"{x} =" for x in s), "return"])
        results = [*(f"{x} +=" for x in dk), *(f"{x} =" for x in ds), "return"]
        backward_body = _body(backward, [k, s, "current", ds, "d_output"], results)
    except UnavailableError as error:
        raise UnavailableError(f"{type(cell).__name__}.step {error}") from None
    return f"""\
  static constexpr int CONSTANTS = {len(k)}, STATES = {len(s)};
  ST_INLINE static Real forward(const Real* k, Real* s, Real current) {{
{forward_body}
  }}
  ST_INLINE static Real backward(const Real* k, const Real* s, Real current, Real* ds, Real d_output, Real* dk) {{
{backward_body}
  }}
"""


def _body(function: Callable[..., Any], arguments: list, results: Sequence[str]) -> str:
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # A mesh would add operations.
            closed = jax.make_jaxpr(function)(*jax.tree.map(lambda _: _PROBE, arguments))
    except (TypeError, ValueError) as error:
        raise UnavailableError(f"does not treat each neuron alone ({str(error).splitlines()[0]})") from error
    writer = _Writer()
    # Copies, because the results overwrite the arrays that the arguments are read from.
    values = writer.call(closed, [writer.define("Real", name) for name in jax.tree.leaves(arguments)])
    writer.lines += [f"{result} {value};" for result, value in zip(results, values, strict=True)]
    return "\n".join(f"    {line}" for line in writer.lines)


class _Writer:
    """Turns a jaxpr into one C++ definition an operation. Integers are held as floats."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def define(self, kind: str, expression: str) -> str:
        name = f"x{len(self.lines)}"
        self.lines.append(f"const {kind} {name} = {expression};")
        return name

    def call(self, closed: Any, arguments: Sequence[str]) -> list[str]:
        jaxpr = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.constvars, map(_literal, getattr(closed, "consts", ())), strict=True))
        names.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> str:
            return _literal(variable.val) if isinstance(variable, Literal) else names[variable]

        for equation in jaxpr.eqns:
            inputs = [read(variable) for variable in equation.invars]
            if equation.primitive.name in _CALLS:
                outputs = self.call(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
            else:
                kind = "Mask" if _is_bool(equation.outvars[0]) else "Real"
                outputs = [self.define(kind, _spell(equation, inputs))]
            names.update(zip(equation.outvars, outputs, strict=True))
        return [read(variable) for variable in jaxpr.outvars]


def _is_bool(variable: Any) -> bool:
    return variable.aval.dtype == np.bool_


def _literal(value: Any) -> str:
    if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
        raise UnavailableError("uses an array from outside; return it from prepare() instead")
    value = np.asarray(value).item()
    if isinstance(value, bool):
        return f"(splat({int(value)}) > splat(0))"
    if math.isnan(value):
        return "splat(NAN)"
    if abs(value) > np.finfo(np.float32).max.item():
        return "splat(INFINITY)" if value > 0 else "splat(-INFINITY)"
    return f"splat({float(np.float32(value))!r}f)"


def _spell(equation: Any, x: list[str]) -> str:
    name, result = equation.primitive.name, equation.outvars[0]
    flags = [_is_bool(variable) for variable in equation.invars]
    whole = jnp.issubdtype(result.aval.dtype, jnp.integer)
    if len(equation.outvars) == 1:
        if name == "convert_element_type" and result.aval.dtype.name not in ("float16", "bfloat16"):
            if flags[0]:
                return x[0] if _is_bool(result) else f"choose({x[0]}, splat(1), splat(0))"
            if _is_bool(result):
                return f"{x[0]} != splat(0)"
            return f"choose({x[0]} < splat(0), op::ceil({x[0]}), op::floor({x[0]}))" if whole else x[0]
        if name == "select_n" and flags[0]:
            return f"({x[0]} & {x[2]}) | (negate({x[0]}) & {x[1]})" if flags[1] else f"choose({x[0]}, {x[2]}, {x[1]})"
        if name == "integer_pow":
            product = " * ".join([x[0]] * abs(equation.params["y"])) or "splat(1)"
            return product if equation.params["y"] >= 0 else f"splat(1) / ({product})"
        logical = name in ("and", "or", "xor", "not")
        typed_alike = name in (*_SAME, "eq", "ne") or any(flags) == logical
        if name in _SPELLINGS and typed_alike and not (whole and name == "div"):
            return _SPELLINGS[name].format(*x)
    raise UnavailableError(f"uses the operation {name!r}, which has no C++ spelling here")
