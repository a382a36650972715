"""Files and folders as named tensors, and back. Suspect files are hostile: nothing in them is run or trusted."""

from srdw_fast.checkpoints.checkpoint import Checkpoint, files_of, label, locate, pair_parts

__all__ = ["Checkpoint", "files_of", "label", "locate", "pair_parts"]
