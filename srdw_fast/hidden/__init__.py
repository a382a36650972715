"""HiDDeN: watermarks in images, made and read by a model that can prove its own integrity.

codec = sf.hidden.load()
marked = codec.embed_number(image, 17, key=key)
codec.read(marked, key=key).number()
"""

from srdw_fast.hidden import losses, noise
from srdw_fast.hidden.codec.architecture import Architecture
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.codec.payload import Payload, pack, unpack
from srdw_fast.hidden.codec.readings import KeyedReading, Reading
from srdw_fast.hidden.codec.storage import load, save
from srdw_fast.hidden.evaluation import Evaluation, evaluate
from srdw_fast.hidden.folders import Outcome, embed_files, read_files
from srdw_fast.hidden.protection import (
    Block,
    DigitReading,
    MarkSettings,
    Protection,
    Verification,
    blocks,
    protect,
    verify,
)
from srdw_fast.hidden.training.dataset import TrainingImages
from srdw_fast.hidden.training.recipes import FAST, KEYED, PAPER, Recipe
from srdw_fast.hidden.training.running import StalledTrainingWarning, Validation, train
from srdw_fast.hidden.training.uchida import UchidaMark

__all__ = [
    "FAST",
    "KEYED",
    "PAPER",
    "Architecture",
    "Block",
    "Codec",
    "DigitReading",
    "Evaluation",
    "KeyedReading",
    "MarkSettings",
    "Outcome",
    "Payload",
    "Protection",
    "Reading",
    "Recipe",
    "StalledTrainingWarning",
    "TrainingImages",
    "UchidaMark",
    "Validation",
    "Verification",
    "blocks",
    "embed_files",
    "evaluate",
    "load",
    "losses",
    "noise",
    "pack",
    "protect",
    "read_files",
    "save",
    "train",
    "unpack",
    "verify",
]
