"""Suspects that must not be owned, and the null statistic beside its bound: `python -m bench.answers.controls PLOT`.

Each suspect is read once. A reading does not depend on the pilot or the codes, so each trial draws those afresh.
"""

import sys
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import srdw_fast as sf
from bench.answers.chats import asked, chat, smollm
from bench.answers.services import MINILM, Embedder, Served, Trial, answered, images, in_int8, resnet, sentences
from srdw_fast.forensics.answers.tracing import readings
from srdw_fast.forensics.answers.verdicts import judge
from srdw_fast.forensics.decoding import Decoder
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.reproduction.markdown import lines

TRIALS, NAMES = 1000, [f"licensee {number}" for number in range(100)]
OWNER, OTHER, TOKENS = Trial(0), Trial(1, 500), 256
KINDS = "The original, in 8 bits", "Another key's copy", "An independent model"


def embedders() -> Iterator[Served]:
    original = Embedder(MINILM).eval()
    for suspect in (in_int8(original), OTHER.marked(original), Embedder(MINILM.replace("L6", "L12")).eval()):
        yield Served(original, answered(suspect.requires_grad_(False), sentences(32)))


def classifiers() -> Iterator[Served]:
    for suspect in (in_int8(resnet()), OTHER.marked(resnet()), resnet("resnet18.a1_in1k")):
        yield Served(resnet(), answered(suspect.requires_grad_(False), images(16)))


def language_models() -> Iterator[Served]:
    original, larger = smollm()[0], "HuggingFaceTB/SmolLM2-360M-Instruct"
    yield Served(original, asked(lambda: original, "Q8_0", TOKENS, OWNER.folder / "original.jsonl"))
    yield chat("F16", OTHER)
    yield Served(original, asked(lambda: smollm(larger)[0], "Q8_0", TOKENS, OWNER.folder / "independent.jsonl"))


def rows(figure: Figure) -> Iterator[list[str]]:
    keys = [OWNER.key, *(sf.Key(number.to_bytes(32)) for number in range(1, TRIALS))]
    decoders, pilots = [Decoder(key, NAMES) for key in keys], [codes.pilot(key, "fingerprint") for key in keys]
    families = {"all-MiniLM-L6-v2": embedders, "ResNet-50": classifiers, "SmolLM2": language_models}
    for axes, (name, suspects) in zip(figure.subplots(1, 3, sharey=True), families.items(), strict=True):
        for kind, served in zip(KINDS, suspects(), strict=True):
            *_, last = readings(served.original, OWNER.key, [], served.batches)[0]
            reports = [judge([last], [], decoder, key).report for decoder, key in zip(decoders, keys, strict=True)]
            scores = [chance.correlation(last.readings[0][pattern.PILOT], pilot)[0] for pilot in pilots]
            owned, least = sum(report.owned for report in reports), min(report.p_value for report in reports)
            axes.step(np.sort(scores), np.arange(TRIALS, 0, -1) / TRIALS, label=kind)
            yield [name, kind, f"{last.answers}", f"{owned} of {TRIALS:,}", f"{least:.2g}", f"{max(scores):.1f}"]
        span = np.linspace(0, 4.5, 50)
        axes.plot(span, np.exp(-(span**2) / 2), "k--", label="The bound")
        axes.set(xlim=(0, 4.5), yscale="log", xlabel="The pilot's z", title=name)


def main(plot: str) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    for line in lines(["Original", "Suspect", "Answers", "Owned", "Least p", "Greatest z"], rows(figure), left=2):
        print(line, flush=True)
    figure.axes[0].set_ylabel("Share of trials that reach it")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
