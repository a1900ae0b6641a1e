"""Builds a tokenizer from a GGUF file's vocabulary."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import tilewright as tw
from tilewright.llm import chat
from tilewright.llm.gguf import Gguf

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# These bound the work of building a tokenizer. Real vocabularies stay well under them.
_MAX_SQUARED_LENGTHS, _MAX_SPECIAL_CHARACTERS = 1 << 26, 1 << 18
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")

# How text is cut into words before any merge, by the name in `tokenizer.ggml.pre`.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_CUTS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "qwen2": [_QWEN2],
    "llama-bpe": [_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")],
}

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(x): x for x in _VISIBLE} | {
    chr(256 + i): x for i, x in enumerate(x for x in range(256) if x not in _VISIBLE)
}


class Tokenizer:
    def __init__(self, file: Gguf) -> None:
        self._file = file
        self._tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
        if not 0 < sum(len(text) ** 2 for text in self._tokens) <= _MAX_SQUARED_LENGTHS:
            raise file.error("damaged: there are no tokens, or they are absurdly long")
        self._kinds = self._for_each_token("token_type", _NORMAL)
        kind = file.get("tokenizer.ggml.model", str)
        if kind not in ("gpt2", "llama"):
            raise file.error(f"the tokenizer is {kind!r:.80}; only gpt2 and llama are supported")
        self._is_byte_level = kind == "gpt2"
        self._adds_space = not self._is_byte_level and file.get("tokenizer.ggml.add_space_prefix", bool, True)
        self._words = self._byte_level() if self._is_byte_level else self._sentence_piece()
        self._controls = self._of_kinds(_CONTROL, _UNKNOWN)
        self._whole = self._controls | self._of_kinds(_USER_DEFINED)
        if sum(map(len, self._whole)) > _MAX_SPECIAL_CHARACTERS:
            raise file.error(f"damaged: there are {len(self._whole):,} special tokens")
        self._first, self._last = self._named("bos"), self._named("eos")
        usually = not self._is_byte_level or file.metadata.get("tokenizer.ggml.pre") == "llama-bpe"
        self._adds_first = file.get("tokenizer.ggml.add_bos_token", bool, usually)
        ends = [self._last, self._named("eot"), self._named("eom"), *map(self._controls.get, _ENDS_OF_TURN)]
        self.stops = {token for token in ends if token is not None}
        self.template = file.get("tokenizer.chat_template", str, "")

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str) -> list[int]:
        """A control token's name, such as <|im_end|>, stands for that token."""
        tokens = self._encode(_checked(text), {})
        if self._adds_first and self._first is not None and tokens[:1] != [self._first]:
            return [self._first, *tokens]
        return tokens

    def encode_chat(self, prompt: str, system: str | None = None) -> list[int]:
        """A user's turn, by the file's template. Here a control token's name is only text."""
        if not self.template:
            raise self._file.error("there is no chat template")
        turns = (
            {"user": _checked(prompt)}
            if system is None
            else {"system": _checked(system), "user": _checked(prompt)}
        )
        # Private-use characters stand in for such names while the template runs.
        taken = set("".join([self.template, *turns.values(), *self._whole]))
        spare = (x for x in range(0xF0000, 0x110000) if chr(x) not in taken)
        names = _any_of(self._controls)
        stand_ins = dict(
            zip({x for text in turns.values() for x in names.findall(text)}, spare, strict=False)
        )
        messages = [
            {"role": role, "content": names.sub(lambda found: chr(stand_ins[found[0]]), text)}
            for role, text in turns.items()
        ]
        first, last = ("" if x is None else self._tokens[x] for x in (self._first, self._last))
        try:
            text = chat.render(self.template, messages=messages, bos_token=first, eos_token=last)
        except ValueError as error:
            raise self._file.error(f"the chat template failed: {error}") from None
        return self._encode(text, {code: name for name, code in stand_ins.items()})

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.stream(tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text, in whole characters, piece by piece. Control tokens give none."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            if text := decoder.decode(self._bytes(token)):
                yield text
        if text := decoder.decode(b"", final=True):
            yield text

    def _bytes(self, token: int) -> bytes:
        if not 0 <= token < len(self) or self._kinds[token] in (_CONTROL, _UNUSED):
            return b""  # an embedding may have more rows than there are tokens
        text, kind = self._tokens[token], self._kinds[token]
        if kind == _BYTE and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind == _NORMAL and self._is_byte_level and all(x in _BYTE_OF for x in text):
            return bytes(_BYTE_OF[x] for x in text)
        return (text if self._is_byte_level else text.replace(_SPACE, " ")).encode()

    def _encode(self, text: str, stand_ins: dict[int, str]) -> list[int]:
        tokens = []
        for i, piece in enumerate(_any_of(self._whole).split(text)):
            if i % 2:
                tokens.append(self._whole[piece])
            elif piece:
                tokens += self._words.encode(" " * self._adds_space + piece.translate(stand_ins)).ids
        return tokens

    def _byte_level(self) -> tokenizers.Tokenizer:
        if (cut := self._file.get("tokenizer.ggml.pre", str, "gpt-2")) not in _CUTS:
            raise self._file.error(f"the pre-tokenizer is {cut!r:.80}; only {', '.join(_CUTS)} are supported")
        vocabulary = {text: i for i, text in enumerate(self._tokens)}
        merges = [merge.partition(" ")[::2] for merge in self._file.get("tokenizer.ggml.merges", list)]
        for left, right in merges:
            if not {left, right, left + right} <= vocabulary.keys():
                raise self._file.error(
                    f"damaged: the merge of {left!r:.80} and {right!r:.80} names no tokens"
                )
        words = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=cut == "llama-bpe"))
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in _CUTS[cut]]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
        if cut == "qwen2":
            words.normalizer = normalizers.NFC()
        return words

    def _sentence_piece(self) -> tokenizers.Tokenizer:
        """Such a file lists no merges: any two pieces that make a third merge, the highest score first."""
        pieces, scores = self._of_kinds(_NORMAL), self._for_each_token("scores", 0)
        merges = [
            (text[:i], text[i:])
            for text in sorted(pieces, key=lambda text: -scores[pieces[text]])
            for i in range(1, len(text))
            if text[:i] in pieces and text[i:] in pieces
        ]
        vocabulary, unknown = (
            self._of_kinds(_NORMAL, _BYTE, _UNKNOWN),
            next(iter(self._of_kinds(_UNKNOWN)), None),
        )
        words = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
        words.normalizer = normalizers.Replace(" ", _SPACE)
        return words

    def _for_each_token(self, name: str, default: int) -> list[Any]:
        values = self._file.get(f"tokenizer.ggml.{name}", np.ndarray, np.full(len(self), default))
        if len(values) != len(self):
            raise self._file.error(
                f"tokenizer.ggml.{name} has {len(values):,} entries for {len(self):,} tokens"
            )
        return list(values.tolist())

    def _of_kinds(self, *kinds: int) -> dict[str, int]:
        return {text: i for i, text in enumerate(self._tokens) if text and self._kinds[i] in kinds}

    def _named(self, name: str) -> int | None:
        if (key := f"tokenizer.ggml.{name}_token_id") not in self._file.metadata:
            return None
        if not 0 <= (token := self._file.get(key, int)) < len(self):
            raise self._file.error(f"{key} is {token:,}, and there are {len(self):,} tokens")
        return token


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)") + ")")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise tw.ArgumentError(f"text must be a str, not {type(text).__name__}")
    if found := re.search("[\ud800-\udfff]", text):
        raise tw.ArgumentError(f"the text is not valid Unicode at character {found.start():,}")
    return text
