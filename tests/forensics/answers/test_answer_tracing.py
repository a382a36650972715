import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned, same_bits
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import srdw_fast as sf
from srdw_fast.forensics.answers.choices import Choices
from srdw_fast.forensics.answers.derivatives import Bins
from srdw_fast.forensics.answers.tracing import readings
from srdw_fast.forensics.answers.verdicts import _needed
from srdw_fast.marks import codes

KEY, OTHER_KEY = sf.Key(bytes(range(32))), sf.Key(bytes(32))
NAMES = ["Acme", "Bolt", *(f"innocent {number}" for number in range(50))]


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(512, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 100)
    layers[-1].weight.data *= 40
    return nn.Sequential(*layers).eval()


def marked(model, key=KEY, name="Acme"):
    model = copy.deepcopy(model)
    sf.protect(model, key, name)
    return model


@pytest.fixture(scope="module")
def original():
    return network()


@pytest.fixture(scope="module")
def leak(original):
    return marked(original)


def asked(suspect, serve=lambda scores: scores, count=2, size=16, width=512):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():  # which is still in force while the batch is read
        for _ in range(count):
            inputs = torch.randn(size, width, generator=generator)
            yield inputs, serve(suspect(inputs))


def named(trace):
    return [suspect.name for suspect in trace.licensees]


SERVICES = {
    "scores": (lambda s: s, 16),
    "temperature and offset": (lambda s: s / 3 + 7 + torch.arange(len(s))[:, None], 16),
    "an offset for each class": (lambda s: 2 * s + torch.arange(100), 16),
    "log-probabilities": (lambda s: (s / 0.7).log_softmax(1), 16),
    "percentages": (lambda s: 100 * s.softmax(1).numpy(), 16),
    "sigmoids": (lambda s: s.sigmoid(), 16),
    "unit embeddings": (lambda s: F.normalize(s).half(), 16),
    "centred unit embeddings": (lambda s: F.normalize(s - torch.arange(100).cos()), 16),
    "standardised dimensions": (lambda s: (s - 1) / (2 + torch.arange(100).cos()), 16),
    "int8 embeddings": (lambda s: (s * 127 / s.abs().max()).round().char(), 16),
    "gaps": (lambda s: s.where(s > 0, torch.nan), 16),
    "rounded probabilities": (lambda s: s.softmax(1).round(decimals=3), 64),
    "top 5": (lambda s: (2 * s).softmax(1).topk(5), 128),
    "top 5, standardised": (lambda s: (F.layer_norm(s.topk(5).values, (5,)), s.topk(5).indices), 128),
    "top probability": (lambda s: s.softmax(1).topk(1), 512),
    "labels": (lambda s: s.argmax(1), 2048),
}


@pytest.mark.parametrize("service", SERVICES)
def test_the_licensee_is_named(original, leak, service):
    serve, size = SERVICES[service]
    trace = sf.trace_answers(original, KEY, NAMES, asked(leak, serve, 3, size))
    assert named(trace) == ["Acme"] and trace.report.owned and not trace.report.intact
    assert (trace.answers, trace.more_answers) == (3 * size, 0) and isinstance(trace, sf.Trace)


@pytest.mark.slow
def test_samples_name_the_licensee(original, leak):
    batches = asked(leak, lambda s: torch.multinomial((s / 0.5).softmax(1), 1), 6, 8192)
    assert named(sf.trace_answers(original, KEY, NAMES, batches)) == ["Acme"]


def test_stray_choices_do_not_blunt_the_others():
    generator = torch.Generator().manual_seed(0)
    scores, change = torch.randn(2, 4000, 8, generator=generator, dtype=torch.float64)
    chosen = (scores + 0.03 * change).argmax(1, keepdim=True)
    strays = chosen.where(torch.arange(4000)[:, None] % 100 > 0, scores.argmin(1, keepdim=True))
    clean, blunted = (Choices().misfit(one, scores[None]) for one in (chosen, strays))
    assert F.cosine_similarity(clean.flatten(), blunted.flatten(), 0) > 0.95


