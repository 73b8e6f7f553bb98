"""Trains and compares your models, or the papers', on your data. Needs the `[experiments]` extra.

```python
from ordpool_keras import experiments

settings = experiments.Settings("opn_cnn", epochs=2)
experiments.train("digits", "runs/first", settings)["test_accuracy"]
```
"""

from ordpool_keras.experiments.extra import require_extra

with require_extra():
    from ordpool_keras.experiments import plots
    from ordpool_keras.experiments.comparison import Comparison, compare
    from ordpool_keras.experiments.data import Dataset, Split, load_dataset
    from ordpool_keras.experiments.prediction import Predictions, predict
    from ordpool_keras.experiments.settings import Settings
    from ordpool_keras.experiments.training import train

__all__ = [
    "Comparison",
    "Dataset",
    "Predictions",
    "Settings",
    "Split",
    "compare",
    "load_dataset",
    "plots",
    "predict",
    "train",
]
