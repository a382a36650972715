"""A short, seeded run of each fuzz target, and the inputs with which longer runs once found a fault."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
from fuzz.targets import TARGETS

import srdw_fast as sf

FINDINGS = sorted((Path(__file__).parent / "findings").iterdir())


@pytest.fixture(params=TARGETS)
def name(request):
    return request.param


def test_valid_inputs_pass_and_damaged_ones_are_read_or_refused(name, tmp_path):
    target, dice, refused = TARGETS[name](tmp_path), random.Random(0), 0
    seeds = target.seeds()
    for seed in seeds:
        target.run(seed)
    for _ in range(250):
        data = dice.choice(seeds)
        for _ in range(dice.randint(1, 3)):
            data = target.mutate(data, dice)
        try:
            target.run(data)
        except sf.SrdwError as error:
            refused += 1
            assert str(error)
    assert refused


@pytest.mark.parametrize("name", sorted({path.stem for path in FINDINGS}))
def test_what_fuzzing_found_is_read_or_refused(name, tmp_path):
    target = TARGETS[name](tmp_path)
    for path in FINDINGS:
        if path.stem == name:
            with suppress(sf.SrdwError):
                target.run(path.read_bytes())
