"""Each parser, with valid inputs to start from. Whatever it is given, a target may raise nothing but an `SrdwError`.

Authentication would hide a parser from the fuzzer, so targets sign or encrypt what they are given, as a claimant in a
dispute can with a key of their own. They then use the result, since a wrong value may only fail later.
"""

import gzip
import hashlib
import io
import json
import struct
import warnings
import zipfile
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgpack
import torch
from fuzz.mutations import damaged_bytes, damaged_document
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.checkpoints.formats import format_of
from srdw_fast.marks.seal import frames
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.release import manifest
from srdw_fast.release.copies.ledger import Ledger, read_ledger
from srdw_fast.release.copies.licensees import licensees_from
from srdw_fast.release.surroundings import file_digests
from srdw_fast.srdw.by_hand import read_sheet
from srdw_fast.stored import transcript
from srdw_fast.stored.ledger import Row, key_label

VECTORS = Path(__file__).parents[1] / "vectors" / "1"
SECRET = bytes(range(32))
KEY = sf.Key(SECRET)
TARGETS = {}


class Forger(sf.Key):
    """Whatever was encrypted for one purpose decrypts to `plain`."""

    def __init__(self, purpose, plain):
        super().__init__(SECRET)
        self.purpose, self.plain = purpose, plain

    def decrypt(self, purpose, sealed):
        return self.plain if purpose == self.purpose else super().decrypt(purpose, sealed)


class Target:
    mutate = staticmethod(damaged_bytes)

    def __init_subclass__(cls, name=None):
        if name:
            TARGETS[name] = cls

    def __init__(self, folder):
        self.folder = folder

    def written(self, data, name="input"):
        (self.folder / name).unlink(missing_ok=True)  # overwriting would wait for the disk
        (self.folder / name).write_bytes(data)
        return self.folder / name


class KeyFile(Target, name="key"):
    def seeds(self):
        return [(VECTORS / name).read_bytes() for name in ("test.key", "test.key.pub")]

    def run(self, data):
        with suppress(sf.InputError):
            assert len(sf.Key.load(self.written(data)).id) == 8
            return
        sf.verify_signature(VECTORS / "marked.safetensors", self.written(data))


class Transcript(Target, name="transcript"):
    def seeds(self):
        return [(VECTORS.parent / "answers/transcript.jsonl").read_bytes()]

    def run(self, data):
        assert all(reply.line() for reply in transcript.read(self.written(data)).replies)


class Marked(Target):
    """A small float16 model, which needs its receipt."""

    mutate = staticmethod(damaged_document)

    def __init__(self, folder):
        super().__init__(folder)
        generator = torch.Generator().manual_seed(0)
        shapes = {"a": (512, 640), "b": (64, 1024), "bias": (8,)}
        self.model = {name: (torch.randn(shape, generator=generator) / 20).half() for name, shape in shapes.items()}
        self.model["steps"] = torch.tensor(7)
        edits = [sf.Edit("bias", [2, 5], torch.ones(2))]
        extras = {"notes": {"n": b"1"}, "attachments": {"a": b"2"}, "payload": b"terms", "max_change": 0.2}
        with warnings.catch_warnings(action="ignore"):
            self.receipt = sf.protect(self.model, KEY, "Acme", edits=edits, **extras)
        self.fields = self.receipt.open(KEY).fields
        self.disguised = {"x": self.model["a"].T.contiguous(), "b": self.model["b"].float()}

    def restore(self, key, receipt):
        contents = receipt.open(key)
        assert all(isinstance(mark, str) for mark in [contents.message, *contents.marks, *contents.notes])
        assert all(len(edit.indices) == len(edit.values) for edit in contents.edits)
        sf.restore({name: tensor.clone() for name, tensor in self.model.items()}, key, receipt)


class ReceiptFile(Marked, name="receipt-file"):
    mutate = staticmethod(damaged_bytes)

    def seeds(self):
        return [self.receipt.data[:-16]]

    def run(self, data):
        sf.Receipt.load(self.written(data + hashlib.sha256(data).digest()[:16])).open_parts(KEY)


class Receipt(Marked, name="receipt"):
    def seeds(self):
        parts = {"part": "model", "parts": {"ema": self.receipt.data}}
        return [msgpack.packb(self.fields), msgpack.packb(self.fields | parts)]

    def run(self, data):
        key = Forger("receipt", zlib.compress(data, 1))
        sf.verify_checkpoint(self.disguised, key, self.receipt).to_dict()
        sf.commit(self.disguised, key, self.receipt)
        self.restore(key, self.receipt)


class Record(Marked, name="record"):
    def seeds(self):
        return [zlib.decompress(self.fields["record"])]

    def run(self, data):
        self.restore(KEY, sf.Receipt.seal(KEY, self.fields | {"record": zlib.compress(data, 1)}, True))