@pytest.mark.parametrize("service", ["scores", "top 5", "labels"])
def test_controls_are_inconclusive(original, service):
    for suspect in (original, marked(original, OTHER_KEY), network(1), lambda x: torch.zeros(len(x), 100)):
        trace = sf.trace_answers(original, KEY, NAMES, asked(suspect, SERVICES[service][0], size=32))
        assert trace.report.verdict == "inconclusive" and trace.report.log10_p > -2.5 and not trace.licensees
        assert trace.more_answers > 64 and "no sign" in trace.report.notes[0]


@pytest.mark.parametrize(("service", "bits"), [("scores", None), ("labels", None), ("top 5", 3)])
def test_the_reading_never_sees_a_code(original, leak, monkeypatch, service, bits):
    """Which is why the bounds hold. The pilot only refuses a marked original."""
    suspect, quantised = (in_bits(one, bits) for one in (leak, original)) if bits else (leak, None)
    batches = list(asked(suspect, SERVICES[service][0], size=64))
    (*_, before), _ = readings(original, KEY, [], batches, quantised)
    monkeypatch.setattr(codes, "_signs", lambda data: np.ones(8 * len(data), np.int8))
    (*_, after), _ = readings(original, KEY, [], batches, quantised)
    assert before.readings[0].any() and np.array_equal(before.readings, after.readings)
    assert before.rounds_alike == bool(bits)


def test_a_copy_from_another_ledger_is_owned_but_frames_nobody(original, leak):
    trace = sf.trace_answers(original, KEY, NAMES[1:], asked(leak, count=8))
    assert trace.report.owned and not trace.licensees and trace.report.message == "Acme"
    assert trace.more_answers == 0 and "another ledger" in trace.report.notes[0]


def test_two_averaged_copies_are_both_named(original, leak):
    other = marked(original, name="Bolt")
    trace = sf.trace_answers(original, KEY, NAMES, asked(lambda x: leak(x) + other(x), count=4))
    assert sorted(named(trace)) == ["Acme", "Bolt"]


