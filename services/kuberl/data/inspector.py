"""Checking rows against the template and the model's limits: the first in this process, and the rest on every core."""

import functools
import itertools
import json
import multiprocessing
import os
import pickle
import re
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from kuberl import forkserver
from kuberl.chat.calls import ToolSchema
from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat, TemplateError
from kuberl.data.formats import Record
from kuberl.data.image_columns import Choice
from kuberl.data.image_files import subject
from kuberl.data.rows import Row, understand, understand_with_choice
from kuberl.errors import InputError
from kuberl.images import ImageError
from kuberl.spec.model import Model
from kuberl.spec.tasks import Task

CHUNK_ROWS = 250
# Workers take some seconds to start, in which this process gets through about this many chunks.
CHUNKS_ALONE = 60
# An image takes about as long as this many rows of text.
IMAGE_ROWS = 20
_CHUNK_BYTES = 4 << 20
_MOST_WORKERS = 16

Chunk = list[tuple[int, Record]]


class Inspected(NamedTuple):
    number: int
    tokens: int
    pickled: bytes | None  # None for a row that is skipped
    identity: bytes  # what may not change while a run goes on
    share: float | None
    choice: Choice
    column_hashes: Mapping[str, int] = {}  # if the task has code that may read any column
    images: int = 0


@dataclass(frozen=True)
class Inspector:
    task: Task
    place: str
    whole: bool
    tools: Sequence[ToolSchema]
    limit: int | None
    reason: str
    why_text_only: str | None

    def inspect(self, chat: Chat, index: int, record: Record) -> Inspected:
        task = self.task
        row, choice = understand_with_choice(
            self.task, index, record, whole=self.whole, why_text_only=self.why_text_only
        )
        where = row.where if self.whole else f"{row.where}: field {task.data.prompt_field!r}"
        try:
            if self.whole:
                length = max(len(each.token_ids) for each in demonstration(chat, row.messages, row.tools))
            else:
                length = len(chat.prompt_ids(row.messages, task.prefill, self.tools))
        except TemplateError as error:
            raise InputError(f"{where}: the chat template refuses these messages: {error}") from None
        except ImageError as error:
            names = [subject(source) for source in row.image_sources.values()]
            raise InputError(f"{row.where}: {names[0] if len(names) == 1 else 'one of its images'} {error}") from None
        if self.limit is None or length <= self.limit:
            columns = row.record if task.has_user_code or task.runs_code else {}
            hashes = {name: xxhash.xxh3_64_intdigest(ascii(value).encode(), index) for name, value in columns.items()}
            identity = self._identity(row, record)
            return Inspected(
                index, length, pickle.dumps(row), identity, record.share, choice, hashes, len(row.image_sources)
            )
        if task.data.overlong == "skip":
            return Inspected(index, length, None, b"", record.share, choice)
        raise InputError(
            f"{where}: the {'row' if self.whole else 'prompt'} is {length} tokens after templating, but {self.reason}; "
            f"change that, or set {self.place}.data.overlong to skip"
        )

    def _identity(self, row: Row, record: Record) -> bytes:
        """The kind of line break in a table's cell does not count. Runs of the first release recorded it so."""
        if record.tabular and any("\r" in cell for cell in record.value.values()):
            cells = {name: re.sub("\r\n?", "\n", cell) for name, cell in record.value.items()}
            row = understand(
                self.task, row.index, record._replace(value=cells), whole=self.whole, why_text_only=self.why_text_only
            )
        return json.dumps([row.index, row.messages, row.answer], sort_keys=True).encode()

    def inspect_all(self, chat: Chat, records: Iterable[Record], cores: int) -> Iterator[Inspected]:
        """In order."""
        numbered = enumerate(records)
        work = 0
        for index, record in numbered:
            yield (found := self.inspect(chat, index, record))
            if (work := work + 1 + IMAGE_ROWS * found.images) >= CHUNK_ROWS * CHUNKS_ALONE and cores > 1:
                break
        chunks = iter(lambda: list(_chunk(numbered)), [])
        if not (first := next(chunks, None)):
            return
        count = min(cores, _MOST_WORKERS)
        with ProcessPoolExecutor(count, forkserver.context(__name__), _follow_parent) as pool:
            waiting: deque[Future[list[Inspected]]] = deque()
            for chunk in itertools.chain([first], chunks):
                waiting.append(pool.submit(_inspect_chunk, self, chat.model.model_dump_json(), chunk))
                if len(waiting) > 2 * count:
                    yield from waiting.popleft().result()
            for rest in waiting:
                yield from rest.result()


def _chunk(numbered: Iterator[tuple[int, Record]]) -> Iterator[tuple[int, Record]]:
    """Fewer rows if they hold images, since many chunks wait at once."""
    size = 0
    for index, record in itertools.islice(numbered, CHUNK_ROWS):
        yield index, record
        texts = (value for value in record.value.values() if isinstance(value, str))
        if (size := size + sum(map(len, record.attached.values())) + sum(map(len, texts))) > _CHUNK_BYTES:
            return


def _follow_parent() -> None:
    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


@functools.cache
def _chat(model_json: str) -> Chat:
    return Chat(Model.model_validate_json(model_json))


def _inspect_chunk(inspector: Inspector, model_json: str, chunk: Chunk) -> list[Inspected]:
    return [inspector.inspect(_chat(model_json), index, record) for index, record in chunk]