class Frozen(Target):
    """The frozen model, which holds its own record."""

    mutate = staticmethod(damaged_document)

    def __init__(self, folder):
        super().__init__(folder)
        self.model = load_file(VECTORS / "marked.safetensors")

    def restore(self, key):
        sf.restore({name: tensor.clone() for name, tensor in self.model.items()}, key)

    def decrypted(self, wanted):
        seen = {}

        class Listener(sf.Key):
            def decrypt(self, purpose, sealed):
                return seen.setdefault(purpose, super().decrypt(purpose, sealed))

        self.restore(Listener(SECRET))
        return seen[wanted]


class HiddenRecord(Frozen, name="hidden-record"):
    mutate = staticmethod(damaged_bytes)

    def seeds(self):
        return [self.decrypted("record")]

    def run(self, data):
        self.restore(Forger("record", data))


class Frame(Frozen, name="frame"):
    mutate = staticmethod(damaged_bytes)

    def seeds(self):
        return [self.decrypted("frame")]

    def run(self, data):
        sf.verify(self.model, Forger("frame", data))


class Directory(Frozen, name="directory"):
    """Its input is the directory's fields as one document, with the listing not yet compressed."""

    HEAD = struct.Struct("<BQII")

    def seeds(self):
        (data,) = frames.read(sf.Weights(self.model).read(), KEY)[0]
        version, copy_id, length, hidden = self.HEAD.unpack_from(data)
        listing, tail = data[self.HEAD.size :][:length], data[self.HEAD.size + length :]
        return [msgpack.packb([[version, copy_id, hidden, tail], msgpack.unpackb(zlib.decompress(listing))])]

    def run(self, data):
        try:
            (version, copy_id, hidden, tail), listing = msgpack.unpackb(data, strict_map_key=False)
            packed = zlib.compress(msgpack.packb(listing), 1)
            data = self.HEAD.pack(version, copy_id, len(packed), hidden) + packed + tail
        except (ValueError, TypeError, OverflowError, struct.error):
            pass  # then it is the directory itself
        key = Forger("frame", struct.pack("<QII", 0, len(data), 0) + data)
        sf.verify({f"renamed.{name}": tensor for name, tensor in self.model.items()}, key).to_dict()
        sf.verify(self.model, key).to_dict()
        self.restore(key)


class Manifest(Target, name="manifest"):
    mutate = staticmethod(damaged_document)

    @cached_property
    def model(self):
        (root := self.folder / "model").mkdir()
        save_file({"a": torch.zeros(3, 8192), "b": torch.ones(2, dtype=torch.int8)}, root / "model.safetensors")
        (root / "config.json").write_text("{}")
        return root

    def seeds(self):
        files = file_digests(self.model, ["config.json"])
        documents = [
            msgpack.packb(manifest.describe(Checkpoint(self.model), files, dict, True) | {"licensee": "Acme"}),
            zlib.decompress((VECTORS / "marked.safetensors.sig").read_bytes()[41:-64]),
            msgpack.packb(manifest.describe_bytes(self.model, ["config.json", "model.safetensors"])),
        ]
        return [
            *documents,
            msgpack.packb(msgpack.unpackb(documents[0]) | {"containers": {"model.safetensors": SECRET}}),
        ]

    def run(self, data):
        signer = KEY.signing_key
        head = b"SRDWSIGN\1" + signer.public_key().public_bytes_raw()
        with suppress(sf.InputError):
            assert not sf.verify_signature(self.model, VECTORS / "test.key.pub", self.written(head + data)).signed
        body = head + zlib.compress(data, 1)
        report = sf.verify_signature(self.model, VECTORS / "test.key.pub", self.written(body + signer.sign(body)))
        assert all(isinstance(change.tensor, str) and 0 <= change.start <= change.stop for change in report.changes)


class LedgerFile(Target, name="ledger"):
    def seeds(self):
        data = (VECTORS / "ledger.csv").read_bytes()
        return [data, b"Title\n" + data[3:].replace(b'"', b"").replace(b",", b";")]

    def run(self, data):
        """Appending to a ledger that can be read must lose none of its rows."""
        path = self.written(data)
        before, ledger = read_ledger(path, KEY), Ledger(path, KEY)
        row = Row("=Next", "copies/next", "model:0", "sha256:0", key_label(KEY), "2027")
        with ledger.locked():
            ledger.append(row)
        try:
            assert read_ledger(path, KEY) == [*before, row]
        except sf.InputError as error:
            raise AssertionError("appending spoilt the ledger") from error
        sf.trace({"w": torch.ones(4)}, KEY, path)


