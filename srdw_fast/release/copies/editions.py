"""All the licensees' copies of one checkpoint, from one study of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from srdw_fast.checkpoints import Checkpoint
from srdw_fast.checkpoints.formats.safetensors_file import SafetensorsFile
from srdw_fast.keys import Key
from srdw_fast.marks.seal import frames
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.applying.copies import Copier
from srdw_fast.protection.applying.options import Options
from srdw_fast.protection.applying.plate import Draft
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.release import manifest, signing, surroundings
from srdw_fast.release.copies.streams import Bearer, MarkedFile, Slabs, Stream, Watched
from srdw_fast.release.marking import model_identity
from srdw_fast.release.parts import naming, receipts_for
from srdw_fast.release.shipping import Shipment
from srdw_fast.staging import stream_to_disk
from srdw_fast.stored.directory import Layout
from srdw_fast.stored.manifest import DIGEST, Terms, to_bare_bytes


class Edition:
    """Plain safetensors are marked as they are read from the original. All else needs a working copy, in `stage`."""

    def __init__(
        self,
        shipped: Shipment,
        key: Key,
        stage: Path | Callable[[], Path],
        chosen: Callable[..., Options],
        known: dict[str, Contents] | None = None,
        device: str | None = None,
    ) -> None:
        """`chosen(earlier, first=...)` gives a part's options. Unless `known` is None, marks come off first."""
        self.key, self.files = key, [*shipped.marked, *shipped.unchanged]
        self._slabs: dict[str, Slabs] = {}
        self.is_direct = not device and chosen(Options(), first=True).base is None and _is_plain(shipped, key)
        if self.is_direct:
            self._watched = {name: Watched(shipped.source.root / name) for name in self.files}
            self._study(shipped.in_place(), chosen, None, None)
            self.is_direct = not any(original.is_written for original in self.originals.values())
        if not self.is_direct:
            self._study(shipped.working_copy((stage() if callable(stage) else stage) / "model"), chosen, known, device)
        self.identity = model_identity(self.originals.values())
        self.digests = surroundings.file_digests(self.checkpoint.root, self.checkpoint.other_files)
        self._inventories = surroundings.inventories(self.checkpoint, key, self.identity, self.digests)

    @contextmanager
    def copy(self, licensee: str, covering: bool = True) -> Iterator["Copy"]:
        """One at a time. Unless it is `covering`, the copy is as version 0.2.0 made it, with no inventory."""
        receipts, marked = {}, dict[str, MarkedFile]()
        with ExitStack() as marks:
            for part, copier in self._copiers.items():
                with naming(self._copiers, part), collector.paused():
                    inventory = self._inventories[part] if covering else None
                    if self.is_direct:
                        draft = copier.drafted(licensee, inventory)
                        receipts[part] = draft.receipt
                        marked |= self._marked_files(part, draft)
                    else:
                        receipts[part] = marks.enter_context(copier.marked(licensee, inventory))
            if not self.is_direct:
                self.checkpoint.save(self.checkpoint.root)
                self._watched = {name: Watched(self.checkpoint.root / name) for name in self.files}
            yield Copy(self, Receipt.of_parts(self.key, receipts), self._watched, marked, covering)

    def _study(
        self, copy: Checkpoint, chosen: Callable[..., Options], known: dict[str, Contents] | None, device: str | None
    ) -> None:
        self.checkpoint, self._copiers, receipts = copy, dict[str, Copier](), receipts_for(copy.parts, known or {})
        for name, part in copy.parts.items():
            with naming(copy.parts, name):
                own = partial(chosen, first=not self._copiers)
                if known is None:
                    self._copiers[name] = Copier(part, self.key, own(Options()), device=device, part=name)
                else:
                    self._copiers[name] = Copier.of_scratch(part, self.key, receipts[name], own, device, name)
        self.originals = {name: copier.original for name, copier in self._copiers.items()}

    def _marked_files(self, part: str, draft: Draft) -> dict[str, MarkedFile]:
        plate = self._copiers[part].plate
        files = {name: self.checkpoint.opened.get(name) for name in self.checkpoint.files_of[part]}
        for name, file in files.items():
            if isinstance(file, SafetensorsFile) and name not in self._slabs:
                places = zip(plate.original.everything, plate.original.numbers, strict=True)
                layouts = ((entry, number, draft.directory.listings[number].layout) for entry, number in places)
                bearers = {entry.address: Bearer(n, layout.block) for entry, n, layout in layouts if layout.grid}
                self._slabs[name] = Slabs(self._watched[name], file.header_bytes, [*file.groups[""].values()], bearers)
        return {name: MarkedFile(self._slabs[name], partial(plate.print, draft)) for name in files if files[name]}


class Copy:
    """One licensee's copy. Its receipt is known before any of it has been made."""

    def __init__(
        self,
        edition: Edition,
        receipt: Receipt,
        files: Mapping[str, Watched],
        marked: Mapping[str, MarkedFile],
        covering: bool,
    ) -> None:
        self.receipt = receipt
        self._edition, self._files, self._marked, self._covering = edition, files, marked, covering

    def open(self, name: str) -> Stream:
        """One of the edition's files."""
        return Stream(*self.contents(name))

    def contents(self, name: str) -> tuple[int, Callable[[int], memoryview]]:
        """What a `Stream` of that file is made from."""
        return self._files[name].size, (self._marked.get(name) or self._files[name]).bytes_from

    def save(self, path: Path) -> None:
        if not self._edition.is_direct:
            self._edition.checkpoint.save(path)
            return
        for name in self._edition.files:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            stream_to_disk(self.open(name).readinto, path / name)

    def signature(self, name: str, terms: Terms) -> bytes:
        """For a file or folder of that name. Weights that have not been read yet are made for it, and let go."""
        if self._covering:
            return self._draft.signed(self._edition.key, name, terms)
        return to_bare_bytes(self._edition.key, self._draft.fields)

    @cached_property
    def _draft(self) -> signing.Draft:
        copy, others = self._edition.checkpoint, self._edition.digests
        wholes, hashes = dict[str, bytes](), dict[int, np.ndarray]()
        for name, file in self._marked.items():
            wholes[name], own = file.digests()
            hashes |= own

        def measure(tensors: Sequence[tuple[Entry, Layout]]) -> np.ndarray:
            found = [hashes[entry.address] for entry, _ in tensors if entry.count]
            return np.concatenate(found).reshape(-1).view(DIGEST)

        needed = {n: sha for n, sha in others.items() if not (self._covering and n in copy.optimiser_files)}
        with ThreadPoolExecutor(1) as hasher:  # whole files are hashed while their blocks are
            rest = hasher.submit(surroundings.file_digests, copy.root, {*copy.weight_files} - {*wholes}).result
            fields = manifest.describe(copy, needed, rest, self._covering, measure if hashes else None)
        return signing.Draft(fields, dict(sorted((others | wholes | rest()).items())))


def _is_plain(shipped: Shipment, key: Key) -> bool:
    """Whether the files are safetensors in which nothing but floating-point weights will change."""
    source = shipped.source
    files = [source.opened[name] for name in shipped.marked if name in source.opened]
    if not all(isinstance(file, SafetensorsFile) and not file.states_hashes for file in files):
        return False
    parts = (part.read() for name, part in source.parts.items() if source.files_of[name][0] in shipped.marked)
    return not any(holders(entries) or frames.seek_later(entries, key)() for entries in parts)
