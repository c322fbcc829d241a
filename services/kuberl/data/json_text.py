"""Rows as JSON: a line each, a list of them, or one object that holds the table."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

from kuberl import limits
from kuberl.errors import InputError, not_text

_BLOCK = 1 << 20
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_BAD_BYTE = re.compile("[\udc80-\udcff]")


class Written(float):
    """A number with more digits than a float holds."""

    text: str


def _number(text: str) -> float:
    if (len(text) < 16 and "e" not in text.lower()) or Decimal(text) == Decimal(repr(float(text))):
        return float(text)
    number = Written(text)
    number.text = text
    return number


_DECODER = json.JSONDecoder(parse_float=_number)


def rows(name: str, file: IO[str], fields: Sequence[str]) -> Iterator[tuple[str, Any]]:
    found = values(name, file)
    first = list(itertools.islice(found, 2))
    if len(first) == 1 and (table := _table_in(first[0][1], fields)) is not None:
        yield from ((f"{name}, row {index}", row) for index, row in enumerate(table))
    else:
        yield from itertools.chain(first, found)


def values(name: str, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each value of the file, or of the one list that it is, with the line on which it begins."""
    text = ""
    start = 0
    line = 1
    ended = False
    in_list: bool | None = None
    previous = 0
    count = 0
    while True:
        begin = _BETWEEN.match(text, start).end()  # type: ignore[union-attr]
        line = line + text.count("\n", start, begin)
        start = begin
        if in_list is None and start < len(text):
            in_list = text[start] == "["
            start += in_list
            continue
        if in_list and text.startswith("]", start):
            in_list = False
            start = start + 1
            continue
        if ended and start == len(text):
            if in_list:
                raise InputError(f"{name}:{line}: the file ends before its list does; it may be cut short")
            return
        where = f"{name}:{line}" + (f", row {count}" if line == previous else "")
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise InputError(f"{where}: the row is nested over {limits.NESTING} deep") from None
        except ValueError as error:
            # An error inside a complete line is real. Any other may only mean that more must be read.
            if ended or text.find("\n", getattr(error, "pos", start)) >= 0:
                raise _not_json(where, text, start, error) from None
            if len(text) - start > limits.ROW_BYTES:
                fix = "if it is the whole table, save that as a list or as JSON lines"
                raise InputError(f"{where}: the row is over the limit of {limits.ROW_BYTES >> 20} MiB; {fix}") from None
            more = file.read(max(_BLOCK, len(text) - start))
            text = text[start:] + more
            start = 0
            ended = not more
            continue
        if not text.isascii() and _BAD_BYTE.search(text, start, end):
            raise not_text(where)
        yield where, value
        previous = line
        line = line + text.count("\n", start, end)
        start = end
        count = count + 1


def _not_json(where: str, text: str, start: int, error: ValueError) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where}: not JSON that can be read: {error}")
    if _BAD_BYTE.search(text, start, error.pos + 1):
        return not_text(where)
    below = text.count("\n", start, error.pos)
    near = text[error.pos : error.pos + 20].partition("\n")[0]
    place = (f" at {near!r}" if near else "") + (f", {below} line(s) further down" if below else "")
    return InputError(f"{where}: not JSON: {error.msg.removesuffix(' at')}{place}; each row must be one whole object")


def _table_in(value: Any, fields: Sequence[str]) -> list[Any] | None:
    """As in {"data": [ROWS]}, or by columns, as pandas writes it."""

    def wanted(row: Any) -> list[Any]:
        names = {field.partition(".")[0].casefold() for field in fields}
        return [part for key, part in row.items() if key.casefold() in names] if isinstance(row, dict) else []

    if not isinstance(value, dict):
        return None
    if not (found := wanted(value)):
        lists = [each for each in value.values() if isinstance(each, list) and each and wanted(each[0])]
        return lists[0] if len(lists) == 1 else None
    columns = [dict(enumerate(each)) if isinstance(each, list) else each for each in value.values()]
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return None
    # One row's messages are a list too.
    is_column = (
        all(map(str.isdecimal, found[0])) if isinstance(found[0], dict) else not isinstance(columns[0].get(0), dict)
    )
    return [dict(zip(value, (each[key] for each in columns), strict=True)) for key in columns[0]] if is_column else None
