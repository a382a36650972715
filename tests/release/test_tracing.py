import torch

import srdw_fast as sf


def test_an_intact_copy_is_named_as_firmly_as_by_scoring_every_name(key):
    model, names = {"weight": torch.randn(2048, 1024) * 0.03, "bias": torch.ones(8)}, list(map(str, range(300)))
    sf.protect(model, key, "17")
    intact = sf.trace(model, key, names)
    assert intact.report.intact and not sf.trace(model, key, names[:17]).licensees
    model["bias"] += 1
    changed = sf.trace(model, key, names)
    assert [suspect.name for suspect in intact.licensees] == ["17"] and not changed.report.intact
    assert abs(intact.licensees[0].log10_p - changed.licensees[0].log10_p) < 0.01
