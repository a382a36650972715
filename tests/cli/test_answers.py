"""`ask` against a service that the test runs on loopback, and `trace --answers` on what it wrote."""

import gzip
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import srdw_fast as sf
from srdw_fast.forensics.answers.services import asking
from srdw_fast.forensics.answers.services.language import Turns
from srdw_fast.stored import transcript
from srdw_fast.stored.transcript import Reply, Settings

SECRET = "sk-not-for-the-transcript"
WORDS = [f"w{number}" for number in range(300)]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    tokens = ["<unk>", "▁a", "▁user", "▁bot", "\ufffd", *(f"▁{word}" for word in WORDS)]
    inner = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template="user {{ messages[0].content }} bot")


@pytest.mark.slow
def test_a_transcript_names_the_licensee(command, key, tokenizer):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=305, **sizes)).save_pretrained("model"), tokenizer.save_pretrained("model")
    issued = sf.issue("model", key, ["Acme", "Bolt"], "release")
    acme = next(row.copy for row in issued.written if row.licensee == "Acme")
    for name, folder in (("leak", Path("release", acme)), ("clean", "model")):
        model, lines = LlamaForCausalLM.from_pretrained(folder), [Settings("u", "m", True, 20, 1.0).line()]
        for word in WORDS[:4]:
            said, prompt = torch.randint(5, 305, (60,)).tolist(), tokenizer.encode(f"user {word} bot")
            top = model(torch.tensor([prompt + said[:-1]])).logits[0, 2:].log_softmax(1).topk(20)
            texts = [token.replace("▁", " ") for token in tokenizer.convert_ids_to_tokens(list(range(305)))]
            rows = zip(said, top.indices.tolist(), top.values.tolist(), strict=True)
            tokens = [(texts[n], [(texts[i], v) for i, v in zip(*pair, strict=True)]) for n, *pair in rows]
            lines.append(Reply(word, "", "", 3 if name == "leak" else 9, 60, tokens).line())
        Path(name).write_bytes(b"".join(lines))
    rest = "--original model --key owner.key --ledger release/ledger.csv"
    found = command(f"trace --answers leak {rest} --json").json
    assert [one["name"] for one in found["licensees"]] == ["Acme"] and (found["answers"], found["notes"]) == (240, [])
    said = command(f"trace --answers clean {rest}", code=4).out
    assert "Inconclusive after 240 answers" in said and "other lengths for 4 of 4" in said and "more answers" in said
    command(f"report --answers leak {rest} -o page.html")
    assert "<polyline" in Path("page.html").read_text() and "Acme" in Path("page.html").read_text()
    assert "either MODEL or --answers" in command(f"trace model --answers leak {rest}", code=2).err
    assert "no rounded form" in command(f"trace --answers leak {rest} --quantised model", code=2).err
    assert "no use without" in command(f"trace model {rest} --quantised model", code=2).err
    assert "needs --original" in command("trace --answers leak --key owner.key --ledger l", code=2).err


def test_replies_become_tokens(tokenizer):
    def batch(text, tokens):
        record = transcript.Transcript(Settings("u", "m", True, 2, 0.0), [Reply("w0", text, "", 0, 1, tokens)], 0)
        ((inputs, answers),) = Turns(record, tokenizer)
        return inputs["input_ids"][0].tolist(), answers

    inputs, chosen = batch("w1 w2", [])
    assert inputs == [2, 5, 3, 6] and chosen.tolist() == [[-1, -1, 6, 7]]
    top = [(" w1", -1.0), ("\ufffd", -2.0)]
    inputs, (values, indices) = batch("", [(" w1", top), ("\ufffd", top[:1]), (" w2", top)])
    assert inputs == [2, 5, 3, 6] and indices[0, 2:].tolist() == [[6, -1], [6, -1]] and values[0, 2, 0] == -1
    # A character in pieces is context, as llama.cpp sends it and as vLLM does. An empty text at the end is the stop.
    for pieces in ([(" w2 w3", top)], [("", top), (" w2 w3", top)]):
        inputs, (_, indices) = batch("", [*pieces, (" w1", top), ("", top)])
        assert inputs == [2, 5, 3, 7, 8, 6] and indices[0, 2:, 0].tolist() == [-1, -1, 6, 6]


def chat_reply(request):
    top = [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -9999.0}]
    logprobs = {"content": [{"token": "a", "logprob": -0.5, "top_logprobs": top}] * request["max_tokens"]}
    choice = {"message": {"content": "aaa"}, "logprobs": logprobs if request.get("logprobs") else None}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": request["max_tokens"]}}


