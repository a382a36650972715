"""The SRDW paper's experiments (its section 6), and the further attacks that we test.

sf.reproduction.reproduce("data/", "results/", scale="quick")
"""

from srdw_fast.reproduction.srdw.metrics import (
    accuracy_loss,
    embedding_rate,
    functionality_retention,
    pattern_retention,
)
from srdw_fast.reproduction.srdw.running import reproduce

__all__ = ["accuracy_loss", "embedding_rate", "functionality_retention", "pattern_retention", "reproduce"]
