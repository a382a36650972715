"""Both papers' experiments: SRDW's section 6 with the further attacks that we test, and the multipurpose paper's.

sf.reproduction.reproduce("data/", "results/", scale="quick")
sf.reproduction.hidden.reproduce("photos/", "results/")
"""

from srdw_fast.reproduction import hidden
from srdw_fast.reproduction.srdw.metrics import (
    accuracy_loss,
    embedding_rate,
    functionality_retention,
    pattern_retention,
)
from srdw_fast.reproduction.srdw.running import reproduce

__all__ = ["accuracy_loss", "embedding_rate", "functionality_retention", "hidden", "pattern_retention", "reproduce"]
