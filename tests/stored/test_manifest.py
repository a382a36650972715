import json
from pathlib import Path

import pytest

import srdw_fast as sf
from srdw_fast.release.manifest import SignatureReport

VECTORS = Path(__file__).parents[1] / "vectors/1"


def test_the_frozen_signature_gives_the_shared_fields():
    fields = sf.verify_signature(VECTORS / "marked.safetensors", VECTORS / "test.key.pub").to_dict()
    assert list(fields) == ["owned", "intact", "verdict", "signed", "changes", "notes", "unchecked"]
    assert fields["verdict"] == "intact"


@pytest.mark.parametrize(
    ("signed", "changed", "verdict"), [(True, False, "intact"), (True, True, "changed"), (False, False, "unmarked")]
)
def test_a_signatures_verdict(signed, changed, verdict):
    report = SignatureReport(signed, (sf.Change("a", "modified", 0, 8),) * changed)
    assert (report.verdict, report.owned, report.intact) == (verdict, signed, verdict == "intact")
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
