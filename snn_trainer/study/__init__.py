"""The study around a network: default recipes, folds, baselines and chance."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "crossvalidation": ["crossvalidate"],
        "estimators": ["SpikingClassifier", "SpikingRegressor"],
        "results": ["CrossValidation"],
    },
)
