"""Suspects that must not be owned, and the null statistic beside its bound: `python -m bench.answers.controls PLOT`.

Each suspect is read once. A reading does not depend on the pilot or the codes, so each trial draws those afresh.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import srdw_fast as sf
from bench.answers.services import MINILM, Embedder, answered, in_int8, marked, sentences
from srdw_fast.forensics.answers.tracing import readings
from srdw_fast.forensics.answers.verdicts import judge
from srdw_fast.forensics.decoding import Decoder
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern

TRIALS, NAMES = 1000, [f"licensee {number}" for number in range(100)]


def main(plot: str) -> None:
    key, original = sf.Key(bytes(32)), Embedder(MINILM).eval()
    suspects = {
        "The original, in int8": in_int8(original),
        "Another key's copy": marked(original, sf.Key(bytes(range(32)))),
        "An independent model": Embedder("sentence-transformers/all-MiniLM-L12-v2").eval(),
    }
    keys = [key, *(sf.Key(number.to_bytes(32)) for number in range(1, TRIALS))]
    decoders, figure = [Decoder(own, NAMES) for own in keys], Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, suspect in suspects.items():
        *_, last = readings(original, key, [], answered(suspect.requires_grad_(False), sentences(32)))[0]
        reports = [judge([last], [], decoder, own).report for decoder, own in zip(decoders, keys, strict=True)]
        scores = [
            chance.correlation(last.readings[0][pattern.PILOT], codes.pilot(own, "fingerprint"))[0] for own in keys
        ]
        owned, least = sum(report.owned for report in reports), min(report.p_value for report in reports)
        print(f"{label}: owned in {owned} of {TRIALS}; least p = {least:.2g}; greatest z = {max(scores):.2f}")
        axes.step(np.sort(scores), np.arange(TRIALS, 0, -1) / TRIALS, label=label)
    span = np.linspace(0, 4.5, 50)
    axes.plot(span, np.exp(-(span**2) / 2), "k--", label="The bound")
    axes.set(xlim=(0, 4.5), yscale="log", xlabel="The pilot's z", ylabel="Share of trials that reach it")
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