class TorchArchive(Target, name="torch-archive"):
    def seeds(self):
        return [self.saved(True), self.saved(False)]

    def saved(self, zipped):
        weight = torch.arange(6.0).view(2, 3)
        values = {"net": torch.nn.LayerNorm(2), "views": (weight.t(), weight[1]), "sparse": weight.to_sparse()}
        torch.save(values | {"array": weight.numpy()}, out := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        return out.getvalue()

    def run(self, data):
        path = self.written(data)
        file = format_of(path).open(path)
        entries = [entry for group in (*file.groups.values(), file.rest()) for entry in group.values()]
        assert all(len(entry.memory.tobytes()) == entry.nbytes for entry in entries)
        assert all(len(digest) == 32 for digest in file.settings().values())
        assert all(str(path) in message for message in (file.fault, file.twin) if message)


class TorchPickle(TorchArchive, name="torch-pickle"):
    """The pickle alone is damaged, inside a sound archive."""

    @cached_property
    def members(self):
        with zipfile.ZipFile(io.BytesIO(self.saved(True))) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def seeds(self):
        return [self.members["archive/data.pkl"]]

    def run(self, data):
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            for name, member in (self.members | {"archive/data.pkl": data}).items():
                archive.writestr(name, member)
        super().run(out.getvalue())


class Quantised(Target, name="gguf"):
    """Only the start is damaged, since most of a file is codes, of which any are valid."""

    file = "input.gguf"

    def mutate(self, data, dice):
        return damaged_bytes(data[:1200], dice) + data[1200:]

    def seeds(self):
        return [(VECTORS.parents[1] / "checkpoints" / "quantised_samples" / "types.gguf").read_bytes()]

    def run(self, data):
        checkpoint = Checkpoint(self.written(data, self.file))
        assert all(len(digest) == 32 for digest in checkpoint.settings().values())
        for entry in (entry for part in checkpoint.parts.values() for entry in dequantised(part)):
            if entry.view:
                assert entry.view.values(slice(None), slice(None)).shape == entry.matrix
            else:
                assert len(entry.memory.tobytes()) == entry.nbytes


class PickledTorchao(Quantised, name="torchao"):
    file = "input.pt"

    def mutate(self, data, dice):
        """In place, since the archive's offsets must hold."""
        return damaged_bytes(data[:2000], dice)[:2000].ljust(2000) + data[2000:]

    def seeds(self):
        return [(VECTORS.parents[1] / "checkpoints" / "quantised_samples" / "torchao.pt").read_bytes()]


class Exported(Quantised, name="pt2"):
    file, mutate = "input.pt2", staticmethod(damaged_bytes)

    def seeds(self):
        sides = [{"as_int": 3}, {"as_int": 1}]
        meta = {"dtype": 7, "sizes": sides, "strides": sides[::-1], "storage_offset": {"as_int": 0}}
        config = {"config": {"w": {"path_name": "weight_0", "use_pickle": False, "tensor_meta": meta}}}
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            archive.writestr("a/data/weights/weight_0", bytes(12))
            archive.writestr("a/data/weights/model_weights_config.json", json.dumps(config))
        return [out.getvalue()]


class Distributed(Quantised, name="distributed"):
    """The metadata is damaged."""

    file, mutate = "__0_0.distcp", staticmethod(damaged_bytes)

    def seeds(self):
        from torch.distributed import checkpoint

        with warnings.catch_warnings(action="ignore"):
            checkpoint.save({"model": {"w": torch.ones(2, 3)}, "step": 1}, checkpoint_id=self.folder, no_dist=True)
        return [(self.folder / ".metadata").read_bytes()]

    def run(self, data):
        self.written(data, ".metadata")
        super().run((self.folder / self.file).read_bytes())


class Licensees(Target, name="licensees"):
    def seeds(self):
        return [b"Acme\nGlobex\n", 'Title\n\nId;Customer_Name\r\n1;"Müller, Inc."\r\n'.encode(), b"name\tid\nAcme\t1\n"]

    def run(self, data):
        with suppress(sf.InputError):
            assert all(name == name.strip() != "" for name in licensees_from(self.written(data, "list.txt")))
        assert all(name == name.strip() != "" for name in licensees_from(self.written(data, "list.csv")))


class Answers(Target, name="answers"):
    def seeds(self):
        return [b"file,class\n000.png,3\n001.png,\n", b'Title\r\nfile;class;note\r\n"002.png"; 7;a cat\r\n']

    def run(self, data):
        assert [answer is None or answer >= 0 for answer in read_sheet(self.written(data), 3)] == [True] * 3


class Commitment(Target, name="commitment"):
    def seeds(self):
        return [f"We published:\n{sf.commit({'w': torch.ones(4)}, KEY)}\n".encode()]

    def run(self, data):
        assert not sf.check_commitment(data.decode(errors="replace"), {"w": torch.zeros(4)}, KEY)


class KeySamples(Target, name="key-samples"):
    mutate = staticmethod(damaged_document)

    def seeds(self):
        pixels = torch.arange(2 * 3 * 8 * 8).view(2, 3, 8, 8).to(torch.uint8)
        return [sf.srdw.KeySamples(pixels[:, :n], sf.srdw.InputFormat(n, 8, 8), 10).to_bytes() for n in (1, 3)]

    def run(self, data):
        samples = sf.srdw.KeySamples.from_bytes(data)
        assert len(samples.labels(KEY)) == len(samples.format.to_input(samples.pixels))


class Idx(Target, name="idx"):
    def seeds(self):
        data = struct.pack(">4I", 0x803, 2, 3, 3) + bytes(range(18))
        return [data, gzip.compress(data, mtime=0)]

    def run(self, data):
        with suppress(sf.InputError):
            sf.srdw.open_dataset(self.written(gzip.compress(data, 1)))
        assert sf.srdw.open_dataset(self.written(data))[0][0].mode == "L"
