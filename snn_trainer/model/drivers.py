"""The choice of a driver. It depends on how the network is written, and on no option."""

from typing import Any

import brainpy as bp
import brainstate

from ..circuit.core import Circuit
from ..errors import InputError
from ..networks import Network
from ..process import prepare_thread
from ..tracing.calling import Calling
from ..tracing.modules import ModuleStyle
from ..tracing.standing import StandingModule, StandingSystem, has_batch_axis, has_stdp
from ..tracing.systems import SystemStyle
from .constraints import ByPath
from .driver import Driver
from .network import NetworkDriver
from .traced import TracedDriver


def driver_for(
    net: object,
    backend: str | None = None,
    substeps: int = 1,
    signs: ByPath | None = None,
    masks: ByPath | None = None,
    calling: Calling | None = None,
) -> Driver:
    """The one way in which a Trainer drives ``net``, whatever its kind.

    >>> import snn_trainer as st
    >>> list(driver_for(st.Stack(st.Spiking(3, 4), st.Readout(4, 1))).spiking)
    ['layers.0']
    """
    prepare_thread()
    driver: Driver
    calling = calling or Calling()
    if isinstance(net, Network):
        if calling.output is not None or calling.input_unit is not None:
            raise InputError("output and input_unit are for a network of your own. A Network names its outputs itself.")
        if calling.simulated is None:
            net.check_outputs()
        net.backend = backend = backend or net.requested_backend
    if isinstance(net, Network) and not net.is_rewritten:
        driver = NetworkDriver(net, substeps)
    elif isinstance(net, bp.DynamicalSystem | brainstate.nn.Module):
        is_standing = has_stdp(net) or (calling.simulated is not None and not has_batch_axis(net))
        styles = (StandingSystem, StandingModule) if is_standing else (SystemStyle, ModuleStyle)
        style = styles[not isinstance(net, bp.DynamicalSystem)](net, calling)
        driver = TracedDriver(style, backend or "auto", substeps)
    else:
        raise InputError(
            f"net must be a Stack, a Network, a bp.DynamicalSystem or a brainstate.nn.Module, not {net!r}."
        )
    driver.accept_dt(None)
    if signs is not None or masks is not None:
        driver.impose(signs, masks)
    return driver


def is_trainer(net: object) -> bool:
    return isinstance(getattr(net, "driver", None), Driver)


def has_own_forward(trainer: Any) -> bool:
    return not getattr(trainer.forward, "__module__", "").startswith("snn_trainer.training.")


def exported(net: Any) -> tuple[Circuit, Driver]:
    """The circuit of a network, or of a Trainer's with its lesions, and the driver that made it."""
    if is_trainer(net) and has_own_forward(net):
        raise InputError(
            f"An export holds the network alone, so it would leave out what {type(net).__name__}.forward does. Export "
            "st.Trainer(trainer.net), and do to its inputs and outputs what forward does."
        )
    driver = net.driver if is_trainer(net) else driver_for(net)
    if driver.substeps > 1:
        raise InputError(
            f"An export takes one step for each input, and this Trainer takes substeps={driver.substeps}. Export "
            f"st.Trainer(trainer.net), and hold each input for {driver.substeps} steps."
        )
    driver.refuse_timed("An export")
    circuit = driver.fixed_circuit()
    if circuit.channels > (driver.channels_seen or circuit.channels):
        raise InputError("This network draws noise in evaluation too, which an export cannot hold.")
    return circuit, driver
