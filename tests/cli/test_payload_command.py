from pathlib import Path

from safetensors.torch import save_file
from samples import cloned, lenet


def test_a_payload_goes_in_and_comes_out(command):
    save_file(cloned(lenet()), "model.safetensors")
    Path("terms").write_bytes(terms := b"For evaluation only\xff")
    protect = "protect model.safetensors --key owner.key --message Acme -o marked.safetensors --payload terms"
    assert "does not fit within max_change=0.04" in command(protect, code=2).err
    assert "payload" in command(f"{protect} --max-change 0.25 --json").json["marks"]
    read = "payload marked.safetensors --key owner.key"
    found = command(f"{read} --known terms -o out --json").json
    assert Path("out").read_bytes() == bytes.fromhex(found["payload"]) == terms
    assert found["bit_error_rate"] < 0.01
    assert "already exists" in command(f"{read} -o out", code=2).err
    assert "it is the input" in command(f"{read} -o marked.safetensors --force", code=2).err
    assert command("payload model.safetensors --key owner.key --json", code=3).json["payload"] is None
