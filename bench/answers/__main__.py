"""How many answers name one licensee of 10,000: `python -m bench.answers resnet minilm`.

A service is NAME, or NAME:MOST to allow another number of answers.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from bench.answers.chats import chat, text
from bench.answers.services import LICENSEE, Served, Trial, classifier, embeddings, in_int8, tuned
from srdw_fast.forensics.answers.tracing import readings
from srdw_fast.forensics.answers.verdicts import AnswerTrace, judge
from srdw_fast.forensics.decoding import Decoder, spellings
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.reproduction.markdown import table

NAMES = [f"licensee {number}" for number in range(10_000)]

# Each with its description, and the most answers that it may use.
SERVICES: dict[str, tuple[str, Callable[[Trial], Served], int]] = {
    "minilm": ("all-MiniLM-L6-v2, embeddings", embeddings, 100),
    "resnet": ("ResNet-50, all scores", partial(classifier, lambda model: model, 0), 32),
    "resnet-int8": ("ResNet-50 in int8, all scores", partial(classifier, in_int8, 0), 128),
    "resnet-top5": ("ResNet-50, top 5", partial(classifier, lambda model: model, 5), 300),
    "resnet-tuned": ("ResNet-50, fine-tuned, all scores", partial(classifier, tuned, 0), 512),
    "smollm-f16": ("SmolLM2 in F16, top 20", partial(chat, "F16"), 500),
    "smollm-q8": ("SmolLM2 in Q8_0, top 20", partial(chat, "Q8_0"), 1000),
    "smollm-q4": ("SmolLM2 in Q4_K_M, top 20", partial(chat, "Q4_K_M"), 2000),
    "smollm-q4-guessed": ("SmolLM2 in Q4_K_M, top 20, with `quantised`", partial(chat, "Q4_K_M", guess=True), 2000),
    "smollm-tuned": ("SmolLM2, fine-tuned, top 20", partial(chat, "F16", tuned=True), 2000),
    "smollm-greedy": ("SmolLM2, text alone at temperature 0", partial(text, 0.0), 50_000),
    "smollm-sampled": ("SmolLM2, text alone at temperature 1", partial(text, 1.0), 50_000),
}


@dataclass(frozen=True)
class Outcome:
    trace: AnswerTrace
    pilot: float  # its z
    leaker: float  # the bound on the leaker's code, as a power of ten
    seconds: float  # of CPU for the reading

    @property
    def named(self) -> bool:
        return bool(self.trace.licensees)


def measure(service: Callable[[Trial], Served], trial: Trial) -> Outcome:
    """Stops at the first count of answers from which `trace_answers` names somebody."""
    served, key, decoder = service(trial), trial.key, Decoder(trial.key, NAMES)
    leaker, apart = decoder.only(spellings(LICENSEE)), -time.process_time()

    def untimed(batches: Iterable[Any]) -> Iterator[Any]:
        nonlocal apart
        started = time.process_time()
        for batch in batches:
            apart -= time.process_time() - started
            yield batch
            started = time.process_time()

    for stage in readings(served.original, key, [], untimed(served.batches), served.quantised)[0]:
        score = chance.correlation(stage.readings[0][pattern.PILOT], codes.pilot(key, "fingerprint"))[0]
        bound = min(0.0, float(leaker.bounds(stage.readings[0], 2).min()))
        print(f"key {trial.number}: {stage.answers:,} answers, z = {score:.1f}, log10 p = {bound:.1f}", file=sys.stderr)
        if bound <= -9 or stage.answers >= trial.most:
            break
    seconds, trace = time.process_time() + apart, judge([stage], [], decoder, key)
    if wrong := {suspect.name for suspect in trace.licensees} - {LICENSEE}:
        raise SystemExit(f"{wrong} was wrongly named")
    return Outcome(trace, score, bound, seconds)


def row(found: list[Outcome]) -> list[str]:
    worst = max(found, key=lambda one: (not one.named, one.trace.answers, one.trace.more_answers))
    more = f"{'about' if worst.trace.report.log10_p <= -2 else 'at least'} {worst.trace.more_answers:,}"
    counts = f"{sum(one.named for one in found)} of {len(found)}", f"{worst.trace.answers:,}"
    return [*counts, f"{worst.pilot:.1f}", f"{worst.leaker:.1f}", "" if worst.named else more, f"{worst.seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("services", nargs="+", help=", ".join(SERVICES))
    parser.add_argument("--keys", type=int, default=5, help="how many")
    parser.add_argument("--min-change", type=float, default=0.0)
    given, rows = parser.parse_args(), []
    for name, _, most in (one.partition(":") for one in given.services):
        words, service, limit = SERVICES[name]
        trials = (Trial(number, int(most or limit), given.min_change) for number in range(given.keys))
        rows.append([words, *row([measure(service, trial) for trial in trials])])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    headings = ["Service", "Keys named", "Answers", "Pilot's z", "Leaker's log10 p", "More answers, estimated", "CPU s"]
    print(table(headings, rows, left=1))


if __name__ == "__main__":
    main()
