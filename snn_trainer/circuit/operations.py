"""The one table of elementwise operations: those that a block may hold, each with its spelling in C++."""

CHECKPOINTS = ("checkpoint", "remat2")
CALLS = ("jit", "pjit", "closed_call", *CHECKPOINTS)
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")  # These have derivatives of their own.
COPIES = frozenset({"copy", "copy_p", "name", "sharding_constraint", "reshard", "device_put", "optimization_barrier"})
LOGICAL = frozenset({"and", "or", "xor", "not"})

_FUNCTIONS = (
    "abs", "atan", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor", "log", "log1p", "sin", "sinh", "sqrt", "tan",
    "tanh",
)  # fmt: skip
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "gt": ">", "ge": ">=", "lt": "<",
              "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"}  # fmt: skip
SPELLINGS = {
    **{name: f"op::{name}({{0}})" for name in _FUNCTIONS},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "stop_gradient": "{0}",
    "neg": "-{0}",
    "not": "negate({0})",
    "square": "{0} * {0}",
    "one_minus_square": "(splat(1) - {0}) * (splat(1) + {0})",
    "pow": "op::pow({0}, {1})",
    "rem": "op::fmod({0}, {1})",
    "exp2": "op::pow(splat(2), {0})",
    "rsqrt": "splat(1) / op::sqrt({0})",
    "logistic": "splat(1) / (splat(1) + op::exp(-{0}))",
    "max": "choose(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "choose(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "clamp": "choose({1} < {0}, {0}, choose({1} > {2}, {2}, {1}))",
    "sign": "choose({0} > splat(0), splat(1), choose({0} < splat(0), splat(-1), {0}))",
    "is_finite": "op::abs({0}) < splat(INFINITY)",
    "heaviside_surrogate_gradient": "choose({0} >= splat(0), splat(1), splat(0))",  # BrainPy's own surrogates.
}
ELEMENTWISE = frozenset({*SPELLINGS, "convert_element_type", "select_n", "integer_pow"})
"""The spelling of the last three depends on their types or settings."""
