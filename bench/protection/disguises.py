"""Real journeys of leaked copies: `SRDW_FAST_DATA=... python -m bench.protection.disguises [WORD...]`."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import srdw_fast as sf
from bench.clock import stopwatch
from bench.protection import shuffles, subjects
from bench.protection.subjects import RESNET50, bound, key, table

GPT2, BERT, MINILM = "openai-community/gpt2", "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
NAMES = [f"Licensee {number:05}" for number in range(10_000)]
Journey = Callable[[Path, Path], Any]  # from a model's folder to a suspect, with a folder to write in


def saved(model: Any, out: Path) -> Path:
    model.save_pretrained(out)
    return out


def resnet(folder: Path) -> nn.Module:
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def as_transformers_resnet(folder: Path, out: Path) -> Path:
    """Both libraries register the same tensors in the same order, but for each block's shortcut."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    ours, theirs = (
        sorted(state.items(), key=lambda item: "downsample" in item[0] or "shortcut" in item[0])
        for state in (resnet(folder).state_dict(), model.state_dict())
    )
    model.load_state_dict({name: tensor for (name, _), (_, tensor) in zip(theirs, ours, strict=True)})
    return saved(model, out)


def merged_lora(folder: Path, out: Path) -> Path:
    """Rank 16 on every attention and MLP matrix, with a change of 20% of its norm."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for matrix in (p.data for name, p in model.named_parameters() if ".h." in name and p.dim() == 2):
        change = torch.randn(len(matrix), 16) @ torch.randn(16, matrix.shape[1])
        matrix += change * (0.2 * matrix.norm() / change.norm())
    return saved(model, out)


def more_tokens(folder: Path, out: Path) -> Path:
    model = transformers.AutoModel.from_pretrained(folder)
    model.resize_token_embeddings(model.config.vocab_size + 100, mean_resizing=False)
    return saved(model, out)


class _Encoder(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens).last_hidden_state


def exported(make: Callable[[Path], nn.Module], example: torch.Tensor, int8: bool) -> Journey:
    """The export folds batch norms into the convolutions."""

    def journey(folder: Path, out: Path) -> Path:
        out.mkdir()
        torch.onnx.export(make(folder).eval(), (example,), out / "float.onnx", verbose=False)
        if not int8:
            return out / "float.onnx"
        import onnx

        graph = onnx.load(out / "float.onnx")
        del graph.graph.value_info[:]  # the quantiser rewrites Gemm, and then trips over the old shapes
        quantize_dynamic(graph, out / "int8.onnx", weight_type=QuantType.QUInt8)
        return out / "int8.onnx"

    return journey


def shuffled_resnet(folder: Path, _: Path) -> nn.Module:
    model = shuffles.shuffled_resnet(resnet(folder)).to(memory_format=torch.channels_last)
    print(
        f"<!-- fine-tuning moved the matrices by {subjects.fine_tuned_on_images(model, 40, 5e-3):.0%} -->",
        file=sys.stderr,
    )
    return model


def shuffled_gpt2(folder: Path, _: Path) -> nn.Module:
    model = shuffles.shuffled_gpt2(transformers.AutoModelForCausalLM.from_pretrained(folder).eval())
    text = "".join(path.read_text() for path in sorted(Path(sf.__file__).parent.glob("marks/*.py")))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids)

    def loss(step: int) -> torch.Tensor:
        batch = tokens[None, 128 * step : 128 * step + 128]
        return model(batch, labels=batch).loss

    print(
        f"<!-- fine-tuning moved the matrices by {subjects.fine_tuned(model, loss, 30, 2e-3):.0%} -->", file=sys.stderr
    )
    return model


_IMAGE, _TOKENS = torch.zeros(1, 3, 64, 64), torch.ones(1, 8, dtype=torch.int64)
JOURNEYS: dict[str, dict[str, Journey]] = {
    GPT2: {
        "GPT-2, loaded and saved": lambda folder, out: saved(
            transformers.AutoModelForCausalLM.from_pretrained(folder), out
        ),
        "GPT-2 with a merged LoRA": merged_lora,
        "GPT-2 permuted, rescaled and fine-tuned": shuffled_gpt2,
    },
    BERT: {"BERT, loaded and saved": lambda folder, out: saved(transformers.AutoModel.from_pretrained(folder), out)},
    MINILM: {
        "MiniLM inside a classifier": lambda folder, out: saved(
            transformers.AutoModelForSequenceClassification.from_pretrained(folder), out
        ),
        "MiniLM with 100 more tokens": more_tokens,
        "MiniLM as ONNX": exported(_Encoder, _TOKENS, False),
        "MiniLM as int8 ONNX": exported(_Encoder, _TOKENS, True),
    },
    WHISPER: {"Whisper's encoder alone": lambda folder, _: transformers.WhisperModel.from_pretrained(folder).encoder},
    RESNET50: {
        "ResNet-50 under transformers' names": as_transformers_resnet,
        "ResNet-50 as ONNX, norms folded": exported(resnet, _IMAGE, False),
        "ResNet-50 as int8 ONNX, norms folded": exported(resnet, _IMAGE, True),
        "ResNet-50 permuted, rescaled and fine-tuned": shuffled_resnet,
    },
}


def rows(words: list[str]) -> Iterator[tuple[object, ...]]:
    for hub_id, journeys in JOURNEYS.items():
        chosen = {name: journey for name, journey in journeys.items() if all(word in name for word in words)}
        with tempfile.TemporaryDirectory() as scratch:
            if chosen:
                done = sf.protect_checkpoint(hub_id, key(), NAMES[17], Path(scratch, "marked"))
                sf.restore_checkpoint(done.output, key(), original := Path(scratch, "original"), done.receipt)
            for number, (name, journey) in enumerate(chosen.items()):
                known: dict[str, Any] = {"original": original} if "permuted" in name else {"receipt": done.receipt}
                leak = journey(done.output, Path(scratch, f"leak{number}"))
                with stopwatch() as elapsed:
                    found = sf.trace(leak, key(), NAMES, **known)
                spent, alone = elapsed.cpu, sf.verify_checkpoint(leak, key())
                control = sf.trace(journey(original, Path(scratch, f"control{number}")), key(), NAMES, **known)
                yield (
                    name,
                    "owned" if alone.owned else alone.verdict,
                    *known,
                    f"{found.report.coverage or 0:.0%}",
                    bound(found.report.evidence[0].log10_p),
                    [one.name for one in found.licensees] == [NAMES[17]],
                    f"{spent:.1f}",
                    "NAMED" if control.licensees else control.report.verdict,
                )


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table(
        "Journey | Key alone | Given | Compared | p of the fingerprint | Traced | CPU s | Unmarked control",
        rows(sys.argv[1:]),
    )
