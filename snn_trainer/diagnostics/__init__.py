"""Another path to names of ``snn_trainer.training``."""
