"""Decides for each file of a folder whether it is marked, shipped as it is, or held back."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, contents, folder
from srdw_fast.checkpoints.parts import beside
from srdw_fast.errors import InputError, NoFingerprintWarning
from srdw_fast.files import PathLike, head
from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, has_both_signs
from srdw_fast.marks.bearers.tables import find_tables
from srdw_fast.ops.survey import survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.owners import LEDGER, PUBLIC_KEY, owners_file
from srdw_fast.release.shipping import private, screening
from srdw_fast.release.shipping.networks import Bundle, bundles
from srdw_fast.release.shipping.twins import Twins, is_mask
from srdw_fast.stored.bundle import SIGNATURE_STARTS
from srdw_fast.stored.magic import RECEIPT_MAGIC

_DATA_SHARE, _LEAST_ROOM = 0.4, 20_000  # all other files together have room for fewer weights than the network has
_FEW_NUMBERS = 256  # as in code and settings, which do not share the fate of large files
_NOTES_PER_REASON = 8


@dataclass(frozen=True)
class Shipment:
    """Names are relative to the model's folder."""

    source: Checkpoint
    marked: tuple[str, ...]  # the networks' files, with their indexes
    unchanged: tuple[str, ...]
    held_back: dict[str, str]  # each with the reason
    notes: tuple[str, ...]
    too_small: tuple[str, ...] = ()  # networks among the unchanged files

    def working_copy(self, path: Path) -> Checkpoint:
        """A writable copy at `path`, whose parts are the networks."""
        folder.copy_files(self.source.root, self.marked + self.unchanged, path)
        return self._networks(Checkpoint(path, writable=True, data=self.unchanged, apart=self.source.apart))

    def in_place(self) -> Checkpoint:
        """What `working_copy` would hold, read-only, where it lies."""
        source = self.source
        view = Checkpoint(
            source.root, data={*source.weight_files, *source.other_files} - {*self.marked}, apart=source.apart
        )
        view.other_files = list(self.unchanged)
        return self._networks(view)

    def _networks(self, copy: Checkpoint) -> Checkpoint:
        for name in self.too_small:
            warnings.warn(f"{name}: {screening.SMALL_NETWORK}", NoFingerprintWarning, stacklevel=4)
        data = [name for name, part in copy.parts.items() if len(copy.parts) > 1 and _is_computed(part.entries)]
        if len(data) < len(copy.parts):
            copy.set_aside(data)
        return copy


def shipment(
    source: Checkpoint,
    include: Iterable[PathLike] = (),
    inputs: Iterable[Path] = (),
    key: Key | None = None,
    licensees: Iterable[str] = (),
) -> Shipment:
    """What a customer gets. `include` adds files, by path or pattern; `inputs` are the command's other files."""
    include = [include] if isinstance(include, str | os.PathLike) else list(include)
    own = private.Inputs(inputs, key, licensees)
    if source.root.is_dir():
        decision = _Decision(source, include, own)
        _refuse_faults(source, {*decision.marked, *decision.damaged})
        decided = decision.result()
        _refuse_broken(decided)
    elif include:
        raise InputError(f"{source.root} is a single file, so nothing can be included: give its folder")
    else:
        decided = Shipment(source, ("",), (), {}, tuple(source.notes))
    for name in decided.marked:
        file = source.opened.get(name)
        if file and file.twin:
            raise InputError(file.twin)
        text = file.text() if file else (source.root / name).read_bytes()
        if (what := private.owners_within(text, own)) or private.has_credential("", text, needed=True):
            raise InputError(
                f"{source.root / name} holds {what or 'a credential'} beside its tensors: save it without that"
            )
    _refuse_faults(source, set(decided.marked))
    return decided


def held_back(source: Checkpoint, inputs: Iterable[Path] = ()) -> dict[str, str]:
    """What `shipment` would hold back, each with the reason, also of a checkpoint that cannot be marked."""
    return _Decision(source, (), private.Inputs(inputs)).result().held_back if source.root.is_dir() else {}


