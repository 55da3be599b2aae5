"""Python source files as the tokens of a BPE that is trained on them. It needs tokenizers."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VOCABULARY = 8192
_END_OF_FILE = "<|end of file|>"
_HELD_OUT = 32  # one file in so many
_LONGEST = 2**17  # bytes that are read of a file, so that no generated table outweighs the code
_TOKENIZERS_FILES = 1500
_FILES_AT_ONCE = 1024


class Corpus(NamedTuple):
    training: Tensor
    """A longer one from the same files starts with the same tokens."""
    validation: Tensor
    source: str
    digest: str
    """Tells whether two runs had the same data."""


def load(path: Path, source: Path, training: int, validation: int) -> Corpus:
    """Reads the corpus from `path`. If that lacks these numbers of tokens, it makes the corpus and saves it there."""
    if path.exists():
        saved = Corpus(**torch.load(path))
        if saved.source == str(source) and len(saved.training) >= training and len(saved.validation) == validation:
            return saved
    corpus = make(source, training, validation)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")  # another process may be looking for the file
    torch.save(corpus._asdict(), unfinished)
    unfinished.replace(path)
    return corpus


def make(source: Path, training: int, validation: int) -> Corpus:
    """Returns so many tokens of the files under `source`. No file is in both parts, or in one of them twice."""
    names = sorted((file.relative_to(source).as_posix() for file in source.rglob("*.py")), key=_hash)
    files = [source / name for name in names]
    seen: set[str] = set()
    training_texts = _new_texts([file for index, file in enumerate(files) if index % _HELD_OUT], seen)
    first_texts = list(itertools.islice(training_texts, _TOKENIZERS_FILES))
    tokenizer = _trained_tokenizer(first_texts)
    held_out = _encoded(tokenizer, _new_texts(files[::_HELD_OUT], seen), validation)
    tokens = _encoded(tokenizer, itertools.chain(first_texts, training_texts), training)
    if len(tokens) < training or len(held_out) < validation:
        raise ValueError(
            f"the Python files under {source} give {len(tokens):,} of {training:,} tokens for training, and "
            f"{len(held_out):,} of {validation:,} for validation. Take fewer steps, or name a larger folder"
        )
    return Corpus(tokens, held_out, str(source), _hash(repr((names, held_out.tolist())))[:12])


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _chunks(items: Iterable) -> Iterator[list]:
    items = iter(items)
    while chunk := list(itertools.islice(items, _FILES_AT_ONCE)):
        yield chunk


def _read(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return stream.read(_LONGEST).decode(errors="replace")


def _new_texts(files: list[Path], seen: set[str]) -> Iterator[str]:
    """Yields the texts that are not in `seen`, and adds them to it. It reads only a little ahead."""
    for chunk in _chunks(files):
        with ThreadPoolExecutor() as pool:
            texts = list(pool.map(_read, chunk))
        for text in texts:
            if text and text not in seen:
                seen.add(text)
                yield text


def _trained_tokenizer(texts: list[str]) -> Tokenizer:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[_END_OF_FILE], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _encoded(tokenizer: Tokenizer, texts: Iterable[str], count: int) -> Tensor:
    """Returns the first `count` tokens, or all that there are. The tokenizer uses every core."""
    parts = [np.zeros(0, np.int16)]
    for chunk in _chunks(texts):
        encodings = tokenizer.encode_batch_fast([text + _END_OF_FILE for text in chunk])
        parts += [np.array(encoding.ids, np.int16) for encoding in encodings]
        if sum(map(len, parts)) >= count:
            break
    return torch.tensor(np.concatenate(parts)[:count])
