"""Each bound is multiplied by the number of things tried. Each test finds one factor from the uncorrected bounds."""

import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned

import srdw_fast as sf
from srdw_fast.marks import chance, codes, digits, names
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.seal import inspection
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Arrangement, Located
from srdw_fast.protection import readers
from srdw_fast.protection.readers.interface import Found, Reader
from srdw_fast.release.copies.ledger import receipt_path

KEY = sf.Key(bytes(32))
WAYS = 2  # an ordinary suspect is read as it lies, and transposed


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(512, 768, generator=generator) / 20 for name in "abc"}


def marked_with(seed, message):
    receipt = sf.protect(model := weights(seed), KEY, message, max_change=0.2)
    return model, receipt


def rounded(model):
    """Without its seal, but with its fingerprint."""
    return {name: tensor.bfloat16() for name, tensor in model.items()}


def entries_of(model):
    return names.in_order(sf.Weights(model).read())[0]


def evidence(report, mark):
    return next(found.log10_p for found in report.evidence if found.mark == mark)


def tries(corrected, bound):
    assert corrected < -9
    return pytest.approx(10 ** (corrected - bound), rel=1e-6)


@pytest.fixture(scope="module")
def marked():
    return marked_with(0, "Acme")


@pytest.fixture(scope="module")
def leak(marked):
    return rounded(marked[0])


@pytest.fixture
def bounds(monkeypatch):
    """Each uncorrected bound that a pilot was given."""
    seen, correlation = [], chance.correlation

    def listening(readings, code):
        seen.append((found := correlation(readings, code))[1])
        return found

    monkeypatch.setattr(chance, "correlation", listening)
    return seen


def test_the_verdict_counts_every_mark_even_one_that_was_passed_over(leak):
    report = sf.verify(leak, KEY)
    assert [found.mark for found in report.evidence] == ["fingerprint", "seal"]
    assert tries(report.log10_p, evidence(report, "fingerprint")) == WAYS * len(readers.READERS) >= 6
    assert len({(reader.mark, reader.version) for reader in readers.READERS}) == len(readers.READERS)


def test_a_new_mark_is_one_row(monkeypatch):
    row = Reader("new", 1, lambda case: Found(-20.0, "as if", codes.summary(case.key, b"Zeta")))
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, row))
    report = sf.verify(weights(0), KEY)
    assert (report.owned, report.message, report.evidence[-1].mark) == (True, "Zeta", "new")
    assert tries(report.log10_p, -20) == WAYS * len(readers.READERS)


def test_a_mark_just_past_the_threshold_does_not_convince_among_the_others(monkeypatch):
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, Reader("new", 1, lambda _: Found(-9.3, "as if"))))
    assert sf.verify(weights(0), KEY).verdict == "unmarked"


@pytest.mark.parametrize(("receipt", "original", "readings"), [(0, 0, 1), (1, 0, 2), (0, 1, 4), (1, 1, 5)])
def test_the_fingerprint_counts_its_readings(marked, leak, bounds, receipt, original, readings):
    report = sf.verify(leak, KEY, marked[1] if receipt else None, weights(0) if original else None)
    assert tries(evidence(report, "fingerprint"), min(bounds)) == readings == len(bounds)


@pytest.mark.parametrize("message_reads", [True, False])
def test_each_different_arrangement_of_a_new_locator_counts(leak, bounds, monkeypatch, message_reads):
    def shifted(search):
        for by in (0, 1, 2, 2):
            yield Arrangement("", {n: replace(slot, rank=slot.rank + by) for n, slot in search.renamable.items()})

    monkeypatch.setattr(locators, "LOCATORS", (*locators.LOCATORS, shifted))
    if not message_reads:
        monkeypatch.setattr(codes, "decode", lambda *_: None)
    assert tries(evidence(sf.verify(leak, KEY), "fingerprint"), bounds[0]) == 3


def test_a_new_disguise_is_one_row_and_gets_only_what_is_missing(marked, leak, monkeypatch):
    def by_rolling(search):
        for number, known in search.wanted.items():
            values = suspect[known.name].float().roll(-100, 1).numpy()
            yield Located(number, values, None, 1.0, ((known.name, "rolled"),))

    suspect = leak | {"b": leak["b"].roll(100, 1)}
    assert sf.verify(suspect, KEY, marked[1]).coverage == pytest.approx(2 / 3)
    monkeypatch.setattr(locators, "LOCATORS", (*locators.LOCATORS, by_rolling))
    report = sf.verify(suspect, KEY, marked[1])
    assert (report.coverage, [match.how for match in report.matches]) == (1, ["whole", "rolled", "whole"])
    assert evidence(report, "fingerprint") == evidence(sf.verify(leak, KEY, marked[1]), "fingerprint")


