"""Turning the recipe's files into examples, and holding some out for validation."""

import hashlib
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.finetune.examples import Examples, Indices
from rungway.trainers.recipes.finetune.forms import Columns, Form, Passage, passage_of
from rungway.trainers.recipes.finetune.options import FinetuneOptions
from rungway.trainers.recipes.finetune.rows import Row, read_rows

_ROWS_AT_ONCE = 1000
_HELD_OUT, _MOST_HELD_OUT = 0.1, 500
_USUAL_CLASS_SIZE = 10
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Corpus:
    """The examples of `data`, followed by those of `validation_data`."""

    examples: Examples
    training_count: int
    """How many of them come from `data`."""
    row_numbers: Indices
    """Each example's position among the rows of its file, some of which may have been left out."""
    digests: Indices
    """A hash of each example's tokens."""
    class_names: list[str]
    warnings: list[str]

    @property
    def checksum(self) -> int:
        classes = self.examples.classes
        labels = self.examples.is_label if classes is None else classes
        return zlib.crc32(labels.tobytes(), zlib.crc32(self.digests.tobytes()))

    def split(self, wanted: int | None, seed: int) -> tuple[Indices, Indices]:
        """Return the examples to train on, and about `wanted` others to validate on.

        Copies of an example stay together, so that none is validated on after it was trained on.
        """
        everything, count = np.arange(len(self.examples)), self.training_count
        generator = np.random.default_rng(seed)
        if count < len(everything):
            return everything[:count], np.sort(generator.permutation(everything[count:])[:wanted])
        wanted = wanted or min(max(round(count * _HELD_OUT), 1), _MOST_HELD_OUT)
        distinct, copies = np.unique(self.digests, return_counts=True)
        if wanted >= count or len(distinct) < 2:
            raise LoadError(
                f"the data has {len(distinct)} different rows, too few to hold {wanted} out for "
                "validation; add rows, lower `validation_rows`, or give `validation_data`"
            )
        order = generator.permutation(len(distinct))[:-1]
        held = order[: np.searchsorted(copies[order].cumsum(), wanted) + 1]
        is_held = np.isin(self.digests, distinct[held])
        return everything[~is_held], everything[is_held]


def tokenize(options: FinetuneOptions, tokenizer: Any, max_length: int, known: list[str]) -> Corpus:
    """Read and tokenize the recipe's files. `known` are the classes that the model has already."""
    reader = _Reader(tokenizer, Columns(options.columns), max_length)
    reader.read(options.data)
    training_count = len(reader.tokens)
    if options.validation_data:
        reader.read(options.validation_data)
    hashes = (hashlib.blake2b(each.tobytes(), digest_size=8).digest() for each in reader.tokens)
    digests = np.frombuffer(b"".join(hashes), np.int64).copy()
    if leaked := int(np.isin(digests[training_count:], digests[:training_count]).sum()):
        reader.warnings.append(
            f"{leaked:,} rows of `validation_data` are also in `data`, so `val_loss` rewards "
            "learning them by heart"
        )
    names = _class_names(set(reader.labels), known) if reader.labels else []
    counts = Counter(reader.labels)
    lone = [name for name in names if counts[name] == 1]
    if lone and len(reader.labels) >= _USUAL_CLASS_SIZE * len(names):
        reader.warnings.append(f"only one row has the label {lone[0]!r:.60}; is it misspelt?")
    numbers = {name: number for number, name in enumerate(names)}
    examples = Examples(
        np.concatenate(reader.tokens),
        np.concatenate(reader.is_label),
        np.cumsum([0, *map(len, reader.tokens)]),
        np.array([numbers[label] for label in reader.labels]) if names else None,
        padding_of(tokenizer),
    )
    row_numbers = np.array(reader.row_numbers)
    return Corpus(examples, training_count, row_numbers, digests, names, reader.warnings)


def padding_of(tokenizer: Any) -> int:
    tokens = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return int(next(token for token in tokens if token is not None))


def validation_rows(options: FinetuneOptions, corpus: Corpus, held: Indices) -> list[Any]:
    """Read the rows of the validation examples again, as the file has them."""
    rows = read_rows(options.validation_data or options.data, Columns(options.columns).fields)
    wanted = set(corpus.row_numbers[held].tolist())
    return [row.values for number, row in enumerate(rows) if number in wanted]


def _class_names(labels: set[str], known: list[str]) -> list[str]:
    if len(labels) < 2:
        raise LoadError(f"every row has the label {min(labels)!r}; classifying needs two or more")
    if labels == set(known):
        return known
    are_numbers = all(re.fullmatch(r"-?\d+", label) for label in labels)
    return sorted(labels, key=int) if are_numbers else sorted(labels)


