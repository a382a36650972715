"""Hub ids, against a small hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from safetensors.torch import save

from srdw_fast.checkpoints import hub, locate
from srdw_fast.errors import InputError

OLD, NEW = "a" * 40, "b" * 40
# The client reads its address once, so the questions are put by another process.
CLIENT = """
import json, sys
from huggingface_hub import constants
from srdw_fast.checkpoints import Checkpoint, files_of, locate, origin_notes
for line in sys.stdin:
    name, suspect, constants.HF_HUB_OFFLINE = json.loads(line)
    try:
        found = Checkpoint(root := locate(name, suspect))
        answer = {"parts": sorted(found.parts), "unread": found.unread, "note": origin_notes(name, root)[0]}
    except ValueError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
"""


def weights(rows):
    return save({"weight": torch.randn(rows, 99)})


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(self.path.partition("?")[0]), self.server
        if server.down:
            return self.send_error(403)
        commit = next((own for name, own in server.revisions.items() if f"/{name}" in path), server.revisions["main"])
        files = server.commits[commit]
        if "/resolve/" in path:
            body = files[path.partition(f"/{commit}/")[2]]
        elif "/tree/" in path:
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()]
            ).encode()
        else:
            body = json.dumps({"id": "mock/model", "sha": commit}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.down, server.commits, server.revisions = False, {}, {OLD: OLD, NEW: NEW, "refs/pr/1": OLD, "main": OLD}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT], env=env, cwd=tmp_path, **pipes) as client:

        def ask(name, suspect=False, offline=False):
            print(json.dumps([name, suspect, offline]), file=client.stdin, flush=True)
            return json.loads(client.stdout.readline())

        yield server, ask
    server.shutdown()
    server.server_close()


def test_the_list_of_files_and_the_commit_decide_never_the_cache(mock, tmp_path):
    server, ask = mock
    server.commits[OLD] = {"model.safetensors": weights(99), "pytorch_model.bin": weights(99), "q4.gguf": b"GGUF"}
    server.commits[NEW] = {"pytorch_model.bin": weights(99), "2_Dense/model.safetensors": weights(50)}
    assert "never listed" in ask("mock/model", offline=True)["error"]
    suspect = ask("mock/model", suspect=True)
    assert (suspect["parts"], suspect["unread"]) == (["model.safetensors", "pytorch_model.bin"], ["q4.gguf"])
    assert f"fetched mock/model from the hub, at commit {OLD}" in suspect["note"] and "not a path" in suspect["note"]
    (tmp_path / "hub/models--mock--model/snapshots" / OLD / "stale.safetensors").write_bytes(weights(99))
    assert ask("mock/model")["parts"] == ["model.safetensors"]

    server.revisions["main"] = NEW
    assert ask("mock/model")["parts"] == sorted(server.commits[NEW]) and OLD in ask("mock/model@refs/pr/1")["note"]
    server.down = True
    assert "the hub did not give" in ask("mock/model")["error"]
    assert f"{OLD}, as named" in ask(f"mock/model@{OLD}")["note"]
    assert f"{NEW}: HF_HUB_OFFLINE" in ask("mock/model", offline=True)["note"]


def test_a_repository_of_other_formats_or_bad_paths_is_named_as_such(mock):
    server, ask = mock
    server.commits = {OLD: {"q4.tflite": b"TFL3", "config.json": b"{}"}, NEW: {"../out.safetensors": weights(99)}}
    assert "formats that cannot be read, such as q4.tflite" in ask("mock/model", suspect=True)["error"]
    assert "not a path inside" in ask(f"mock/model@{NEW}")["error"]


def test_what_is_fetched():
    assert hub.choose({"q4.gguf": 90000}, True) == (["q4.gguf"], [])
    assert hub.choose({"q4.gguf": 90000}, False) == ([], ["q4.gguf"])
    exports = {"onnx/model.onnx": 9, "onnx/model.onnx.data": 90000, "tf_model.h5": 90000}
    assert hub.choose(exports, True) == (["onnx/model.onnx", "onnx/model.onnx.data"], ["tf_model.h5"])
    exports["openvino/openvino_model.bin"] = 90000
    shards = {"pytorch_model-1-of-2.bin": 45000, "pytorch_model-2-of-2.bin": 45000, "pytorch_model.bin.index.json": 1}
    assert hub.choose(shards | exports | {"model.safetensors": 90000}, False) == (
        ["model.safetensors"],
        sorted(exports),
    )
    for other in ({"model.safetensors": 9000}, {"adapter_model.safetensors": 90000}, {"vae/model.safetensors": 90000}):
        assert hub.choose(shards | other, False) == (sorted(shards | other), [])


@pytest.mark.parametrize("path", ["models/typo", "modles/net.safetensors", "./modles/net", "a/b/c", "net"])
def test_a_mistyped_path_is_no_hub_id(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch", pytest.fail)
    Path("models").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        locate(path)
