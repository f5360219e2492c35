"""Class weights and probabilities of a Classifier."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

import snn_trainer as st

pytestmark = pytest.mark.once


def test_balanced_weights_follow_the_data_and_weigh_the_loss_as_scikit_learn_does():
    labels = np.array([0] * 8 + [1, 1, 1, 2])
    trials = st.Trials(np.random.default_rng(0).normal(size=(5, 12, 4)), labels)
    net = st.Stack(st.Readout(4, 3), backend="loop")
    trainer = st.Classifier(net, data=trials, class_weight="balanced", pool="max")
    for part in (trials, trials[6:]):
        trainer.restart(part)
        weights = compute_sample_weight("balanced", part.targets)
        expected = log_loss(part.targets, trainer.probabilities(part), sample_weight=weights)
        assert trainer.evaluate(part)["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(st.InputError, match="cannot be changed"):
        trainer.class_weight = None
    with pytest.raises(st.InputError, match="2 weights, but there are 3 classes"):
        st.Classifier(net, class_weight=[1, 2])
