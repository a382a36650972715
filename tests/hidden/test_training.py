import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import srdw_fast as sf
from srdw_fast.hidden import FAST, PAPER, noise
from srdw_fast.ops.precision import fast_dtype

TINY_FAST = replace(FAST, steps=4, batch=8, patch=64)
TINY_PAPER = replace(PAPER, steps=4, batch=2, patch=24)
CLEAN = replace(FAST, batch=8, patch=32, noise=((noise.Identity(),),))


@pytest.fixture(scope="module")
def images():
    return sf.hidden.TrainingImages.generated(12)


def train(images, recipe, **options):
    return sf.hidden.train(images, recipe, **{"device": "cpu", "mixed_precision": False, **options})


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mixed", [False, True])
def test_the_fast_preset_learns_within_sixty_steps(images, mixed, where):
    if mixed and fast_dtype(torch.device(where)) != torch.bfloat16:
        pytest.skip("emulated bfloat16 is slow")
    seen = []
    train(images, replace(CLEAN, steps=60), device=where, mixed_precision=mixed, on_validation=seen.append)
    assert seen[-1].evaluation.accuracy["clean"] > 75


@pytest.mark.parametrize("recipe", [TINY_FAST, TINY_PAPER], ids=["fast", "paper"])
def test_a_resumed_run_equals_an_unbroken_one(images, recipe, tmp_path):
    images = replace(images, validation=[images.validation[0].resize((96, 96))])

    def interrupt(validation):
        raise KeyboardInterrupt

    state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        train(images, recipe, checkpoint=tmp_path / "run", validate_every=2, on_validation=interrupt)
    seen = []
    resumed = train(images, recipe, checkpoint=tmp_path / "run", validate_every=2, on_validation=seen.append)
    assert [validation.step for validation in seen] == [4]
    torch.testing.assert_close(resumed.state_dict(), train(images, recipe).state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(sf.InputError, match="other settings"):
        train(images, replace(recipe, seed=1), checkpoint=tmp_path / "run")
    with pytest.raises(sf.InputError, match="other images"):
        train(replace(images, training=images.training[1:]), recipe, checkpoint=tmp_path / "run")


def test_a_stall_and_a_divergence_are_reported(images):
    blind = replace(
        CLEAN, steps=100, batch=2, patch=16, noise=((noise.Dropout((0, 0)),),), learning_rate=0, kernel_rate=None
    )
    with pytest.warns(sf.hidden.StalledTrainingWarning):
        train(replace(images, validation=images.validation * 20), blind)
    with pytest.raises(sf.SrdwError, match="diverged"):
        train(images, TINY_FAST, regulariser=lambda codec: codec.decoder.linear.bias.sum() * float("nan"))


def test_uchidas_mark_is_learnt_in_a_copy(images, codec, key):
    bits = "0110" * 32
    mark = sf.hidden.UchidaMark(key, bits)
    recipe = replace(CLEAN, steps=150, batch=2, learning_rate=1e-3, kernel_rate=None, decay_share=0)
    tuned = train(images, recipe, start=codec, regulariser=mark)
    assert mark.extract(tuned) == bits != mark.extract(codec)
    assert sf.hidden.UchidaMark(sf.Key(bytes([1] * 32)), bits).extract(tuned) != bits


TWO_PROCESSES = """
import dataclasses, os, sys, srdw_fast as sf
recipe = dataclasses.replace(sf.hidden.FAST, steps=2, batch=8, patch=64)
codec = sf.hidden.train(sf.hidden.TrainingImages.generated(4), recipe, device="cpu", mixed_precision=False)
sf.hidden.save(codec, sys.argv[1] + os.environ["RANK"])
"""


@pytest.mark.slow
def test_two_processes_see_other_batches_and_keep_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *rendezvous, tmp_path / "script.py", tmp_path / "model"], check=True, timeout=300)
    first, second = (sf.hidden.load(tmp_path / f"model{rank}") for rank in range(2))
    torch.testing.assert_close(dict(first.named_parameters()), dict(second.named_parameters()), atol=0, rtol=0)
    assert not torch.equal(first.decoder.blocks[0].norm.running_var, second.decoder.blocks[0].norm.running_var)


@pytest.mark.parametrize("settings", [{"steps": 0}, {"batch": 7}, {"patch": 129}, {"noise": ()}, {"seed": -1}])
def test_bad_recipes_are_refused(settings):
    with pytest.raises(sf.InputError):
        replace(FAST, **settings)