def test_the_estimate_of_more_answers_is_about_right(original, leak):
    def after(answers):
        return sf.trace_answers(original, KEY, NAMES, asked(leak, lambda s: s.topk(3), answers // 32, 32))

    early = after(64)
    assert early.report.verdict == "inconclusive" and 32 <= early.more_answers <= 600
    late = after(early.answers + early.more_answers + 31)
    assert named(late) == ["Acme"] and late.to_dict()["curve"][-1]["log10_licensee"] <= -9


def test_a_lucky_pilot_does_not_shrink_the_estimate():
    more, _ = _needed(answers=8209, score=6.0, bound=-0.7, names=10_000, tries=2, log10_p=-7.5)
    assert more == 17_000


@pytest.mark.parametrize("rows", [512, 1])
def test_the_rounding_of_small_matrices_is_taken_out(rows, monkeypatch):
    model = nn.Sequential(nn.Linear(24, 512), nn.GELU(), network()).eval()
    model[0].weight.data[:, 0] *= 100  # so that the other weights round coarsely
    leak = marked(model)
    weights = leak[0].weight.data.view(rows, -1)
    scales = weights.abs().amax(1, keepdim=True) / 127
    weights.copy_((weights / scales).round() * scales)
    batches = [(x, leak(x).detach()) for x in (torch.randn(3, 16, 24) * (torch.arange(24) > 0))]
    assert named(sf.trace_answers(model, KEY, NAMES, batches)) == ["Acme"]
    monkeypatch.setattr(Bins, "rounded", lambda self, inputs, by_row: model(inputs))
    assert not named(sf.trace_answers(model, KEY, NAMES, batches))


def in_bits(model, bits):
    model = copy.deepcopy(model)
    for weights in (one.data.view(-1, 32) for one in model.parameters() if one.ndim > 1):
        scales = weights.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        weights.copy_((weights / scales).round() * scales)
    return model


@pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")
def test_the_quantised_original_sharpens_a_quantised_suspect(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512))
    batches = list(asked(in_bits(leak := marked(model), 3), count=1))
    renamed = {f"other.{name}": one for name, one in in_bits(model, 3).state_dict().items()}
    save_file(renamed, right := tmp_path / "quantised.safetensors")
    guessed, wrong = (sf.trace_answers(model, KEY, NAMES, batches, quantised=one) for one in (right, in_bits(model, 4)))
    assert named(guessed) == ["Acme"] and not guessed.report.notes
    assert not named(wrong) and "quantised another way" in wrong.report.notes[0]
    for other, words in ((model, "no rounded"), (in_bits(network(), 4), "no rounded"), (in_bits(leak, 4), "bears")):
        with pytest.raises(sf.InputError, match=words):
            sf.trace_answers(model, KEY, NAMES, batches, quantised=other)


def test_gaps_are_not_answers(original, leak):
    def serve(scores):
        values, indices = scores.topk(40)
        return values, indices.where(torch.arange(32)[:, None] % 2 == 0, -1)

    trace = sf.trace_answers(original, KEY, NAMES, asked(leak, serve, size=32))
    assert named(trace) == ["Acme"] and trace.answers == 32


def test_single_answers_are_fitted_together(original, leak):
    trace = sf.trace_answers(original, KEY, NAMES, asked(leak, count=20, size=1))
    assert named(trace) == ["Acme"] and [point.answers for point in trace.curve] == [16, 20]


def test_the_module_is_left_as_it_was(original, leak):
    model = copy.deepcopy(original).train()
    model[1].eval(), model[0].requires_grad_(False)
    model[3].weight.grad = kept = torch.ones(512, 512)
    before, parameters, state = cloned(model), list(model.parameters()), torch.get_rng_state()
    with torch.inference_mode():
        assert named(sf.trace_answers(model, KEY, NAMES, asked(leak))) == ["Acme"]
    with pytest.raises(RuntimeError):
        sf.trace_answers(model, KEY, NAMES, [(torch.ones(4, 7), torch.ones(4, 100))])
    assert same_bits(cloned(model), before) and all(map(lambda a, b: a is b, model.parameters(), parameters))
    assert [part.training for part in model] == [True, False, True, True, True, True]
    assert [(p.requires_grad, p.grad is None) for p in parameters[:3]] == [(False, True), (False, True), (True, False)]
    assert model[3].weight.grad is kept and kept.eq(1).all() and torch.equal(state, torch.get_rng_state())


def test_a_pruned_module_keeps_its_derived_weights():
    model, leak = network(), network()
    for one in (model, leak):
        prune.l1_unstructured(one[3], "weight", 0.2)
    sf.protect(leak, KEY, "Acme")
    derived = model[3].weight
    assert named(sf.trace_answers(model, KEY, NAMES, asked(leak))) == ["Acme"] and model[3].weight is derived


def test_no_two_gradients_are_held_at_once(original, leak, monkeypatch):
    held, binned = [], Bins._bin

    def counting(self, *arguments):
        held.append(sum(one.grad is not None for one in self._tensors.values()))
        binned(self, *arguments)

    monkeypatch.setattr(Bins, "_bin", counting)
    sf.trace_answers(original, KEY, NAMES, asked(leak))
    assert held == [1] * 6


class Reader(nn.Module):
    """Takes named inputs, gives a mapping, and uses a matrix outside its owner's forward."""

    def __init__(self, tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 256), nn.Linear(256, 1000, bias=False)
        self.layer = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True)
        self.head.weight = self.embedding.weight if tied else nn.Parameter(self.embedding.weight.detach().clone())

    def forward(self, tokens, shift):
        hidden = self.layer(self.embedding(tokens + shift))
        return {"hidden": hidden, "logits": self.head(hidden)}


@pytest.mark.parametrize("tied", [True, False])
def test_a_16_bit_transformer_with_a_tied_or_copied_head(tied):
    model = Reader(tied).bfloat16().eval()
    leak, inputs = marked(model).float(), [{"tokens": torch.randint(999, (4, 16)), "shift": 1} for _ in range(2)]
    batches = [(one, leak(**one)["logits"].topk(20)) for one in inputs]
    assert named(sf.trace_answers(model, KEY, NAMES, batches)) == ["Acme"]
    assert model.head.weight.dtype == torch.bfloat16


