import pretend_gpu
import pytest
import timm
from samples import flip

import srdw_fast as sf

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not pretend_gpu.installed(), reason="only the pretend GPU counts transfers"),
    pytest.mark.usefixtures("spare_the_emulator"),
]


def test_verifying_resnet50_waits_for_the_gpu_four_times(key, gpu):
    model = timm.create_model("resnet50")
    sf.protect(model, key, "Acme")
    model.to(gpu)
    before = pretend_gpu.counts.copy()
    report = sf.verify(model, key)
    since = pretend_gpu.counts - before
    assert report.intact and [one.mark for one in report.evidence if one.log10_p < -9] == ["fingerprint", "seal"]
    assert since["launch"] and since["upload"] + since["download"] + since["wait"] <= 4, pretend_gpu.sites
    flip(model.bn1.bias.data, 3)
    assert [change.tensor for change in sf.verify(model, key).changes] == ["bn1.bias"]
