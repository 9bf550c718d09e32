"""The four forms of a row, each turned into a text and the spans of it that are to be learnt."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rungway.trainers.recipes.finetune.rows import Row

Form = Literal["messages", "a prompt and a completion", "a text and a label", "a text"]
Message = dict[str, Any]

_FIELDS = ("messages", "prompt", "completion", "text", "label")
_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # as in ShareGPT's files
_MARK = "\ue000"  # for private use, so that no template treats it specially


class Passage(NamedTuple):
    """A row as the model reads it."""

    text: str
    spans: list[tuple[int, int]]
    """The characters that the model learns to write."""
    is_templated: bool = False
    """Whether a chat template has put in the special tokens already."""
    label: str | None = None


class Columns:
    """Finds a row's fields under the names that the spec gives them, in any case of letters."""

    def __init__(self, renamed: Mapping[str, str | None]) -> None:
        names = {field: renamed.get(field, field) for field in _FIELDS}
        taken = {name for name in renamed.values() if name}
        self._renamed = {field: name for field, name in renamed.items() if name}
        self.fields = {
            name.strip().lower(): field
            for field, name in names.items()
            if name and (field in renamed or name not in taken)
        }

    def of(self, row: Row) -> dict[str, Any]:
        """Return the fields whose columns the row has. An empty one is None."""
        found = {}
        for name, value in row.values.items():
            if field := self.fields.get(name.strip().lower()):
                if field in found:
                    raise row.error(f"two columns stand for `{field}`")
                is_blank = isinstance(value, str) and not value.strip()
                is_nan = isinstance(value, float) and math.isnan(value)
                found[field] = None if is_blank or is_nan or value == [] else value
        return found

    def form_of(self, row: Row) -> Form:
        fields, has = self.of(row).keys(), ", ".join(row.values)[:200] or "none"
        for field, name in self._renamed.items():
            if field not in fields:
                raise row.error(f"there is no column {name}; its columns are {has}")
        # A field that the spec names comes before those that the file happens to have too.
        wanted = self._renamed.keys() or fields
        if "messages" in wanted:
            return "messages"
        if fields >= {"prompt", "completion"} and wanted & {"prompt", "completion"}:
            return "a prompt and a completion"
        if "text" in fields and wanted & {"text", "label"}:
            return "a text and a label" if "label" in fields else "a text"
        raise row.error(
            "a row needs `messages`, or `prompt` and `completion`, or `text` with or without a "
            f"`label`; its columns are {has}. To use other names, give the recipe "
            "`columns: {prompt: question, completion: answer}`"
        )


def passage_of(row: Row, form: Form, columns: Columns, tokenizer: Any) -> Passage:
    """Read a row that must have the same form as the file's first."""
    fields = columns.of(row)

    def needed(field: str) -> Any:
        if fields.get(field) is None:
            state = "empty" if field in fields else "missing"
            raise row.error(f"`{field}` is {state}, and each row of this file must have {form}")
        return fields[field]

    def text(field: str) -> str:
        value = needed(field)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise row.error(f"`{field}` must be text, not {value!r:.60}")
        return str(value)

    if form == "messages":
        return _chat(row, _messages(row, needed("messages")), 0, tokenizer)
    if form == "a text and a label":
        return Passage(text("text"), [], label=_label(row, needed("label")))
    if form == "a text":
        if fields.get("label") is not None:
            raise row.error("it has a `label`, but the first row has none")
        return Passage(text("text"), [(0, len(text("text")))])
    if isinstance(prompt := needed("prompt"), list):
        answer = needed("completion")
        turns = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        return _chat(row, _messages(row, prompt) + _messages(row, turns), len(prompt), tokenizer)
    whole = text("prompt") + text("completion")
    return Passage(whole, [(len(text("prompt")), len(whole))])


def _label(row: Row, value: Any) -> str:
    """Name a class in the same way, whether the file stores it as a number or as text."""
    if not isinstance(value, str | int | float):
        raise row.error(f"`label` must be one class, not {value!r:.60}")
    name = str(value).strip()
    if whole := re.fullmatch(r"(-?\d+)\.0*", name):
        return whole[1]
    if isinstance(value, float):
        raise row.error(f"`label` is {value}, but must name a class; there is no regression")
    return name.lower() if name.lower() in ("true", "false") else name


def _messages(row: Row, given: Any) -> list[Message]:
    example = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
    try:
        given = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        raise row.error(f"the messages are not JSON; write them as {example}") from None
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        raise row.error(f"the messages must be a list, such as {example}")
    messages = []
    for number, each in enumerate(given, start=1):
        # Parquet gives every message the keys of all the others.
        message = {key: value for key, value in each.items() if value is not None}
        role = message.pop("role", message.pop("from", None))
        content = message.pop("content", message.pop("value", None))
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            fix = "use system, user, assistant or tool"
            raise row.error(f"message {number} has the role {role!r:.40}; {fix}")
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "".join(part["text"] for part in content)
        if content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise row.error(f"the `content` of message {number} must be text, not {content!r:.60}")
        if known == "assistant" and not (content.strip() or message.get("tool_calls")):
            raise row.error(f"message {number}, the assistant's, is empty")
        messages.append(message | {"role": known, "content": content})
    return messages


def _chat(row: Row, messages: list[Message], first: int, tokenizer: Any) -> Passage:
    """Apply the chat template, and find the assistant's turns from message `first` on."""
    if not tokenizer.chat_template:
        raise row.error(
            "these are chat messages, but the model has no chat template; use an instruction-tuned "
            "model, or rows of `prompt` and `completion`"
        )

    def render(some: list[Message], asks: bool = False) -> str:
        options = {"tools": row.values.get("tools"), "add_generation_prompt": asks}
        try:
            return str(tokenizer.apply_chat_template(some, tokenize=False, **options))
        except Exception as error:
            raise row.error(f"the model's chat template refuses it: {error}") from None

    turns = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
    if not (turns := [at for at in turns if at]):
        raise row.error("it has no answer of the assistant to learn from")
    whole, spans = render(messages), []
    for at in turns:
        before, through = render(messages[:at], asks=True), render(messages[: at + 1])
        if whole.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
            continue
        # Some templates write a turn differently once others follow it.
        marked = [*messages[:at], messages[at] | {"content": _MARK}, *messages[at + 1 :]]
        before, found, after = render(marked).rpartition(_MARK)
        if not (found and whole.startswith(before) and whole.endswith(after)):
            raise row.error(f"the chat template does not show where message {at + 1} stands")
        spans.append((len(before), len(whole) - len(after) + _end_of_turn(after, tokenizer)))
    return Passage(whole, spans, is_templated=True)


def _end_of_turn(after: str, tokenizer: Any) -> int:
    """Return the length of the special token that follows an answer, which the model must learn."""
    ends = [len(token) for token in tokenizer.get_added_vocab() if after.lstrip().startswith(token)]
    return len(after) - len(after.lstrip()) + max(ends) if ends else 0