class Fused(nn.Module):
    """As a loader may build it: without one of the file's matrices, in another order, and with experts stacked."""

    def __init__(self, stored):
        super().__init__()
        experts = [torch.cat([stored[f"expert.{n}.{part}"] for part in ("gate", "up")]) for n in (0, 1)]
        self.experts, self.a_head = nn.Parameter(torch.stack(experts)), nn.Parameter(stored["head"].clone())

    def forward(self, inputs):
        gate, up = (inputs @ self.experts.mT).chunk(2, -1)
        return (F.silu(gate) * up).sum(0) @ self.a_head.T


@pytest.mark.parametrize("guide", ["receipt", "name_or_path"])
def test_a_module_that_differs_from_the_issued_file(tmp_path, guide):
    names = ["dropped", "head", *(f"expert.{n}.{part}" for n in (0, 1) for part in ("gate", "up"))]
    stored, folder = {name: torch.randn(320, 320) / 18 for name in names}, tmp_path / "model"
    folder.mkdir(), (folder / "config.json").write_text("{}"), save_file(stored, folder / "model.safetensors")
    issued = sf.issue(folder, KEY, ["Acme"], tmp_path / "release")
    leak, model = Fused(load_file(tmp_path / "release" / issued.written[0].copy / "model.safetensors")), Fused(stored)
    assert not sf.trace_answers(model, KEY, NAMES, asked(leak, width=320)).report.owned
    if guide == "name_or_path":
        model.name_or_path = str(folder)
    ledger = issued.ledger if guide == "receipt" else NAMES
    assert named(sf.trace_answers(model, KEY, ledger, asked(leak, width=320))) == ["Acme"]


class Frozen(nn.Module):
    def __init__(self, stored):
        super().__init__()
        self.first, self.second = (nn.Parameter(stored[name].float()) for name in ("a.2.weight", "a.10.weight"))

    def forward(self, inputs):
        return F.gelu(inputs @ self.first.flatten(1).T) @ self.second


def test_a_copy_that_the_first_release_marked(tmp_path):
    path, name = Path(__file__).parents[2] / "vectors/1/marked.safetensors", "Müller & Söhne"
    sf.restore_checkpoint(path, KEY, tmp_path / "original.safetensors", f"{path}.receipt")
    model, leak = Frozen(load_file(tmp_path / "original.safetensors")), Frozen(load_file(path))
    assert named(sf.trace_answers(model, KEY, [*NAMES, name], asked(leak, width=576))) == [name]


def test_the_page_plots_the_evidence(original, leak, tmp_path):
    for suspect, words in ((leak, "These answers bear the owner's mark"), (original, "32 answers are too few")):
        trace = sf.trace_answers(original, KEY, NAMES, asked(suspect))
        sf.write_report(trace, KEY, tmp_path / "page.html", overwrite=True)
        page = (tmp_path / "page.html").read_text()
        assert words in page.replace("&#39;", "'") and page.count("<polyline") == 2 and "has been changed" not in page
        assert ("Acme" in page) == (suspect is leak) and "innocent" not in page


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ([], "no answers"),
        ([torch.zeros(2, 512)], "pair of inputs and answers"),
        ([(torch.zeros(2, 512), torch.zeros(2, 5))], r"shape \(2, 5\) do not fit"),
        ([(torch.zeros(2, 512), torch.tensor([3, 100]))], "class or token 100"),
        ([(torch.zeros(2, 512), (torch.zeros(2, 5).long(), torch.zeros(2, 5)))], "as torch.topk gives"),
        ([(torch.zeros(2, 512), "cat")], "answers are a tensor"),
    ],
)
def test_bad_batches_are_refused(original, batches, words):
    with pytest.raises(sf.InputError, match=words):
        sf.trace_answers(original, KEY, NAMES, batches)


def test_a_wrong_original_is_refused(leak):
    for model, words in (
        (leak, "bears this key's mark"),
        (nn.Linear(4, 4), "no matrix"),
        (leak.state_dict(), "module"),
    ):
        with pytest.raises(sf.InputError, match=words):
            sf.trace_answers(model, KEY, NAMES, asked(leak))


@pytest.mark.gpu
def test_on_a_gpu(original, leak, spare_the_emulator):
    trace = sf.trace_answers(copy.deepcopy(original).cuda(), KEY, NAMES, asked(leak, lambda s: s.topk(30)))
    assert named(trace) == ["Acme"]
