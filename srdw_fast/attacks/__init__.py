"""What might be done to a model, so that its owner can test whether the marks survive.

    stolen = sf.attacks.apply(model, sf.attacks.Prune(0.4), sf.attacks.Quantise(8))
    report = sf.verify(stolen, key)

Each attack returns a new model, and leaves the one that it was given alone.
"""

from srdw_fast.attacks.graphs.folding import FoldBatchNorm
from srdw_fast.attacks.graphs.permuting import Permute
from srdw_fast.attacks.learning import Adapt, Distil, FineTune, NewHead, RecalibrateBatchNorm
from srdw_fast.attacks.on_disk import Finding, attack_checkpoint
from srdw_fast.attacks.overwriting import Overwrite
from srdw_fast.attacks.preprocessing import Preprocess
from srdw_fast.attacks.specs import parse
from srdw_fast.attacks.stack import Attack, apply
from srdw_fast.attacks.weights import Average, Cast, Noise, Prune, Quantise

__all__ = [
    "Adapt",
    "Attack",
    "Average",
    "Cast",
    "Distil",
    "Finding",
    "FineTune",
    "FoldBatchNorm",
    "NewHead",
    "Noise",
    "Overwrite",
    "Permute",
    "Preprocess",
    "Prune",
    "Quantise",
    "RecalibrateBatchNorm",
    "apply",
    "attack_checkpoint",
    "parse",
]