def whole_copy(source: Checkpoint, path: Path) -> Checkpoint:
    """A writable copy for the owner, with all files but keys, receipts and ledgers."""
    if source.faults:
        raise InputError(source.faults[0])
    others = [name for name in source.other_files if owners_file(source.root / name) in (None, PUBLIC_KEY)]
    folder.copy_files(source.root, source.weight_files + others, path)
    copy = Checkpoint(path, writable=True, data=others, apart=source.apart)
    copy.set_aside(copy.parts.keys() - source.parts.keys())
    return copy


def networks_in(source: Checkpoint) -> Checkpoint:
    """The same checkpoint, with only what would get marks as its parts."""
    if len(source.parts) == 1:
        return source
    marked = _Decision(source, [], private.Inputs(())).marked
    return Checkpoint(source.root, data=set(source.weight_files) - set(marked), apart=source.apart)


def _is_computed(entries: list[Entry]) -> bool:
    """Whether the large tensors are all tables, masks or one-signed statistics, and so neither weights nor a twin."""
    large = [entry for entry in entries if entry.count >= MIN_ELEMENTS and not is_mask(entry)]
    if not all(entry.is_float for entry in large):
        return False
    tables = find_tables(large)
    return all(at in tables or not has_both_signs(found) for at, found in enumerate(survey(large)))


def _refuse_broken(decided: Shipment) -> None:
    """A copy that would not load is not signed. Files that hold the weights are not what their names say."""
    root = decided.source.root
    for name, why in decided.held_back.items():
        place = PurePosixPath(name)
        in_pipeline = "model_index.json" in decided.unchanged and len(place.parts) == 2
        loaded = "/" not in name or in_pipeline or any(beside(name, network) for network in decided.marked)
        if loaded and screening.NEEDED.fullmatch(place.name) and why != screening.TWIN and not private.by_name(name):
            raise InputError(f"the model needs {root / name}, but {why}: mend it, remove it, or include it as it is")


def _refuse_faults(source: Checkpoint, names: set[str]) -> None:
    for name, fault in source.faults_of.items():
        if name in names:
            raise InputError(fault)


