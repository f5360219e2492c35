"""Trains on two host devices beside one, and prints what test_parallel.py compares."""

import json

import snn_trainer as st

st.parallel.use_devices(2)

import brainpy as bp  # noqa: E402
import jax  # noqa: E402
import toys  # noqa: E402

from snn_trainer.backends.cpu import runner as cpu  # noqa: E402

shares = []


def spying(call, name, shapes, trained, *arrays, kernel=cpu._Call.kernel):
    jax.debug.callback(lambda lengths: shares.append(lengths.tolist()), arrays[1])
    return kernel(call, name, shapes, trained, *arrays)


def losses(make, devices, **options):
    trainer = st.Trainer(make(), data=toys.trials(12), batch_size=5, devices=devices, **options)
    with toys.compiles() as seen:
        history = trainer.fit(2, progress=False)
    scores = [trainer.evaluate(toys.trials(7))["loss"], float(trainer.predict(toys.trials(7)).sum())]
    return {"losses": [*history.batch_loss, *history.grad_norm, *scores], "compiles": len(seen)}


def own():
    with bp.math.training_environment(dt=1.0):
        neurons = bp.dyn.Lif(4, V_rest=0.0, V_reset=0.0, V_th=0.1)
        return bp.Sequential(toys.Linear(4, 5), neurons, bp.dnn.Dropout(0.8), toys.Linear(1, 4))


CASES = {
    "native": (lambda: toys.stack(1, "native", dropout=0.2), {}),
    "loop": (lambda: toys.stack(1, "loop", dropout=0.2), {"micro_batch": 4, "remat": 8}),
    "own": (own, {}),
}
results = {name: [losses(make, devices, **options) for devices in (1, 2)] for name, (make, options) in CASES.items()}
cpu._Call.kernel = spying
st.Trainer(toys.stack(1, "native"), data=toys.trials(6), devices=2).fit(1, progress=False)
jax.effects_barrier()
print(json.dumps({**results, "shares": shares}))
