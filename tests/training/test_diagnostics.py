"""Health warnings, watched values, and the mistakes that newcomers to JAX make."""

import brainpy as bp
import brainpy.math as bm
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import snn_trainer as st

BATCH = toys.batch()


@pytest.mark.parametrize(("bias", "message"), [(-5.0, "'layers.0' is silent"), (500.0, "'layers.0' is saturated")])
def test_unhealthy_layers_are_named_in_the_first_epoch(bias, message, recwarn):
    net = st.Stack(st.Spiking(5, 4, st.LIF(), bias=np.full(4, bias)), st.Readout(4, 1), calibrate=False)
    st.Trainer(net, data=toys.trials()).fit(1, progress=False)
    assert any(message in str(warning.message) for warning in recwarn)


def test_a_parameter_without_gradient_is_named():
    net = toys.Linear()
    net.idle = bm.TrainVar(jnp.ones(2))
    with pytest.warns(st.TrainingWarning, match="No gradient has reached idle\\."):
        st.Trainer(net, data=lambda: [BATCH]).fit(1, progress=False)


@pytest.mark.filterwarnings("error")
def test_a_healthy_network_draws_no_warning():
    assert np.isfinite(st.Trainer(toys.stack(), data=toys.trials()).f_train(1)).all()


@pytest.mark.parametrize("options", [{}, {"debug": True}, {"micro_batch": 3}])
def test_watch_shows_numbers_on_every_step(options, capsys):
    class Watching(st.Trainer):
        def loss(self, outputs, batch):
            st.watch("onsets", batch.onsets)
            each = super().loss(outputs, batch)
            st.watch("mean", each.mean())
            return each

    trainer = Watching(toys.Linear(), data=lambda: [toys.batch(3)], backend="loop", **options)
    history = trainer.fit(3, validation=lambda: [toys.batch(3, seed=1)], progress=False)
    np.testing.assert_allclose(history["mean"], history.batch_loss, rtol=1e-5)
    printed = capsys.readouterr().out
    assert "onsets" not in history and "[update 3] onsets = [" in printed and "Tracer" not in printed


def test_debug_runs_the_same_step_with_plain_numbers(capsys):
    class Curious(st.Trainer):
        def loss(self, outputs, batch):
            each = super().loss(outputs, batch)
            if each.mean() > 0:
                print(
                    each.mean(), f"{each.mean():.3f}", float(each.mean()), each.mean().item(), np.asarray(each).mean()
                )
            return each

    trials = toys.trials()
    loss, gradient = toys.gradient(Curious(toys.stack(backend="native"), toys.sgd(), trials, debug=True))
    expected, theirs = toys.gradient(st.Trainer(toys.stack(backend="native"), toys.sgd(), trials))
    assert [float(word) for word in capsys.readouterr().out.split()] == pytest.approx([expected] * 5, abs=1e-3)
    assert loss == pytest.approx(expected)
    toys.assert_same(gradient, theirs, 1e-5)


class Mistaken(st.Trainer):
    mistake = None

    def loss(self, outputs, batch):
        each = super().loss(outputs, batch)
        match self.mistake:
            case "outputs[batch.onsets[0] :]":
                outputs[batch.onsets[0] :]
            case "outputs[outputs > 0]":
                outputs[outputs > 0]
            case "if each.sum() < 1":
                if each.sum() < 1:
                    pass
            case "each[0] or each[1]":
                _ = each[0] or each[1]
            case "each.sum().item()":
                each.sum().item()
            case "np.asarray(each)":
                np.asarray(each)
            case ":.3f":
                _ = f"{each.sum():.3f}"
            case "self.kept = each":
                self.kept = each
            case "self.log.append(each)":
                self.log.append(each)
            case "complex":
                return each * 1j
            case "scalar":
                return each.mean()
            case "print":
                print(each)
        return each


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("outputs[batch.onsets[0] :]", "Use a mask"),
        ("outputs[outputs > 0]", "Use a mask"),
        ("if each.sum() < 1", "jnp.where"),
        ("each[0] or each[1]", "jnp.where"),
        ("each.sum().item()", "st.watch"),
        ("np.asarray(each)", "jax.numpy"),
        (":.3f", "st.watch"),
        ("self.kept = each", "cannot be kept"),
        ("self.log.append(each)", "cannot be kept"),
        ("complex", "real"),
        ("scalar", "one value a trial"),
    ],
)
def test_mistakes_give_the_line_and_the_fix_and_leave_the_trainer_usable(mistake, advice):
    trainer = Mistaken(toys.Linear())
    trainer.mistake, trainer.log = mistake, []
    with pytest.raises(st.InputError, match=advice) as error:
        trainer.train(*BATCH)
    assert "test_diagnostics.py, line" in str(error.value)
    assert mistake in str(error.value) or mistake == "scalar"
    trainer.mistake = None
    assert trainer.log == [] and trainer.train(*BATCH) == st.Trainer(toys.Linear()).train(*BATCH)


