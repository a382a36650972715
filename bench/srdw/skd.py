"""python -m bench.srdw.skd: why SKD's student needs a teacher that has been adapted to the target."""

from dataclasses import replace
from pathlib import Path

from bench.srdw.classrooms import SCALE, trial_of
from bench.srdw.harness import parser
from srdw_fast import transfer
from srdw_fast.reproduction.markdown import lines
from srdw_fast.reproduction.srdw.measuring import answers
from srdw_fast.reproduction.srdw.trial import Trial
from srdw_fast.reproduction.store import Store

HEADINGS = (
    *(
        "Seed",
        "Student, source only",
        "LeNet-5",
        "Its student",
        "Mistakes shared with LeNet-5: source only, its student",
    ),
    "Student of a self-trained LeNet-5",
)


def row(trial: Trial) -> list[object]:
    schedule, truth = replace(trial.recipe.transfer, seed=trial.seed), trial.test.labels
    teacher = transfer.train(trial.source_model, trial.source.train, schedule)
    student = transfer.skd(trial.target_network(), teacher, trial.both, schedule)
    found = [answers(trial, model) for model in (trial.source_only(), teacher, student, trial.target_model())]
    alone, taught, copied, fixed = (f"{(labels == truth).double().mean():.1%}" for labels in found)
    wrong = found[1] != truth
    shared = ", ".join(f"{(found[number] == found[1])[wrong].double().mean():.0%}" for number in (0, 2))
    return [trial.seed, alone, taught, copied, shared, fixed]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--store", type=Path, default=Path("build/students"), help="keeps the trained models")
    given = arguments.parse_args()
    store = Store(given.store, SCALE)
    for line in lines(HEADINGS, (row(trial_of("skd", seed, given.data, store)) for seed in given.seeds)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
