"""Files and folders as named tensors, and back. Suspect files are hostile: nothing in them is run or trusted."""

from srdw_fast.checkpoints.checkpoint import Checkpoint
from srdw_fast.checkpoints.folder import is_litter
from srdw_fast.checkpoints.locating import files_of, locate, origin_notes
from srdw_fast.checkpoints.parts import label, pair_parts
from srdw_fast.checkpoints.saving import is_stored, on_disk

__all__ = [
    "Checkpoint",
    "files_of",
    "is_litter",
    "is_stored",
    "label",
    "locate",
    "on_disk",
    "origin_notes",
    "pair_parts",
]
