"""Files and folders as named tensors, and back. Suspect files are hostile: nothing in them is run or trusted."""

from srdw_fast.checkpoints.checkpoint import Checkpoint
from srdw_fast.checkpoints.folder import is_litter
from srdw_fast.checkpoints.locating import files_of, locate, origin_note
from srdw_fast.checkpoints.parts import label, pair_parts

__all__ = ["Checkpoint", "files_of", "is_litter", "label", "locate", "origin_note", "pair_parts"]
