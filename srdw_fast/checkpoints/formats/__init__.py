"""The table of weight files' formats, and what each offers. A new format is one `WeightFile` and one row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath

from srdw_fast.errors import InputError, UnknownFormatError
from srdw_fast.files import head
from srdw_fast.ops.tensors.entry import Entry

SMALLEST_WEIGHTS = 8192  # bytes in the smallest tensor that can carry a mark

Groups = Mapping[str, Mapping[str, Entry]]


class WeightFile:
    """One file's tensors. If it is writable, writes to their memory may reach the file at once: `save` completes it."""

    groups: dict[str, dict[str, Entry]]  # each set of weights that could be loaded alone; ties share an entry
    exported = False  # whether the format renames and transposes
    is_program = False  # whether its weights are compiled in, as TorchScript's are
    has_raw_bytes = False  # whether most of it is bytes that are no tensors, and could be weights

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path, self.writable = path, writable
        self.notes: list[str] = []
        self.repeats: list[str] = []  # entries that are no groups, since a group holds their weights
        self.unread: list[str] = []  # what belongs to it, but is not there

    @property
    def fault(self) -> str | None:
        """Why it can be examined, but neither marked nor restored."""
        return None

    @property
    def twin(self) -> str | None:
        """Why a marked copy must not be shipped: it would hold unmarked weights too. Finding out reads the file."""
        return None

    @property
    def companions(self) -> list[Path]:
        """Other files from which it takes tensors."""
        return []

    @property
    def is_optimiser(self) -> bool:
        """Whether it holds an optimiser's state and nothing else."""
        return False

    def text(self) -> bytes:
        """All that it says outside its tensors, with each named string as `"name": "value"`."""
        return b""

    def rest(self) -> dict[str, Entry]:
        """The tensors outside the groups, such as an optimiser's state."""
        return {}

    def settings(self) -> dict[str, bytes]:
        """The SHA-256, by name, of all else in the file that can decide behaviour. Marking does not change it."""
        return {}

    def save(self, path: Path) -> None:
        """Writes the file as its entries are now. `path` may be its own."""
        raise InputError(self.fault)

    def rewrite(self, groups: Groups, path: Path) -> None:
        """Writes a new file in which these entries, of any dtype and shape, replace those of the same names."""
        raise InputError(f"the tensors in {self.path} cannot be replaced: change the weights, then convert them")


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    start: bytes  # a pattern that a file's first bytes match
    reader: str  # a module of this package and its class, imported when first needed
    markable: bool = True

    def open(self, path: Path, writable: bool = False) -> WeightFile:
        module, _, name = self.reader.partition(".")
        return getattr(import_module(f"{__package__}.{module}"), name)(path, writable)

    def recognises(self, start: bytes) -> bool:
        return bool(re.match(self.start, start, re.DOTALL))


FORMATS = (
    Format("safetensors", (".safetensors",), rb"(?!GGUF).{8}\{", "safetensors_file.SafetensorsFile"),
    Format("PyTorch", (".bin", ".pt", ".pth", ".ckpt"), rb"PK\x03\x04|\x80", "torch_file.TorchFile"),
    Format("ONNX", (".onnx",), rb"\x08", "onnx_file.OnnxFile", markable=False),
    Format("torch.export", (".pt2",), rb"PK\x03\x04", "exported_file.ExportedFile", markable=False),
    Format("torch.distributed", (".distcp",), rb"PK\x03\x04", "distributed_file.DistributedFile", markable=False),
    Format("GGUF", (".gguf",), rb"GGUF", "gguf_file.GgufFile", markable=False),
)
# Formats that are known by their suffix, but not read.
UNREAD = {
    **{".engine": "TensorRT", ".plan": "TensorRT", ".ggml": "GGML", ".h5": "HDF5", ".keras": "Keras"},
    **{".mlmodel": "Core ML", ".msgpack": "Flax", ".nemo": "NeMo", ".onnx_data": "ONNX external data"},
    **{".ort": "ONNX Runtime", ".ot": "tch", ".pb": "TensorFlow", ".pdparams": "PaddlePaddle"},
    **{".pte": "ExecuTorch", ".tflite": "TensorFlow Lite"},
}
_LOOKALIKES = ("Keras", "Core ML", "tch")  # they start as PyTorch's archives or ONNX do
# The suffixes of weights that cannot be marked.
FOREIGN = {suffix for format in FORMATS if not format.markable for suffix in format.suffixes} | UNREAD.keys()


def format_by_name(name: str) -> Format | None:
    suffix = PurePosixPath(name.lower().removesuffix(".tar")).suffix
    return next((format for format in FORMATS if suffix in format.suffixes), None)


def format_of(path: Path) -> Format:
    """Goes by a file's first bytes. Where they fit two formats, its name decides."""
    start = head(path)
    fitting = [format for format in FORMATS if format.recognises(start)]
    kind = UNREAD.get(path.suffix.lower()) if len(start) > 8 and not start.startswith(b"version https://") else None
    if kind and (not fitting or kind in _LOOKALIKES):
        raise UnknownFormatError(f"{path} is in the {kind} format, which cannot be read: convert it to safetensors")
    if fitting:
        return named if (named := format_by_name(path.name)) in fitting and named else fitting[0]
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights: fetch them with `git lfs pull`")
    if len(start) < 9:
        raise InputError(f"{path} is {'cut off' if start else 'empty'}: download or copy it again")
    if re.search(r"\.index(\.\w+)?\.json$", path.name):
        raise InputError(f"{path} is the index of a sharded model: give its folder")
    raise InputError(f"{path} is neither safetensors nor PyTorch nor ONNX nor GGUF")
