"""python -m bench.srdw.students: tilts each teacher, distils it as a thief would, and tests the students.

A seed decides the teacher, the key and the student. The first also gets other temperatures and a stronger tilt.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import srdw_fast as sf
from bench.srdw.classrooms import CLASSROOMS, CPU, SCALE, Classroom, fitted
from bench.srdw.harness import key_for, parser
from srdw_fast.reproduction.markdown import table
from srdw_fast.reproduction.store import Row, Store
from srdw_fast.srdw.tilt.directions import Seen, head_inputs
from srdw_fast.srdw.tilt.planning import plan_tilt
from srdw_fast.srdw.tilt.reading import evidence, readings
from srdw_fast.transfer.distillation import softened_divergence
from srdw_fast.vision.classifier import Classifier, copy_of
from srdw_fast.vision.datasets import UNLABELLED
from srdw_fast.vision.seeding import seeded

STRONG, OTHER_KEYS = 0.05, 1000
LABELS = 0
"""In place of a temperature: the thief sees only the winning class."""


@cache
def _original(room: Classroom) -> tuple[Classifier, dict[str, Seen]]:
    original = Classifier(room.teacher, room.seen.format, CPU)
    return original, {part: head_inputs(original, getattr(room, part).pixels) for part in ("seen", "unseen")}


def _domains(room: Classroom) -> list[Tensor]:
    is_target = room.seen.labels == UNLABELLED
    return [mask for mask in (~is_target, is_target) if mask.any()]


def student_of(room: Classroom, logits: Tensor, temperature: float, seed: int) -> Callable[[Tensor], Tensor]:
    """From pixels to logits."""

    def loss(found: Tensor, at: Tensor) -> Tensor:
        if temperature == LABELS:
            return F.cross_entropy(found, logits[at].argmax(1))
        return softened_divergence(found, logits[at], temperature)

    with seeded(1000 + seed, CPU):
        back = fitted(room.back(), room.front(room.seen.pixels), loss, replace(room.schedule, seed=1000 + seed))
    back.requires_grad_(False)
    return lambda pixels: torch.cat([back(room.front(batch)) for batch in pixels.split(128)])


def tilt_alone(
    room: Classroom, seed: int, temperature: float, share: float = sf.srdw.Settings.tilt, marked: bool = True
) -> Row:
    """The tilt is added to the teacher's stored logits. The test is sf.srdw.verify's, with no key sample matched."""
    (original, views), key = _original(room), key_for(seed)
    with seeded(seed, CPU):
        tilt = plan_tilt(original, key, [(views["seen"][0][at], views["seen"][1][at]) for at in _domains(room)], share)
    assert tilt
    taught = {part: logits + marked * features @ tilt.change.T for part, (features, logits) in views.items()}
    student = student_of(room, taught["seen"], temperature, seed)
    row = _scores(room, taught["unseen"], student)
    for part, view in views.items():
        leans = readings(tilt.directions, view, student(getattr(room, part).pixels))
        keys = [key, *(() if marked else map(key_for, range(1000, 1000 + OTHER_KEYS)))]
        found, *others = (evidence(leans, tilt.directions.signs(one), len(view[0])) for one in keys)
        row[part] = _verdict(sf.srdw.KeyReport(0, 40, original.classes, found))
        row["others"] = row.get("others", []) + [other.z for other in others]
    return row


def all_marks(room: Classroom, seed: int, temperature: float) -> Row:
    model, key, form = copy_of(room.teacher), key_for(seed), room.seen.format
    source, *target = map(room.seen.subset, _domains(room))
    receipt = sf.srdw.protect(model, key, "Acme", source, target[0] if target else None)
    teacher = Classifier(model, form, CPU)
    student = student_of(room, teacher.logits(room.seen.pixels), temperature, seed)
    row = _scores(room, teacher.logits(room.unseen.pixels), student)

    def predict(inputs: Tensor) -> Tensor:
        return student(form.to_levels(inputs).round().byte())

    verify = partial(sf.srdw.verify, predict, key, receipt, room.teacher, batch_size=128)
    return row | {part: _verdict(verify(getattr(room, part))) for part in ("seen", "unseen")}


def _scores(room: Classroom, marked: Tensor, student: Callable[[Tensor], Tensor]) -> Row:
    scores = _original(room)[1]["unseen"][1], marked, student(room.unseen.pixels)
    before, after, learnt = (logits[: room.scored].argmax(1) for logits in scores)
    truth = room.unseen.labels[: room.scored]
    lost = (before == truth).double() - (after == truth).double()
    return {
        "teacher": float((before == truth).double().mean()),
        "lost": float(lost.mean()),
        "noise": float(lost.std()) / len(lost) ** 0.5,
        "kept": float((before == after).double().mean()),
        "student": float((learnt == truth).double().mean()),
    }


def _verdict(report: sf.srdw.KeyReport) -> str:
    assert report.tilt
    return f"{report.tilt.z:.1f}, {'**' * report.owned}{report.p_value:.0e}{'**' * report.owned}"


JOBS: dict[str, Callable[[Classroom, int], Row]] = {
    "All marks, temperature 2": partial(all_marks, temperature=2),
    "Unmarked teacher, temperature 2": partial(tilt_alone, temperature=2, marked=False),
    "Tilt alone, temperature 4": partial(tilt_alone, temperature=4),
    "Tilt alone, temperature 1": partial(tilt_alone, temperature=1),
    "Tilt alone, labels": partial(tilt_alone, temperature=LABELS),
    f"Tilt of {STRONG}, temperature 1": partial(tilt_alone, temperature=1, share=STRONG),
    f"Tilt of {STRONG}, labels": partial(tilt_alone, temperature=LABELS, share=STRONG),
}
EVERY_SEED = 2
"""How many of those, from the first, are run with every seed."""


def report(rows: list[Row]) -> str:
    def cells(row: Row) -> list[object]:
        costs = f"{row['teacher']:.1%}", f"{100 * row['lost']:.2f} ± {100 * row['noise']:.2f}", f"{row['kept']:.1%}"
        verdicts = f"{row['student']:.1%}", row["unseen"], row.get("seen", "")
        return [row["job"], row["network"].upper(), row["seed"], *costs, *verdicts]

    rows = sorted(rows, key=lambda row: (list(JOBS).index(row["job"]), list(CLASSROOMS).index(row["network"])))
    headings = ["Run", "Network", "Seed", "Teacher", "Points lost", "Predictions kept", "Student"]
    text = table([*headings, "z, p on new images", "z, p on the thief's"], map(cells, rows))
    if others := [z for row in rows for z in row.get("others", ())]:
        spread = f"a standard deviation of {torch.tensor(others).std():.2f}, and the largest was {max(others):.1f}"
        text += (
            f"\nIn {len(others):,} more tests of the unmarked teachers' students, under other keys, z had {spread}.\n"
        )
    return text


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--networks", nargs="*", choices=CLASSROOMS, default=list(CLASSROOMS))
    arguments.add_argument("--runs", nargs="+", default=[""], help='only those that start so, such as "All marks"')
    arguments.add_argument("--store", type=Path, default=Path("build/students"), help="keeps what is finished")
    given = arguments.parse_args()
    store = Store(given.store, SCALE)
    room_of = cache(lambda network, number: CLASSROOMS[network](number, given.data, store))

    def run(job: str, network: str, seed: int) -> Row:
        row = JOBS[job](room_of(network, seed), seed)
        print(f"{job}, {network}, {seed}: {row['unseen']} after {time.process_time():.0f} CPU s", file=sys.stderr)
        return row | {"job": job, "network": network, "seed": seed}

    for number, job in enumerate(JOBS):
        for seed in given.seeds[: 1 if number >= EVERY_SEED else None] if job.startswith(tuple(given.runs)) else ():
            for network in given.networks:
                store.result(f"{network}-{seed}/{number}", partial(run, job, network, seed))
    print(report(list(store.results())))


if __name__ == "__main__":
    main()
