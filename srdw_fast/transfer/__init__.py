"""Transfer learning, as in the SRDW paper's section 5.1. `sf.srdw.carry` takes a mark through it.

adapted = sf.transfer.dann(model, source, target)

Each method returns a new model in evaluation mode, and leaves the one that it was given alone.
"""

from srdw_fast.transfer.adversarial import dann, rfa
from srdw_fast.transfer.distillation import skd
from srdw_fast.transfer.multi_source import Ensemble, mdda
from srdw_fast.transfer.self_training import self_train
from srdw_fast.transfer.training import Schedule, accuracy, train

__all__ = ["Ensemble", "Schedule", "accuracy", "dann", "mdda", "rfa", "self_train", "skd", "train"]