def test_the_digits_count_their_guesses(bounds):
    sf.protect(model := {"a": weights(0)["a"]}, KEY, "Acme", max_change=0)
    bounds.clear()
    assert tries(evidence(sf.verify(model, KEY), "digits"), min(bounds)) == digits.TRIES == 15


def test_the_seal_counts_its_tags_and_its_frames(marked):
    model, receipt = marked
    tags = inspection.by_directory(entries_of(model), KEY, receipt.open(KEY).directory)
    assert tries(evidence(sf.verify(model, KEY), "seal"), tags.log10_p) == 2


def test_the_seal_counts_the_directories_that_it_finds(marked):
    model, receipt = marked
    beside = model | {f"z{name}": tensor for name, tensor in marked_with(1, "Zeta")[0].items()}
    tags = inspection.by_directory(entries_of(beside), KEY, receipt.open(KEY).directory)
    assert tries(evidence(sf.verify(beside, KEY), "seal"), tags.log10_p) == 2 * 2


@pytest.fixture(scope="module")
def two_parts(leak, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for name, model in {"first": leak, "second": rounded(weights(1))}.items():
        (folder / name).mkdir()
        save_file(cloned(model), folder / name / "model.safetensors")
    return folder


def test_a_checkpoint_counts_its_parts(leak, two_parts):
    assert tries(sf.verify_checkpoint(two_parts, KEY).log10_p, sf.verify(leak, KEY).log10_p) == 2


def named(suspect, ledger):
    (found,) = sf.trace(suspect, KEY, ledger).licensees
    assert found.name == "Acme"
    return found.log10_p


def test_a_trace_counts_its_six_correlations_and_the_collisions(leak):
    entries = entries_of(leak)
    copy = pattern.read(entries, KEY, pattern.slots(entries)).sums[pattern.COPY].astype(float)
    alone = chance.hoeffding(codes.copy_codes(KEY, [b"Acme"]) @ copy, copy @ copy)[0]
    assert alone < codes.LOG10_COLLISION  # so the copy code is the best of the tests
    assert named(leak, ["Acme"]) == pytest.approx(alone + math.log10(2 * 6), abs=1e-3)


def test_a_trace_counts_its_licensees(leak):
    assert named(leak, ["Acme", *map(str, range(99))]) == pytest.approx(named(leak, ["Acme"]) + 2, abs=1e-3)


def test_a_trace_counts_its_parts(leak, two_parts):
    assert tries(named(two_parts, ["Acme"]), named(leak, ["Acme"])) == 2


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    folder = tmp_path_factory.mktemp("issued")
    save_file(weights(0), folder / "model.safetensors")
    done = sf.issue(folder / "model.safetensors", KEY, ["Acme", "Zeta"], folder / "out", max_change=0.2)
    copy = next(row.copy for row in done.written if row.licensee == "Acme")
    return done.ledger, receipt_path(done.ledger, copy), load_file(done.ledger.parent / copy)


def test_a_trace_with_a_ledgers_folder_counts_its_three_looks(leak, issued):
    ledger, receipt, _ = issued
    harder, plain = (sf.trace(leak, KEY, given, receipt) for given in (ledger, ["Acme", "Zeta"]))
    assert tries(harder.licensees[0].log10_p, plain.licensees[0].log10_p) == 3
    assert tries(harder.report.log10_p, plain.report.log10_p) == 3


def test_a_trace_by_one_block_counts_licensees_parts_and_looks(issued, monkeypatch, tmp_path):
    seen, coincidences = [], chance.coincidences

    def listening(*counts, **more):
        seen.append(coincidences(*counts, **more))
        return seen[-1]

    ledger, _, copy = issued
    suspect = {"first": weights(1)["b"], "second": weights(2)["b"]}
    suspect["first"].view(-1)[16384:32768] = copy["b"].view(-1)[16384:32768]
    for name, tensor in suspect.items():
        (tmp_path / name).mkdir()
        save_file({"x": tensor}, tmp_path / name / "model.safetensors")
    monkeypatch.setattr(chance, "coincidences", listening)
    assert tries(named(tmp_path, ledger), seen[-1]) == 2 * 2 * 3
