"""A network's step as one C++ file: runtime.h, the cells from the code generator, and the weights as constants."""

import json
import os
import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
from numpy.typing import ArrayLike

from ..backends.codegen import block_source, headers
from ..circuit.core import INPUT, Block, Circuit, UnavailableError
from ..circuit.terms import Term
from ..errors import InputError
from ..files import atomic
from ..model.drivers import exported
from .decision import Decision


def to_cpp(
    net: object,
    path: str | os.PathLike[str] | None = None,
    *,
    prefix: str = "snn",
    pool: str | None = None,
    population: int | None = None,
) -> str:
    """The network as C++ that needs no library and allocates nothing, also written to ``path`` if that is given.

    The file defines three ``extern "C"`` functions. The caller owns the state, and may keep several:

    - ``size_t snn_state_size(void)``: the bytes of one state, which must be aligned as a float is.
    - ``void snn_reset(void *state)``: puts it at rest, as at the start of a trial.
    - ``void snn_step(void *state, const float *inputs, float *outputs)``: one step of ``net.dt`` ms, from (F,) inputs
      to the (K,) outputs that ``predict`` gives for that step.

    For a ``Classifier``, or with ``pool``, there are two more:

    - ``void snn_open_window(void *state)``: forgets the outputs so far. Call it at the window's first step.
    - ``int snn_decide(const void *state, float *scores)``: the class that ``classify`` gives for the window so far.
      It also writes each class's score, unless ``scores`` is null.

    Args:
        net: a ``Stack`` or a ``Network`` of any cells. For a BrainPy network of your own, give its ``Trainer``.
        path: where to write the source.
        prefix: takes the place of "snn" in the functions' names, so that several networks can be linked together.
        pool, population: as for ``Classifier``, whose own are taken by default.

    Example:
        >>> import snn_trainer as st
        >>> net = st.Stack(st.Spiking(4, 8, recurrent=True), st.Readout(8, 2))
        >>> print(st.to_cpp(net, "net.cpp").splitlines()[0])
        // A spiking network, exported by snn_trainer. It takes 4 inputs and gives 2 outputs every 1 ms.
    """
    if not (isinstance(prefix, str) and prefix.isascii() and prefix.isidentifier()):
        raise InputError(f"prefix must be a C identifier: letters, digits and _, with no digit first. Not {prefix!r}.")
    circuit, driver = exported(net)
    source = circuit_source(circuit, driver.dt, prefix, Decision.of(net, pool, population))
    if path is not None:
        with atomic(path) as scratch:
            scratch.write_text(source, encoding="utf-8")
    return source


def circuit_source(circuit: Circuit, dt: float, prefix: str = "snn", decision: Decision | None = None) -> str:
    if circuit.dtype != "float32":
        raise InputError(f"The C++ export is float32 only, and the network is {circuit.dtype}.")
    writer = _SourceWriter(circuit)
    try:
        for index, block in enumerate(circuit.blocks):
            writer.add_block(index, block)
        return writer.source(dt, prefix, decision)
    except UnavailableError as error:
        raise InputError(f"This network cannot be written as C++: {error}.") from None


