"""New kinds of term, which nothing in the package knows of."""

import ctypes
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from scipy.linalg import solve_triangular

import snn_trainer as st
from snn_trainer.circuit.terms import Dense, Term, static

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

TRIALS = toys.trials(6)
DIAGONAL = np.diag([4.0, 6.0, 3.0, 7.0, 5.0])


@pytest.fixture(scope="module")
def one_to_one(tmp_path_factory):
    """A projection whose product is the one that CONTRIBUTING.md adds."""
    folder = tmp_path_factory.mktemp("term")
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^cat >(\S+) <<'END'\n(.*?)^END$", page, re.DOTALL | re.MULTILINE):
        (folder / name).write_text(text)
    assert sorted(file.suffix for file in folder.iterdir()) == [".h", ".py"]
    sys.path.append(str(folder))
    kind = import_module("one_to_one").OneToOne
    sys.path.remove(str(folder))

    class Diagonal(st.Projection):
        def product(self, source, weights, delay):
            return kind(source, weights.diagonal()[None], delay)

    return Diagonal


def trainer(projection, backend="auto", **options):
    populations = {"a": st.Population(5, st.LIF(tau=3.0)), "out": st.Population(1, st.Leaky())}
    diagonal = {"weights": DIAGONAL, "mask": np.eye(5)}
    own = [projection("input", "a", **diagonal), projection("a", "a", delay=2.0, **diagonal)]
    net = st.Network(5, populations, [*own, st.Projection("a", "out")], "out", backend=backend)
    return st.Trainer(net, toys.sgd(0.1), TRIALS, **options)


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_a_new_product_trains_as_the_masked_matrix_does(one_to_one, backend):
    new, dense = trainer(one_to_one, backend), trainer(st.Projection, "loop")
    new.fit(3, progress=False)
    dense.fit(3, progress=False)
    assert new.backend == backend and not np.allclose(new.net.projections[1].weights, DIAGONAL, atol=1e-4)
    toys.assert_same(toys.weights(new.net), toys.weights(dense.net), 1e-5)


def test_a_new_product_is_counted_and_exported(one_to_one, tmp_path):
    new, dense = trainer(one_to_one), trainer(st.Projection)
    expected = dense.predict(TRIALS)[:, 0]
    assert new.cost(TRIALS)["synaptic_operations"] == dense.cost(TRIALS)["synaptic_operations"] > 0
    np.testing.assert_allclose(st.from_nir(st.to_nir(new.net), dt=1.0).run(TRIALS.inputs)[:, 0], expected, atol=1e-5)

    st.to_cpp(new.net, tmp_path / "net.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", "net.cpp", "-o", "net.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "net.so"))
    state, outputs = ctypes.create_string_buffer(library.snn_state_size()), np.zeros_like(expected)
    library.snn_reset(state)
    for x, y in zip(np.array(TRIALS.inputs[:, 0], np.float32), outputs, strict=True):
        library.snn_step(state, x.ctypes, y.ctypes)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


class Tiring(Term):
    """Each source's weights are halved whenever it sends."""

    source: str = static()
    weights: jax.Array
    delay: int = static(default=0)

    def __call__(self, past, moment, width):
        return jnp.einsum("bi,bij->bj", past(self.delay), self.weights)

    def rest(self, trials):
        return jnp.broadcast_to(self.weights, (trials, *self.weights.shape))

    def at(self, state):
        return Tiring(self.source, state, self.delay)

    def advance(self, state, past, sent):
        return state * 0.5 ** past(self.delay)[..., None]


def test_a_term_with_a_state_runs_on_the_loop_and_is_refused_elsewhere():
    class Depressing(st.Projection):
        def product(self, source, weights, delay):
            return Tiring(source, weights, delay)

    def make(**options):
        populations = {"out": st.Population(5, st.Leaky(tau=1e-3))}
        net = st.Network(5, populations, [Depressing("input", "out", weights=DIAGONAL)], "out")
        return st.Trainer(net, **options)

    x = np.float32(TRIALS.inputs)
    expected = (x * 0.5 ** (x.cumsum(0) - x)) @ DIAGONAL
    plain = make()
    stream = plain.stream()
    for outputs in (plain.predict(st.Trials(x)), make(remat=6).predict(st.Trials(x)), [stream(now) for now in x]):
        np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert plain.backend == "loop"
    for refused in (make(backend="native").predict, plain.cost, lambda _: st.to_cpp(plain), lambda _: st.to_nir(plain)):
        with pytest.raises(st.InputError, match="Tiring has a state"):
            refused(st.Trials(x))
    with pytest.raises(st.InputError, match="through a tiring"):
        make(rule="eprop")


class Solved(Term):
    primitive = "triangular_solve"

    @classmethod
    def read(cls, params, shape, source, delay, weights):
        return Dense(source, jax.lax.linalg.triangular_solve(weights, jnp.eye(shape[0]), lower=params["lower"]), delay)


def test_a_kind_of_term_is_read_from_its_primitive_in_a_users_network():
    class Whitening(toys.Linear):
        def update(self, x):
            return jax.lax.linalg.triangular_solve(self.w.value + 3 * jnp.eye(5), x, lower=True)

    own = st.Trainer(Whitening(5, 5), backend="native")
    inverse = solve_triangular(np.asarray(own.net.w.value) + 3 * np.eye(5), np.eye(5), lower=True)
    np.testing.assert_allclose(own.predict(st.Trials(TRIALS.inputs)), TRIALS.inputs @ inverse, atol=1e-5)