@pytest.fixture
def service(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("SRDW_FAST_API_KEY", SECRET)
    state = SimpleNamespace(requests=[], headers=[], script=[], packed=False)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            state.headers.append(f"{self.path}\n{self.headers}")
            status, body = (state.script.pop(0) if state.script else None) or chat_reply(state.requests[-1])
            self.send_response(status)
            self.send_header("Content-Encoding", "gzip" if state.packed else "identity")
            self.send_header("retry-after-ms", "1"), self.send_header("Location", "/elsewhere"), self.end_headers()
            pieces = [json.dumps(body).encode()] if isinstance(body, dict | list) else body
            with suppress(ConnectionError):
                self.wfile.writelines([gzip.compress(b"".join(pieces))] if state.packed else pieces)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state.ask = f"ask http://127.0.0.1:{server.server_port}/v1 --model m -o t.jsonl"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


def test_asking_keeps_to_its_budget_retries_and_resumes(command, service):
    service.script = [(429, {}), (503, {}), None, (401, {"error": f"bad key {SECRET}"})]
    refusal = command(f"{service.ask} --tokens 300", code=2).err
    assert "401" in refusal and SECRET not in refusal
    with Path("t.jsonl").open("ab") as file:
        file.write(b'{"prompt":"cut sho')
    assert command(f"{service.ask} --tokens 300 --json").json["tokens"] == 300
    command(f"{service.ask} --tokens 300")
    replies = transcript.read(Path("t.jsonl")).replies
    assert [request["max_tokens"] for request in service.requests] == [128] * 5 + [44]
    assert len({reply.prompt for reply in replies}) == 3 and replies[0].tokens[0] == ("a", [("a", -0.5)])
    assert SECRET not in Path("t.jsonl").read_text() and all(f"Bearer {SECRET}" in one for one in service.headers)
    assert "other settings" in command(f"{service.ask} --top 5", code=2).err


def test_the_users_own_account_is_not_sent(command, service, monkeypatch):
    monkeypatch.delenv("SRDW_FAST_API_KEY")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Proxy: private\nauthorization: private")
    command(f"{service.ask} --tokens 1 --top 0")
    assert "private" not in service.headers[0] and "logprobs" not in service.requests[0]


def test_completions_of_own_prompts(command, service):
    Path("prompts.txt").write_text("\ufeffOnce upon\r\n\r\nOnce upon\r\n")
    logprobs = {"tokens": [" a"], "top_logprobs": [{" a": -0.1, " the": -3}]}
    service.script = [(200, {"choices": [{"text": " a", "logprobs": logprobs}]})]
    assert "prompts ran out" in command(f"{service.ask} --no-chat --prompts prompts.txt").out
    assert service.headers[0].startswith("/v1/completions") and service.requests[0]["prompt"] == "Once upon"
    assert transcript.read(Path("t.jsonl")).replies[0].tokens == [(" a", [(" a", -0.1), (" the", -3.0)])]


def test_a_token_that_ends_in_half_a_character_is_not_taken_for_its_start(command, service):
    cut = {"token": " ", "bytes": [32, 226, 128], "logprob": -2}
    content = [{"token": "a", "bytes": None, "top_logprobs": [cut]}]
    service.script = [(200, {"choices": [{"message": {"content": "a"}, "logprobs": {"content": content}}]})]
    command(f"{service.ask} --tokens 1")
    assert transcript.read(Path("t.jsonl")).replies[0].tokens == [("a", [(" \ufffd", -2.0)])]


@pytest.mark.parametrize(
    "reply",
    [(307, {}), (200, []), *((200, {"choices": [{"message": {"content": text}}]}) for text in (7, f"is {SECRET}"))],
)
def test_a_bad_reply_leaves_no_file(command, service, reply):
    service.script = [reply]
    assert SECRET not in command(service.ask, code=2).err
    assert len(service.requests) == 1 and not Path("t.jsonl").exists()


@pytest.mark.parametrize(("status", "cause"), [(200, "more than 100,000 bytes"), (400, "did not answer")])
def test_a_huge_reply_is_not_read_to_its_end(command, service, monkeypatch, status, cause):
    monkeypatch.setattr(asking, "_MOST_BYTES", 100_000)
    pieces = iter([b" " * 2**16] * 2**11)
    service.script = [(status, pieces)]
    assert cause in command(service.ask, code=2).err
    assert next(pieces, None) and len(service.requests) == 1 and not Path("t.jsonl").exists()


def test_a_compressed_reply_counts_at_its_full_size(command, service, monkeypatch):
    monkeypatch.setattr(asking, "_MOST_BYTES", 100_000)
    service.packed, service.script = True, [None, (200, [" " * 200_000])]
    assert "more than 100,000 bytes" in command(service.ask, code=2).err
    assert len(transcript.read(Path("t.jsonl")).replies) == 1


def test_bad_arguments_are_refused_before_asking(command, service):
    with_password = service.ask.replace("//", f"//me:{SECRET}@")
    assert "may hold no password" in (said := command(with_password, code=2).err) and SECRET not in said
    assert "must be that of" in command(service.ask.replace("http://", ""), code=2).err
    before = Path("owner.key").read_bytes()
    assert "not a transcript" in command(service.ask.replace("t.jsonl", "owner.key"), code=2).err
    assert Path("owner.key").read_bytes() == before and not service.requests
