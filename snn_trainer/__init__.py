"""Train spiking networks on trials in which only part of the time counts.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so that ``snn-trainer --help`` need not
wait for JAX, and so that devices can still be chosen after ``import snn_trainer``.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
