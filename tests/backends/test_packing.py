"""A step in packed form gives what it gave, and its program does not grow with the number of small arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import snn_trainer as st
from snn_trainer.backends.packing import packed
from snn_trainer.backends.packs import Packs


def moved_and_reduced(x):
    row = jnp.pad(x.reshape(-1), (2, 3), constant_values=1.5)
    cut = jax.lax.pad(row, 0.25, [(-1, 2, 0)])[1::2]
    first, second = jnp.split(jnp.stack([cut, -cut], axis=1).T, 2)
    sums = jnp.abs(x).max(initial=0), jnp.square(x).sum(), x.min(), (x > 0).sum(), jnp.isfinite(x).all(), (x > 2).any()
    sums += (x > 99).max(), x.astype(jnp.int32).min(), x.astype(jnp.bfloat16).max()
    return jnp.where(first > 0, first**2, jnp.exp(second)), jnp.atleast_2d(x).sum(0), x.astype(jnp.int32) // 2, sums


def adam_step(*arrays):
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    return rule.update(jax.grad(lambda xs: sum(jnp.sin(x).sum() for x in xs))(arrays), rule.init(arrays), arrays)


@pytest.mark.parametrize("function", [lambda *arrays: list(map(moved_and_reduced, arrays)), adam_step])
def test_it_equals_the_plain_function(function):
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (7,), (7,), (3, 5), (40, 33), (2, 3, 4), (130, 130)]
    arrays = [jnp.asarray(3 * rng.normal(size=shape), jnp.float32) for shape in shapes]
    packs = Packs(arrays)
    found = jax.jit(packed(lambda given: function(*packs.unpack(given))))(packs.pack(arrays))
    for ours, plain in zip(*map(jax.tree.leaves, (found, jax.jit(function)(*arrays))), strict=True):
        assert jax.typeof(ours) == jax.typeof(plain)
        np.testing.assert_allclose(np.float64(ours), np.float64(plain), rtol=1e-5, atol=1e-6)


def test_the_update_of_many_populations_has_about_as_many_operations_as_that_of_few(monkeypatch):
    def operations(count):
        populations = {f"p{i}": st.Population(6 + i, st.LIF()) for i in range(count)}
        populations["out"] = st.Population(2, st.Leaky())
        names = ["input", *populations]
        net = st.Network(5, populations, list(map(st.Projection, names, names[1:])), "out", calibrate=False)
        with pytest.raises(Lowered) as caught:
            st.Trainer(net).train(np.ones((6, 3, 5)), np.ones((3, 2)))
        return sum(caught.value.args[0].count(f"stablehlo.{name} ") for name in ("multiply", "add", "select", "reduce"))

    class Lowered(Exception):
        pass

    def show(program, received):
        raise Lowered(program.as_text())

    monkeypatch.setattr("snn_trainer.training.compiled.compile_unless_stopped", show)
    assert operations(12) < 1.2 * operations(3)
