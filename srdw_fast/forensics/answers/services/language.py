"""A transcript's replies as batches for the language model that was issued."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from srdw_fast import devices, progress
from srdw_fast.checkpoints import locate
from srdw_fast.errors import InputError, first_line
from srdw_fast.extras import require
from srdw_fast.files import PathLike
from srdw_fast.forensics.answers.tracing import trace_answers
from srdw_fast.forensics.answers.verdicts import AnswerTrace
from srdw_fast.keys import Key
from srdw_fast.stored import transcript
from srdw_fast.stored.transcript import Reply, Token

_BATCH_TOKENS, _TEXT_BATCH_TOKENS, _LONGEST = 192, 512, 2048  # prompts included
_TOP = 64  # log-probabilities of one token that are used

_Top = list[tuple[str, float]]


def trace_transcript(
    path: PathLike,
    original: PathLike,
    key: Key,
    ledger: PathLike | Iterable[str],
    *,
    quantised: Any = None,
    device: str | None = None,
) -> AnswerTrace:
    """`trace_answers` for a transcript that `ask` wrote. `original` is the unmarked model's folder or hub id."""
    record, transformers = transcript.read(Path(path)), require("transformers", "reading a transcript")
    folder, where = locate(original), devices.choose_device(device)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{original} is not a language model's folder with its tokenizer: {first_line(error)}"
        ) from None
    longest = min(getattr(model.config, "max_position_embeddings", None) or _LONGEST, _LONGEST)
    turns = Turns(record, tokenizer, longest)
    found = trace_answers(model.to(where), key, ledger, turns, quantised=quantised)
    return replace(found, report=replace(found.report, notes=(*turns.notes, *found.report.notes)))


@dataclass(frozen=True)
class _Turn:
    """Each position's answer is the token that followed it."""

    inputs: Tensor
    indices: Tensor  # that token, or the likeliest few; -1 where there is none
    values: Tensor | None


class Turns:
    """The batches. A token whose text is that of several, as a character in pieces is, gives context but no answer."""

    def __init__(self, record: transcript.Transcript, tokenizer: Any, longest: int = _LONGEST) -> None:
        self._tokenizer, self._chat, self._longest, self.notes = tokenizer, record.settings.chat, longest, list[str]()
        if self._chat and not tokenizer.chat_template:
            raise InputError(
                "the service was asked as a chat, but the original has no chat template: ask with --no-chat"
            )
        # A token keeps its leading space only after another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        anchor = tokenizer.convert_ids_to_tokens(self._anchor)
        start = len(tokenizer.convert_tokens_to_string(anchor))
        texts = {
            n: tokenizer.convert_tokens_to_string([*anchor, token])[start:]
            for token, n in tokenizer.get_vocab().items()
        }
        bytewise = {n for token, n in tokenizer.get_vocab().items() if token.startswith("<0x")}  # a last resort
        counts = Counter(text for n, text in texts.items() if n not in bytewise)
        self._ids = {texts[n]: n for n in bytewise if not counts[texts[n]]}
        self._ids |= {text: n for n, text in texts.items() if counts[text] == 1 and n not in bytewise}
        self._ids = {text: n for text, n in self._ids.items() if text and "\ufffd" not in text}
        self._top = min(_TOP, max((len(top) for reply in record.replies for _, top in reply.tokens), default=0))
        self._batches, other = list[list[_Turn]](), 0
        for reply in progress.each(record.replies, "tokenise", "reply"):
            prompt = self._prompt(reply.prompt)
            other += reply.prompt_tokens not in (0, len(prompt))
            if turn := self._turn(prompt, reply):
                batch = [*self._batches[-1], turn] if self._batches else []
                alike = len({one.values is None for one in batch}) == 1
                most = _TEXT_BATCH_TOKENS if turn.values is None else _BATCH_TOKENS
                if alike and len(batch) * max(len(one.inputs) for one in batch) <= most:
                    self._batches[-1] = batch
                else:
                    self._batches.append([turn])
        if other:
            self.notes.append(
                f"the service counted other lengths for {other:,} of {len(record.replies):,} prompts: it may add a "
                "system prompt or use another template, which weakens the evidence"
            )

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in self._batches:
            # Padding comes last, where a causal model's earlier positions cannot see it.
            inputs = {"input_ids": pad_sequence([turn.inputs for turn in batch], True), "use_cache": False}
            indices = pad_sequence([turn.indices for turn in batch], True, -1)
            values = [turn.values for turn in batch if turn.values is not None]
            yield inputs, (pad_sequence(values, True), indices) if values else indices

    def _prompt(self, text: str) -> list[int]:
        if self._chat:
            message = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=not self._chat)

    def _turn(self, prompt: list[int], reply: Reply) -> _Turn | None:
        steps = list(self._steps(reply.tokens)) or [
            (number, []) for number in self._tokenizer.encode(reply.text, add_special_tokens=False)
        ]
        if not prompt or not (steps := steps[: max(0, self._longest - len(prompt))]):
            return None
        said, unasked = [number for number, _ in steps], len(prompt) - 1
        inputs = torch.tensor(prompt + said[:-1])
        if not any(top for _, top in steps):
            return _Turn(inputs, torch.tensor([-1] * unasked + said), None)
        tops = [_Top()] * unasked + [top[: self._top] for _, top in steps]
        tops = [top + [("", 0.0)] * (self._top - len(top)) for top in tops]
        indices = torch.tensor([[self._ids.get(text, -1) for text, _ in top] for top in tops])
        return _Turn(inputs, indices, torch.tensor([[value for _, value in top] for top in tops], dtype=torch.float64))

    def _steps(self, tokens: list[Token]) -> Iterator[tuple[int, _Top]]:
        """Each token's number, with the likeliest texts in its place. The last may be unknown, and is then -1.

        A character in pieces comes whole with its last piece. vLLM gives the others no text; llama.cpp omits them.
        """
        pieces = list[_Top]()
        for text, top in tokens:
            if not text:
                pieces.append(top)
            elif text in self._ids and not pieces:
                yield self._ids[text], top
            else:
                numbers, pieces = self._tokenizer.encode(f"a{text}", add_special_tokens=False), []
                if "\ufffd" in text or numbers[: len(self._anchor)] != self._anchor:
                    yield -1, top
                    return
                yield from ((number, []) for number in numbers[len(self._anchor) :])
        yield from ((-1, top) for top in pieces[:1])