class _Reader:
    def __init__(self, tokenizer: Any, columns: Columns, max_length: int) -> None:
        self.tokens: list[Any] = []
        self.is_label: list[Any] = []
        self.labels: list[str] = []
        self.row_numbers: list[int] = []
        self.warnings: list[str] = []
        self._tokenizer, self._columns, self._max_length = tokenizer, columns, max_length
        self._form: Form | None = None
        self._spellings: dict[str, str] = {}

    def read(self, path: str) -> None:
        before, cut, dropped, total = len(self.tokens), [], 0, 0
        for total, (row, tokens, is_label, label) in enumerate(self._encoded(path), start=1):
            if len(tokens) > self._max_length:
                cut.append(row.place)
            if label is None:
                tokens, is_label = tokens[: self._max_length], is_label[: self._max_length]
            elif len(tokens) > self._max_length:  # The last token closes the text, as [SEP] does.
                tokens = np.delete(tokens, slice(self._max_length - 1, -1))
            if label is None and not is_label.any():
                dropped += 1
                continue
            self.tokens.append(tokens)
            self.is_label.append(is_label[: len(tokens)])
            self.labels += [] if label is None else [label]
            self.row_numbers.append(total - 1)
        limit = f"max_length, {self._max_length} tokens"
        if len(self.tokens) == before:
            cause = (
                f"each row's completion begins past {limit}; raise it" if total else "it is empty"
            )
            raise LoadError(f"{path.partition('?')[0]} has nothing to learn from: {cause}")
        if cut:
            lost = f" {dropped:,} of them lost all that was to be learnt, and are left out."
            self.warnings.append(
                f"{len(cut):,} of {total:,} rows were cut short at {limit}; the first is "
                f"{cut[0]}.{lost if dropped else ''} Raise the recipe's `max_length` to keep them"
            )

    def _encoded(self, path: str) -> Iterator[tuple[Row, Any, Any, str | None]]:
        rows = ((row, self._passage(row)) for row in read_rows(path, self._columns.fields))
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            for is_templated, group in itertools.groupby(chunk, lambda each: each[1].is_templated):
                alike = list(group)
                encoded = self._tokenizer(
                    [passage.text for _, passage in alike],
                    add_special_tokens=not is_templated,
                    return_offsets_mapping=True,
                    verbose=False,
                )
                results = zip(alike, encoded["input_ids"], encoded["offset_mapping"], strict=True)
                for (row, passage), tokens, offsets in results:
                    yield row, *self._labelled(row, passage, tokens, offsets), passage.label

    def _labelled(
        self, row: Row, passage: Passage, tokens: list[int], offsets: list[tuple[int, int]]
    ) -> tuple[Any, Any]:
        if not tokens:
            raise row.error("the tokenizer makes no token of it")
        starts, ends = np.array(offsets).T
        is_label = np.zeros(len(tokens), np.bool_)
        for start, end in passage.spans:
            # A tokenizer that trims offsets gives a space the empty span at its end.
            is_label |= (ends > start) & ((starts < end) | (ends == end))
        end_token = self._tokenizer.eos_token_id
        if passage.label is None and not passage.is_templated and end_token is not None:
            if tokens[-1] != end_token:
                tokens, is_label = [*tokens, end_token], np.append(is_label, True)
            is_label[-1] = True
        is_label[0] = False  # Nothing comes before it to predict it from.
        return np.array(tokens, np.int32), is_label

    def _passage(self, row: Row) -> Passage:
        if self._form is None:
            self._form = self._columns.form_of(row)
            unread = [name for name in row.values if name.lower() not in self._columns.fields]
            if self._form == "a text" and unread and "label" in self._columns.fields.values():
                self.warnings.append(
                    f"the model learns to write each row's text, and {', '.join(unread)[:200]} is "
                    "not read. To classify the texts, give the recipe `columns: {label: NAME}`; "
                    "`columns: {label: null}` says that there is no label"
                )
        passage = passage_of(row, self._form, self._columns, self._tokenizer)
        if _HALF_A_CHARACTER.search(passage.text):
            raise row.error("it holds half of a character, such as \\ud83d without its pair")
        if (label := passage.label) is not None:
            first = self._spellings.setdefault(label.casefold(), label)
            if label != first:
                raise row.error(f"its label is {label!r}, and earlier ones {first!r}; use one")
        return passage
