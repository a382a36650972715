import json
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.keys import pem_of, public_keys
from srdw_fast.release import signing

VECTORS = Path(__file__).parents[1] / "vectors/1"
SIGNED = VECTORS.with_name("signed")


def test_the_frozen_signature_gives_the_shared_fields():
    fields = sf.verify_signature(VECTORS / "marked.safetensors", VECTORS / "test.key.pub").to_dict()
    assert list(fields)[:7] == ["owned", "intact", "verdict", "signed", "changes", "notes", "unchecked"]
    assert (fields["verdict"], fields["licensee"], fields["product"], fields["date"]) == ("intact", None, None, None)


@pytest.mark.parametrize("public", ["1/test.key.pub", "signed/test.key.pub"])
def test_the_old_and_the_new_public_key_check_old_and_new_signatures(public):
    assert sf.verify_signature(VECTORS / "marked.safetensors", VECTORS.parent / public).intact
    for model, signature in ((VECTORS / "marked.safetensors", "marked.sig"), (SIGNED / "export.bin", "export.bin.sig")):
        report = sf.verify_signature(model, VECTORS.parent / public, SIGNED / signature)
        assert (report.intact, report.licensee, report.product, report.date) == (True, "Acme", "Tiny", "2027-01-04")


def test_signing_gives_the_frozen_bytes(key, tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "now", lambda: "2027-01-04T12:00:00Z")
    done = sf.sign(SIGNED / "export.bin", key, "Acme", "Tiny", signature=tmp_path / "sig")
    assert done.signature.read_bytes() == (SIGNED / "export.bin.sig").read_bytes()


@given(st.integers(0, 1 << 16), st.binary(max_size=3), st.integers(0, 3), st.booleans(), st.booleans())
def test_a_damaged_bundle_never_states_anything_else(at, inserted, removed, in_payload, old_key):
    def damaged(data):
        return data[: at % len(data)] + inserted + data[at % len(data) + removed :]

    data = (SIGNED / "export.bin.sig").read_bytes()
    payload = json.loads(data)["dsseEnvelope"]["payload"].encode()
    data = data.replace(payload, b64encode(damaged(b64decode(payload)))) if in_payload else damaged(data)
    with suppress(sf.InputError):
        report = sf.verify_signature(SIGNED / "export.bin", (VECTORS if old_key else SIGNED) / "test.key.pub", data)
        assert not report.signed or (report.intact, report.licensee, report.date) == (True, "Acme", "2027-01-04")


@pytest.mark.parametrize("block", [0, 1], ids=["P-256", "Ed25519"])
def test_each_public_key_alone_catches_a_rewritten_manifest(key, block):
    public, bundle = pem_of(public_keys(key.public_pem())[block]), json.loads((SIGNED / "marked.sig").read_bytes())
    assert sf.verify_signature(VECTORS / "marked.safetensors", public, json.dumps(bundle, indent=2).encode()).intact
    statement = json.loads(b64decode(bundle["dsseEnvelope"]["payload"]))
    ours = statement["subject"][0]["annotations"]["srdw-fast"]
    ours["manifest"] = b64encode(b64decode(ours["manifest"]).replace(b"Acme", b"Apex")).decode()
    bundle["dsseEnvelope"]["payload"] = b64encode(json.dumps(statement).encode()).decode()
    with pytest.raises(sf.InputError, match="signature is not valid"):
        sf.verify_signature(VECTORS / "marked.safetensors", public, json.dumps(bundle).encode())


@pytest.mark.parametrize(
    ("signed", "changed", "verdict"), [(True, False, "intact"), (True, True, "changed"), (False, False, "unmarked")]
)
def test_a_signatures_verdict(signed, changed, verdict):
    report = sf.SignatureReport(signed, (sf.Change("a", "modified", 0, 8),) * changed)
    assert (report.verdict, report.owned, report.intact) == (verdict, signed, verdict == "intact")
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
