"""A block and its derivative, written out as C++.

The code is written in terms of ``Real``, ``Mask``, ``splat``, ``choose``, ``negate``, ``multiply_add`` and the
functions of ``op::``, which each platform's header defines: a ``Real`` is a SIMD vector of neurons on a CPU, and one
neuron elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from ..circuit.core import Arrays, Block, Function, UnavailableError
from ..circuit.operations import CALLS, COPIES, CUSTOM_CALLS, LOGICAL, SPELLINGS
from ..circuit.terms import Term

_TRUNCATED = "choose({0} < splat(0), op::ceil({0}), op::floor({0}))"
# Not a scalar: on one, a sum over neurons or trials would pass for an elementwise operation.
_PROBE = jax.ShapeDtypeStruct((3, 5), jnp.float32)


def block_source(block: Block, backward: bool = True) -> str:
    """The body of a C++ struct with the block's function.

    ``k`` holds the constants, ``s`` the state and ``in`` the ports. ``forward`` advances ``s`` and writes ``out``.
    ``backward`` takes the state *before* the step, turns ``ds`` from the later state's gradient into this one's, writes
    the ports' gradient to ``d_in``, and adds to ``dk``.
    """
    counts = map(len, (block.constants, block.rest, block.ports, block.outputs))
    try:
        return _source(block.function, *counts, backward, jnp.result_type(float))
    except UnavailableError as error:
        raise UnavailableError(f"{block.label} {error}") from None


@lru_cache(maxsize=128)
def _source(function: Function, constants: int, states: int, taken: int, sent: int, backward: bool, _: np.dtype) -> str:
    """Each kind of block is traced once. The last argument tells apart traces with and without 64-bit floats."""

    def step(k: Arrays, s: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
        probed = Block(function, 1, (), (), k)
        return probed.step(s, ports, jnp.zeros(_PROBE.shape, _PROBE.dtype))

    def pull_back(k: Arrays, s: Arrays, ports: Arrays, ds: Arrays, d_outputs: Arrays, dk: Arrays) -> tuple[Arrays, ...]:
        more, ds, d_ports = jax.vjp(step, k, s, ports)[1]((ds, d_outputs))
        return tuple(map(jax.lax.add, dk, more)), ds, d_ports

    k, dk = _elements("k", "dk", constants)
    s, ds = _elements("s", "ds", states)
    ports, d_ports = _elements("in", "d_in", taken)
    outputs, d_outputs = _elements("out", "d_out", sent)
    source = f"""\
  static constexpr int CONSTANTS = {constants}, STATES = {states}, PORTS = {taken}, OUTPUTS = {sent};
  ST_INLINE static void forward(const Real* k, Real* s, const Real* in, Real* out) {{
{_body(step, (k, s, ports), s + outputs)}
  }}
"""
    if backward:
        source += f"""\
  ST_INLINE static void backward(const Real* k, const Real* s, const Real* in, Real* ds, const Real* d_out, Real* d_in,
                                 Real* dk) {{
{_body(pull_back, (k, s, ports, ds, d_outputs, dk), dk + ds + d_ports)}
  }}
"""
    return source


def headers(kinds: Iterable[type[Term]]) -> list[str]:
    """The texts that hold these terms' twins, each once."""
    files = {kind.header(): kind for kind in kinds}
    for file, kind in files.items():
        if not file.exists():
            raise UnavailableError(f"the term {kind.__name__} has no twin in C++, which would be in {file.name}")
    return [file.read_text(encoding="utf-8") for file in files]