def test_print_points_to_watch(capsys):
    trainer = Mistaken(toys.Linear())
    trainer.mistake = "print"
    trainer.train(*BATCH)
    printed = capsys.readouterr().out
    assert "print(each)" in printed and "st.watch" in printed and "Tracer" not in printed


def test_progress_in_a_log_is_plain_lines(capsys):
    st.Trainer(toys.Linear(), data=lambda: [BATCH]).fit(4)
    out, errors = capsys.readouterr()
    assert not out and "\r" not in errors
    assert errors.splitlines()[-1].startswith("epoch 4/4: loss ") and errors.endswith("00:00 left\n")


def test_progress_in_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    st.Trainer(toys.Linear(), data=lambda: [BATCH]).fit(4)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "epoch 4/4" in last and "left" in last and "loss" in last


def test_tensorboard_gets_each_epochs_loss(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    history = st.Trainer(toys.Linear(), data=lambda: [BATCH]).fit(
        3, callbacks=[st.TensorBoard(tmp_path)], progress=False
    )
    data, logged = next(tmp_path.iterdir()).read_bytes(), {}
    while data:  # Records are: length (8 bytes), its CRC (4), the event, its CRC (4).
        size = int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "train_loss")
    assert logged == pytest.approx(dict(enumerate(history.train_loss, 1)))


@pytest.mark.once
def test_a_layer_that_falls_silent_later_is_named_at_the_end_and_the_advice_revives_it():
    def silence(trainer, row):
        if row["epoch"] == 2:
            trainer.net.layers[0].W.value *= 1e-2

    trials = toys.trials()
    trainer = st.Trainer(toys.stack(), toys.sgd(0.0), trials)
    with pytest.warns(st.TrainingWarning) as caught:
        history = trainer.fit(3, callbacks=[silence], progress=False)
    assert history.rate_hz[0, 0] > 0 and any("is silent" in str(w.message) for w in caught)
    trainer.calibrate(share=0.05)
    assert trainer.fit(1, progress=False).rate_hz[0, 0] == pytest.approx(50, rel=0.3)


@pytest.mark.once
def test_a_result_no_better_than_a_constant_guess_is_named(recwarn):
    def said(trainer, **options):
        recwarn.clear()
        trainer.restart()
        trainer.fit(30, progress=False, **options)
        return " ".join(str(warning.message) for warning in recwarn)

    inputs = np.random.default_rng(0).standard_normal((1, 60, 3)).astype(np.float32)
    targets = inputs[0] @ [1.0, 2.0, 3.0]
    trainer = st.Trainer(toys.Linear(), toys.sgd(0.1), st.Trials(inputs, targets))
    assert said(trainer, validation=trainer.data) == ""
    assert "On the validation trials" in said(trainer, validation=st.Trials(inputs, -targets))
    trainer.lr_scale = {"w": 0}
    trainer.data = st.Trials(inputs, -targets)
    error = np.mean((inputs[0] @ np.asarray(toys.Linear().w.value)[:, 0] + targets) ** 2) / targets.var()
    assert f"squared error is {error:.3g} times the targets' variance" in said(trainer)

    blind = st.Classifier(toys.Linear(2), data=st.Trials(0 * inputs, np.arange(60) % 4 // 3))
    assert "accuracy is 0%, and always answering the commonest class gets 75%" in said(blind)


def test_debug_shows_numbers_inside_a_users_network_with_brainpy_neurons():
    class Curious(toys.Linear):
        def update(self, x):
            seen.append(float(x.sum()))
            return super().update(x)

    def gradient(last, **options):
        with bm.training_environment(dt=1.0):
            net = bp.Sequential(toys.Linear(2), bp.dyn.Lif(2, V_rest=0.0, V_reset=0.0, V_th=0.05), last(1, 2))
        trainer = st.Trainer(net, toys.sgd(), backend="loop", **options)
        trainer.train(*toys.batch(steps=3))
        return np.asarray(net[0].w.value)

    seen = []
    np.testing.assert_allclose(gradient(Curious, debug=True), gradient(toys.Linear), atol=1e-6)
    assert len(seen) == 3 and max(seen) >= 1
