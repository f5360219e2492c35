"""What a circuit's weights stand for in the network that made it, which their values alone do not say."""

import jax
import numpy as np

from ..cells.imported import NirNeuron, NirOutput
from ..circuit.core import Block
from ..circuit.terms import Term
from ..model.driver import Driver
from ..networks import Network, Projection
from ..networks.mode import payer


def is_wiring(net: Network, projection: Projection) -> bool:
    """Whether its weights only stand in for a NIR graph's bare edge, scale or padded pool, which have no synapses.

    These are the only weights that ``from_nir`` leaves untrained.
    """
    is_imported = isinstance(net.populations[projection.target].cell, NirNeuron | NirOutput)
    return is_imported and not projection.trained


def has_synapses(driver: Driver, block: Block, term: Term) -> bool:
    """Pooling, delays, noise and an imported graph's wiring have none."""
    if term.weights is None or driver.network is None:
        return term.weights is not None
    found = _projections(driver, block, term)
    return not found or not all(is_wiring(driver.network, projection) for projection in found)


def is_quantised(driver: Driver, block: Block, term: Term) -> bool:
    """Whether its weights have ``bits``. A user's own step does not say so, but its weights then share few values."""
    if term.weights is None:
        return False
    if found := _projections(driver, block, term):
        return any(projection.bits for projection in found)
    weights = np.asarray(term.weights)
    return 0 < 2 * len(np.unique(weights[weights != 0])) <= np.count_nonzero(weights)


def _projections(driver: Driver, block: Block, term: Term) -> list[Projection]:
    """Those that a term with weights may have been made from. A traced step's blocks need not bear their names."""
    net = driver.network
    if net is None:
        return []
    into = [own for own in net.projections if net.is_rewritten or own.target == payer(block.outputs[0])]
    return [own for own in into if not own.identity and _are_of(own, term.weights)]


def _are_of(projection: Projection, weights: jax.Array) -> bool:
    values = projection.folded(projection.values) if projection.folds_norm else projection.values
    return np.array_equal(values[:, :, None] if values.ndim == 3 else values, weights)