def _elements(array: str, gradient: str, count: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(f"{array}[{i}]" for i in range(count)), tuple(f"{gradient}[{i}]" for i in range(count))


def _body(function: Callable[..., Any], arguments: tuple, results: Sequence[str]) -> str:
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # A mesh would add operations.
            closed = jax.make_jaxpr(function)(*jax.tree.map(lambda _: _PROBE, arguments))
    except (TypeError, ValueError) as error:
        raise UnavailableError(f"does not treat each neuron alone ({str(error).splitlines()[0]})") from error
    writer = _Writer()
    # Copies, because the results overwrite the arrays that the arguments are read from.
    values = writer.call(closed, [writer.define("Real", name) for name in jax.tree.leaves(arguments)])
    writer.lines += [f"{result} = {value};" for result, value in zip(results, values, strict=True)]
    return "\n".join(f"    {line}" for line in writer.lines)


class _Writer:
    """Turns a jaxpr into one C++ definition an operation. Integers are held as floats."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._factors: dict[str, Sequence[str]] = {}  # Of each value that is a product.

    def define(self, kind: str, expression: str) -> str:
        name = f"x{len(self.lines)}"
        self.lines.append(f"const {kind} {name} = {expression};")
        return name

    def call(self, closed: ClosedJaxpr | Jaxpr, arguments: Sequence[str]) -> list[str]:
        jaxpr = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.constvars, map(_literal, getattr(closed, "consts", ())), strict=True))
        names.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Var | Literal) -> str:
            return _literal(variable.val) if isinstance(variable, Literal) else names[variable]

        for equation in jaxpr.eqns:
            inputs = [read(variable) for variable in equation.invars]
            if equation.primitive.name in (*CALLS, *CUSTOM_CALLS):
                outputs = self.call(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
            else:
                outputs = [self._operation(equation, inputs)]
            names.update(zip(equation.outvars, outputs, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _operation(self, equation: JaxprEqn, inputs: list[str]) -> str:
        name = equation.primitive.name
        expression = _spell(equation, inputs)
        if name == "stop_gradient":
            return expression
        if name in ("add", "add_any", "sub"):
            expression = self._fused(inputs[0], "-" if name == "sub" else "", inputs[1]) or expression
        result = self.define("Mask" if _is_bool(equation.outvars[0]) else "Real", expression)
        if name == "mul":
            self._factors[result] = inputs
        return result

    def _fused(self, first: str, sign: str, second: str) -> str | None:
        """A sum with a product in it, as one operation.

        A compiler would choose by how often the product is used, and so round the forward pass and its replay apart.
        """
        if first == second:  # As in x - stop_gradient(x), which must be exactly zero.
            return None
        if second in self._factors:
            return "multiply_add({}{}, {}, {})".format(sign, *self._factors[second], first)
        if first in self._factors:
            return "multiply_add({}, {}, {}{})".format(*self._factors[first], sign, second)
        return None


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


def _spell(equation: JaxprEqn, x: list[str]) -> str:
    name = equation.primitive.name
    if len(equation.outvars) == 1:
        result = equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
        flags = [_is_bool(variable) for variable in equation.invars]
        if name == "convert_element_type" and result.name not in ("float16", "bfloat16"):
            return _converted(x[0], flags[0], result)
        if name == "select_n" and flags[0]:
            return f"({x[0]} & {x[2]}) | (negate({x[0]}) & {x[1]})" if flags[1] else f"choose({x[0]}, {x[2]}, {x[1]})"
        if name == "integer_pow":
            product = " * ".join([x[0]] * abs(equation.params["y"])) or "splat(1)"
            return product if equation.params["y"] >= 0 else f"splat(1) / ({product})"
        if name == "div" and jnp.issubdtype(result, jnp.integer):
            return _TRUNCATED.format(f"{x[0]} / {x[1]}")
        if name in COPIES or name in ("broadcast_in_dim", "stop_gradient"):
            return x[0]
        if name in SPELLINGS and (name in ("eq", "ne") or any(flags) == (name in LOGICAL)):
            return SPELLINGS[name].format(*x)
    raise UnavailableError(f"uses the operation {name!r}, which has no C++ spelling here")


def _converted(x: str, is_bool: bool, dtype: np.dtype) -> str:
    if dtype == np.bool_:
        return x if is_bool else f"{x} != splat(0)"
    if is_bool:
        return f"choose({x}, splat(1), splat(0))"
    return _TRUNCATED.format(x) if jnp.issubdtype(dtype, jnp.integer) else x