class _Decision:
    def __init__(self, source: Checkpoint, include: Iterable[PathLike], inputs: private.Inputs) -> None:
        self._source, self._root, self._inputs = source, source.root, inputs
        self._names = sorted(source.weight_files + source.other_files)
        self._held: dict[str, str] = {}
        self._remarks: dict[str, str] = {}  # on the arrays that ship unchanged
        self._patterns = {os.fspath(pattern): self._matching(os.fspath(pattern)) for pattern in include}
        self._included = {name for names in self._patterns.values() for name in names}
        self._bundles = bundles(source)
        self._hold_by_place()
        self._networks = self._choose_networks()
        self.marked = tuple(name for network in self._networks for name in network.files)
        damaged = source.faults_of.keys() - {*source.weight_files, *self._held}
        self.damaged = {name for name in damaged if not private.by_name(name)}  # without which it is incomplete

    def result(self) -> Shipment:
        source, marked = self._source, set(self.marked)
        others = [name for name in self._names if name not in marked]
        self._hold_by_content([name for name in others if name not in self._held])
        never = self._hold_owners_files(others)
        for pattern, names in self._patterns.items():
            if names <= never.keys():
                raise InputError(f"cannot include {pattern}: it is {never[min(names)]}, which is never shipped")
        added = {name: self._held.pop(name) for name in sorted(self._included & self._held.keys() - never.keys())}
        for name in added:
            if head(self._root / name).startswith(contents.LFS_POINTER):
                raise InputError(f"cannot include {name}: it is only a Git LFS pointer, so download the file first")
        held = dict(sorted((self._held | {name: f"it {what}" for name, what in source.closed.items()}).items()))
        unchanged = tuple(name for name in others if name not in held)
        data = {name: self._remarks[name] for name in unchanged if self._remarks.get(name) and name not in added}
        small = tuple(name for name, why in data.items() if why == screening.SMALL_NETWORK)
        notes = _notes("held back", held) + _notes("included unchanged", added) + _notes("left unchanged", data)
        return Shipment(source, self.marked, unchanged, held, (*source.notes, *notes), small)

    def _matching(self, pattern: str) -> set[str]:
        """The files at or below a path or pattern, which is relative to the model's folder or to the current one."""
        forms, path = {PurePosixPath(pattern).as_posix()}, Path(os.path.normpath(Path(pattern).absolute()))
        for root in (Path(os.path.normpath(self._root.absolute())), self._root.resolve()):
            if path.is_relative_to(root):
                forms.add(path.relative_to(root).as_posix())
        found = {
            name
            for name in self._names
            for place in (name, *map(str, PurePosixPath(name).parents))
            if any(place == form or fnmatchcase(place, form) for form in forms) and name.isprintable()
        }
        if not found:
            raise InputError(f"cannot include {pattern}: no file in {self._root} matches it")
        return found

    def _hold_by_place(self) -> None:
        """Holds back what is hidden, an input, or an earlier output of ours."""
        root, outputs = self._root, set[str]()
        for name in self._source.other_files:
            path, place = root / name, PurePosixPath(name)
            if place.suffix in (".sig", ".receipt") and head(path).startswith((*SIGNATURE_STARTS, RECEIPT_MAGIC)):
                outputs |= {name, str(place.with_suffix(""))}
            elif place.suffix == ".csv" and owners_file(path) == LEDGER:
                outputs |= {str(place.with_name(own)) for own in ("copies", "receipts", "origin.json")}
                if "/" in name and path.with_name("receipts").is_dir():
                    outputs.add(str(place.parent))
        usual = {name for name in self._source.opened if name.startswith(("model.", "pytorch_model."))}
        for name in self._names:
            if why := private.by_name(name):
                self._held[name] = why
            elif name not in usual and not outputs.isdisjoint((name, *map(str, PurePosixPath(name).parents))):
                self._held[name] = "it is an earlier output of srdw-fast"
            elif name not in self._source.opened and self._inputs.has_path(root / name):
                self._held[name] = "it is an input of this command"

    def _choose_networks(self) -> list[Bundle]:
        held = self._held.keys() - self._included
        free = [bundle for bundle in self._bundles if held.isdisjoint(bundle.files)]
        free = free or [bundle for bundle in self._bundles if not any(map(private.by_name, bundle.files))]
        if not free:
            name = self._bundles[0].files[0]
            raise InputError(f"{self._root} has no weights to ship but {name!r}, and {self._held[name]}: rename it")
        programs = {name for name, file in self._source.opened.items() if file.is_program}
        if any(bundle.is_network for bundle in free if programs and bundle.files[-1] not in programs):
            free = [bundle for bundle in free if bundle.files[-1] not in programs]
        if len(free) == 1:
            chosen = free
        else:
            chosen = []
            faulty = {name for name, file in self._source.opened.items() if file.fault}
            networks = (bundle for bundle in free if bundle.is_network)
            for bundle in sorted(networks, key=lambda bundle: (bundle.files[-1] in faulty, -bundle.count)):
                twins = Twins(bearer for other in chosen for bearer in other.bearers)
                if chosen and _is_bare_twin(bundle, twins, bundle.files[-1] in faulty):
                    self._held |= dict.fromkeys(bundle.files, screening.TWIN)
                else:
                    chosen.append(bundle)
            chosen = chosen or [max(free, key=lambda bundle: (bool(bundle.count), bundle.is_named_network))]
        for name in (name for bundle in chosen for name in bundle.files):
            self._held.pop(name, None)
        return chosen

    def _hold_owners_files(self, names: list[str]) -> dict[str, str]:
        never = {}
        for name in names:
            path, leaving = self._root / name, name not in self._held or name in self._included
            whole = leaving and path.stat().st_size <= contents.MAX_BYTES
            what = owners_file(path) or (private.owners_within(path.read_bytes(), self._inputs) if whole else None)
            if what and what != PUBLIC_KEY:
                never[name], self._held[name] = what, f"it is {what}"
        return never

    def _hold_by_content(self, names: list[str]) -> None:
        """Files of one kind in one folder may be pieces of one thing, so they fit the room together or not at all."""
        if not names:
            return
        twins = Twins(bearer for network in self._networks for bearer in network.bearers)
        families = defaultdict[object, dict[str, float]](dict)
        with progress.steps("choose files", len(names), "file") as step:
            for name in names:
                step(name)
                expected = bool(screening.EXPECTED.fullmatch(PurePosixPath(name).name.lower()))
                try:
                    if needed := self._screen(name, expected, twins):
                        kin = _unnumbered(name.partition("/")[0]) if "/" in name else "", PurePosixPath(name).suffix
                        families[name if expected else (kin, needed < _FEW_NUMBERS)][name] = needed
                except screening.Unfit as unfit:
                    self._held[name] = str(unfit)
        pieces = {_unnumbered(name) for name, why in self._held.items() if why == screening.TWIN}
        self._held |= {name: screening.TWIN for name in names if name not in self._held and _unnumbered(name) in pieces}
        largest = max(sum(entry.count for entry in part) for network in self._networks for part in network.parts)
        room = max(_DATA_SHARE * largest, _LEAST_ROOM)
        for family in sorted(families.values(), key=lambda family: sum(family.values())):
            small = {name: needed for name, needed in family.items() if needed <= room}
            fits = sum(small.values()) <= room
            room -= sum(small.values()) if fits else 0
            self._held |= {name: screening.TOO_LARGE for name in family if not fits or name not in small}
        self._refuse_lost_networks()
        for files in (bundle.files for bundle in self._bundles if bundle.files[0] in names):  # shards stay together
            if why := next((self._held[name] for name in files if name in self._held), None):
                self._held = dict.fromkeys(files, why) | self._held

    def _screen(self, name: str, expected: bool, twins: Twins) -> float:
        path = self._root / name
        if private.leads_astray(self._root, name, expected):
            raise screening.Unfit("it is a link to a hidden file, or out of the folder")
        if private.has_private_name(name):
            raise screening.Unfit("its name says that it is private")
        if name in self._source.optimiser_files:
            raise screening.Unfit(screening.OPTIMISER)
        room, self._remarks[name] = screening.screen(path, name, twins, self._inputs, self._source.opened.get(name))
        return room

    def _refuse_lost_networks(self) -> None:
        """A pipeline is of no use without one of its networks, so that one is not just left out."""
        marked = {name for network in self._networks for entry in network.entries for name in entry.names}
        stems = {name.rpartition(".")[0] for name in marked}
        for bundle in (bundle for bundle in self._bundles if bundle.is_named_network):
            place, name = PurePosixPath(bundle.files[-1]), bundle.files[-1]
            if (
                self._held.get(name) in (screening.TOO_LARGE, screening.QUANTISED, screening.FOREIGN)
                and name not in self._included
                and str(place.with_name("config.json")) in self._names
                and not any(beside(name, other) for other in self.marked)
                and stems.isdisjoint(entry.name.rpartition(".")[0] for entry in bundle.entries)
            ):
                raise InputError(
                    f"{self._root / name} is a network that cannot be marked, being quantised or compiled: "
                    "include it to ship it as it is, or remove it"
                )


def _is_bare_twin(bundle: Bundle, twins: Twins, faulty: bool) -> bool:
    """Whether it has another network's weights in tensors that would get no marks, as a quantised copy does."""
    bearers = set(bundle.bearers)
    packed = [e for e in bundle.entries if e not in bearers and e.count >= MIN_ELEMENTS and not is_mask(e)]
    much = sum(e.nbytes for e in packed if not e.is_float) > sum(entry.nbytes for entry in bundle.entries) / 10
    return twins.in_tensors(packed) or ((much or faulty) and twins.in_tensors(bundle.bearers))


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _notes(what: str, reasons: dict[str, str]) -> list[str]:
    by_reason = defaultdict[str, list[str]](list)
    for name, why in reasons.items():
        by_reason[why].append(name)
    notes = []
    for why, names in by_reason.items():
        notes += [f"{what} {name}: {why}" for name in names[:_NOTES_PER_REASON]]
        if more := names[_NOTES_PER_REASON:]:
            places = sorted({f"{name.partition('/')[0]}/" if "/" in name else name for name in more})
            notes.append(
                f"{what} {len(more):,} more for that reason: {', '.join(places[:50])}{', ...' * (len(places) > 50)}"
            )
    return notes
