"""SRDW: key samples that a small core of an image classifier's weights learns, and that prove ownership through an API.

receipt = sf.srdw.protect(model, key, "Acme", train_set)
report = sf.srdw.verify(predict, key, receipt)
"""

from srdw_fast.srdw.blackbox import KeyReport, verify
from srdw_fast.srdw.by_hand import export, verify_answers
from srdw_fast.srdw.carrying import carry
from srdw_fast.srdw.core.compensation import CoreLayer, CoreReport, verify_core
from srdw_fast.srdw.models import protect, restore_core
from srdw_fast.srdw.pipeline import EmbeddingError, WeakMarkWarning
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.srdw.settings import Settings
from srdw_fast.srdw.tilt.reading import TiltEvidence
from srdw_fast.vision.datasets import open_dataset
from srdw_fast.vision.pixels import InputFormat

__all__ = [
    "CoreLayer",
    "CoreReport",
    "EmbeddingError",
    "InputFormat",
    "KeyReport",
    "KeySamples",
    "Settings",
    "TiltEvidence",
    "WeakMarkWarning",
    "carry",
    "export",
    "open_dataset",
    "protect",
    "restore_core",
    "verify",
    "verify_answers",
    "verify_core",
]
