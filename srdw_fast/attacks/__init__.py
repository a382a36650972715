"""What might be done to a model, so that its owner can test whether the marks survive.

    stolen = sf.attacks.apply(model, sf.attacks.Prune(0.4), sf.attacks.Quantise(8))
    report = sf.verify(stolen, key)

Each attack returns a new model, and leaves the one that it was given alone.
"""

from srdw_fast.attacks.decoders.embedding import NewEmbedding
from srdw_fast.attacks.decoders.experts import Upcycle
from srdw_fast.attacks.decoders.resizing import Resize
from srdw_fast.attacks.decoders.rotating import Rotate, Slice
from srdw_fast.attacks.graphs.cutting import CutChannels
from srdw_fast.attacks.graphs.folding import FoldBatchNorm
from srdw_fast.attacks.graphs.permuting import Permute
from srdw_fast.attacks.learning import Adapt, Distil, FineTune, NewHead, RecalibrateBatchNorm
from srdw_fast.attacks.merging import Extract, ExtractAdapter, MergeAdapter, MergeBase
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
    "CutChannels",
    "Distil",
    "Extract",
    "ExtractAdapter",
    "Finding",
    "FineTune",
    "FoldBatchNorm",
    "MergeAdapter",
    "MergeBase",
    "NewEmbedding",
    "NewHead",
    "Noise",
    "Overwrite",
    "Permute",
    "Preprocess",
    "Prune",
    "Quantise",
    "RecalibrateBatchNorm",
    "Resize",
    "Rotate",
    "Slice",
    "Upcycle",
    "apply",
    "attack_checkpoint",
    "parse",
]
