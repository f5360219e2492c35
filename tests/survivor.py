"""A run with dropout, noise, augmentation and a schedule, for tests that stop and resume it."""

import sys

import brainpy as bp
import toys

import snn_trainer as st

VALIDATION = toys.trials(6, classes=2, seed=1)


def make(backend="native", lr=0.02, data_seed=0, **options):
    net = toys.stack(2, backend, dropout=0.2, noise=0.1)
    opt = bp.optim.Adam(lr=bp.optim.StepLR(lr, 2, 0.99))
    data = toys.trials(14, classes=2, seed=data_seed)
    return st.Classifier(net, opt, data, batch_size=4, augment=st.Augment(drop=0.1), **options)


def fit(trainer, epochs, run, **options):
    return trainer.fit(epochs, validation=VALIDATION, run=run, progress=False, **options)


if __name__ == "__main__":
    fit(make(), int(sys.argv[2]), sys.argv[1], resume=True, checkpoint_every=3)