class _SourceWriter:
    """Collects the file's lines. Its identifiers are numbered, so a user's names appear only in comments."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.widths = circuit.widths()
        self.signals = {name: f"signal{index}" for index, name in enumerate(self.widths)}
        depths = circuit.depths()
        self.definitions: list[str] = []
        self.fields = [
            f"Signal<{self.widths[name]}, {depths.get(name, 0) + 1}> {field};  // {_quoted(name)}"
            for name, field in self.signals.items()
        ]
        self.reset: list[str] = []
        self.step = [f"s.{field}.advance();" for field in self.signals.values()]
        self.step.append(f"memcpy(s.{self.signals[INPUT]}.ago(0), inputs, {circuit.channels} * sizeof(float));")

    def add_block(self, index: int, block: Block) -> None:
        self.definitions.append(f"struct Cell{index} {{\n{block_source(block, backward=False)}}};")
        self.step += ["", f"// {', '.join(map(_quoted, block.outputs))}"]
        for number, port in enumerate(block.ports):
            values = f"s.ports + {number * block.width}"
            if port.bias is None or not np.any(port.bias):
                self.step.append(f"memset({values}, 0, {block.width} * sizeof(float));")
            else:
                bias = self.floats(np.broadcast_to(port.bias, block.width))
                self.step.append(f"memcpy({values}, {bias}, sizeof {bias});")
            self.step += [self.call(term, values, block.width) for term in port.terms]

        states = "nullptr"
        if block.rest:
            states = f"s.states{index}"
            self.fields.append(f"float states{index}[{block.width * len(block.rest)}];")
            rest = _by_neuron(block.rest, block.width)
            if rest.any():
                self.reset.append(f"memcpy({states}, {self.floats(rest)}, sizeof {states});")
        constants = self.floats(_by_neuron(block.constants, block.width))
        sent = ", ".join(f"s.{self.signals[name]}.ago(0)" for name in block.outputs)
        self.step += [
            f"float* const sent{index}[] = {{{sent}}};",
            f"step_neurons<Cell{index}>({block.width}, {constants}, {states}, s.ports, sent{index});",
        ]

    def call(self, term: Term, values: str, width: int) -> str:
        """The header of each kind of term has a function of its name."""
        target = f"Target{{{values}, {width}}}"
        table = term.table(self.widths.get(term.source, 0), width)
        integers = [*term.numbers(), *([] if table is None else np.asarray(table).tolist())]
        numbers = self.array("int32_t", [str(int(number)) for number in integers])
        if term.source is None:
            return f"{type(term).__name__}({target}, s.now, {numbers});"
        matrix = term.matrix()
        weights = "nullptr" if matrix is None else self.floats(matrix)
        return f"{type(term).__name__}({target}, s.{self.signals[term.source]}, {term.delay}, {numbers}, {weights});"

    def floats(self, values: ArrayLike) -> str:
        values = np.asarray(values, np.float32).ravel()
        if np.isnan(values).any():
            raise InputError("The network holds NaN, so it cannot be exported. Did its training diverge?")
        # NumPy prints the fewest digits that give the same float32 back.
        return self.array("float", [f"{value!s}f".replace("inff", "INFINITY") for value in values])

    def array(self, kind: str, items: list[str]) -> str:
        if not items:
            return "nullptr"
        name = f"table{len(self.definitions)}"
        rows = "\n".join(f"  {', '.join(items[first : first + 8])}," for first in range(0, len(items), 8))
        self.definitions.append(f"const {kind} {name}[] = {{\n{rows}\n}};")
        return name

    def source(self, dt: float, prefix: str, decision: Decision | None) -> str:
        width = 0
        copies = []
        for name in self.circuit.outputs:
            size = self.widths[name]
            copies.append(f"memcpy(outputs + {width}, s.{self.signals[name]}.ago(0), {size} * sizeof(float));")
            width += size
        if decision is not None:
            self.definitions.append(decision.definitions(width))
            self.fields.append("Window window;")
            copies.append("pool(s.window, outputs);")
        twins = re.findall(
            r"#ifdef ST_EXPORT\n(.*?)\n#else", "".join(headers(map(type, self.circuit.terms()))), re.DOTALL
        )
        definitions = "\n\n".join([*twins, *self.definitions])
        functions = sorted(set(re.findall(r"op::(\w+)", definitions)))
        return _FILE.format(
            channels=self.circuit.channels,
            width=width,
            dt=dt,
            prefix=prefix,
            deciding="" if decision is None else decision.summary(prefix, width),
            runtime=files(__package__).joinpath("runtime.h").read_text(encoding="utf-8"),
            functions="".join(map(_function, functions)),
            definitions=definitions,
            fields=_indented(self.fields),
            ports=max(1, *(block.width * len(block.ports) for block in self.circuit.blocks)),
            reset=_indented(self.reset),
            step=_indented([*self.step, "", *copies]),
        ) + ("" if decision is None else decision.functions(prefix, width))


def _by_neuron(arrays: Sequence[ArrayLike], width: int) -> np.ndarray:
    return np.array([np.broadcast_to(values, width) for values in arrays]).T


def _quoted(name: str) -> str:
    """ASCII on one line, and ending in a quotation mark, so that nothing in it can end or continue a comment."""
    return json.dumps(name).replace("??", "?\\u003f")


def _indented(lines: list[str]) -> str:
    return textwrap.indent("".join(f"{line}\n" for line in lines), "  ")


def _function(name: str) -> str:
    """One of the code generator's functions, from math.h."""
    spelled = "fabsf" if name == "abs" else f"{name}f"
    return f"template <class... X>\nReal {name}(X... x) {{ return {spelled}(x...); }}\n"


_FILE = """\
// A spiking network, exported by snn_trainer. It takes {channels} inputs and gives {width} outputs every {dt:g} ms.
//
//   size_t {prefix}_state_size(void);   The bytes of a state, which the caller owns and aligns as a float.
//   void {prefix}_reset(void* state);   Call it before each trial.
//   void {prefix}_step(void* state, const float* inputs, float* outputs);
{deciding}//
// C++11. It needs no library but C's own, allocates nothing, and writes only to the state and the outputs.
{runtime}
namespace {{

namespace op {{
{functions}}}  // namespace op

{definitions}

struct State {{
  Moment now;
  float ports[{ports}];  // The inputs of the neurons that are being stepped.
{fields}}};

}}  // namespace

extern "C" size_t {prefix}_state_size(void) {{ return sizeof(State); }}

extern "C" void {prefix}_reset(void* state) {{
  State& s = *static_cast<State*>(state);
  memset(&s, 0, sizeof s);
{reset}}}

extern "C" void {prefix}_step(void* state, const float* inputs, float* outputs) {{
  State& s = *static_cast<State*>(state);
{step}  ++s.now.step;
}}
"""
