"""The multipurpose paper's Tables 1-3 and Figures 4-7, and a count of missed and wrongly blamed blocks.

sf.reproduction.hidden.reproduce("photos/", "results/")
"""

from srdw_fast.reproduction.hidden.experiments import Scale
from srdw_fast.reproduction.hidden.running import reproduce

__all__ = ["Scale", "reproduce"]
