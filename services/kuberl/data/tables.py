"""Rows as CSV or TSV. Every cell stays the text that it is."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

from kuberl import limits
from kuberl.errors import InputError, not_text
from kuberl.text import excerpt, suggest

_TITLE_LINES = 50


def rows(name: str, file: IO[str], fields: Sequence[str], usual: str) -> Iterator[tuple[str, dict[str, str]]]:
    """`usual` is the separator that the file's name stands for."""
    csv.field_size_limit(limits.ROW_BYTES)
    lines = _lines(name, file)
    if not (top := list(itertools.islice(lines, _TITLE_LINES))):
        return
    above, dialect = _find_header(name, top, fields, usual)
    lines, again = itertools.tee(itertools.chain(top[above:], lines))
    reader = csv.reader(lines, strict=True, **dialect)
    header: list[str] = []
    row_ending = _ending(top[above])
    while True:
        before = reader.line_num
        where = f"{name}:{above + before + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_large(where) from None
            fix = 'put the cell in quotes, and write each quote in it as ""'
            raise InputError(f"{where}: a quote is not closed, or not doubled ({error}); {fix}") from None
        if cells is None:
            return
        written = list(itertools.islice(again, reader.line_num - before))
        if dialect["delimiter"] == "\t" and _look_like_rows(written, len(header)):
            raise InputError(
                f"{where}: a quote opens a cell here that only line {above + reader.line_num} closes, though both "
                'look like rows; put the cell in quotes and write each quote in it as "", or use JSONL'
            )
        if len(written) > 1 and all(_ending(line) in (row_ending, "") for line in written):
            # The cell's line breaks were changed along with the file's, as by an editor or by git.
            cells = [cell.replace(row_ending or "\n", "\n") for cell in cells]
        if not header:
            header = _checked(where, [cell.strip() for cell in cells])
            names = _folded(header)
            needed = max((n + 1 for n, column in enumerate(header) if _is_among(column, fields)), default=0)
        # Files that were joined repeat their header.
        elif sorted(folded := _folded(cells)) == sorted(names):
            if folded != names:
                raise InputError(f"{where}: a second header has the columns in another order; split the file here")
        elif any(cell.strip(" \t\xa0\x1a") for cell in cells):
            named = max(n + 1 for n, column in enumerate(header) if column)
            if len(cells) < needed or any(map(str.strip, cells[named:])):
                raise InputError(
                    f"{where}: the row has {len(cells)} cell(s) where the header has {named}: {excerpt(cells)}; "
                    f"quote any cell that holds {dialect['delimiter']!r} or a line break, and remove notes and totals"
                )
            yield where, {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _look_like_rows(lines: Sequence[str], columns: int) -> bool:
    """Many programs write TSV with no quoting at all, so two stray quotes can join rows into one."""
    return len(lines) > 1 and columns > 1 and lines[0].count("\t") == lines[-1].count("\t") == columns - 1


def _folded(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _lines(name: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_BYTES + 1), ""), 1):
        if len(line) > limits.ROW_BYTES:
            raise _too_large(f"{name}:{number}")
        try:
            line.encode()
        except UnicodeEncodeError:
            raise not_text(f"{name}:{number}") from None
        yield line.lstrip("\ufeff")


def _too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {limits.ROW_BYTES >> 20} MiB, or a quote is not closed")


def _is_among(column: str, fields: Sequence[str]) -> bool:
    """A field may be inside the column."""
    return any(f"{field}.".casefold().startswith(f"{column.strip()}.".casefold()) for field in fields)


def _find_header(name: str, top: Sequence[str], fields: Sequence[str], usual: str) -> tuple[int, dict[str, Any]]:
    """The first line, and the separator, that give the most of these fields."""
    tries = []
    for number, line in enumerate(top):
        for separator in dict.fromkeys(f"{usual},;\t|"):
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                tries.append((sum(_is_among(cell, fields) for cell in cells), number, separator, cells))
    found, number, separator, _ = max(tries, key=lambda each: each[0])
    if not found:
        cells = max((each[3] for each in tries), key=lambda cells: sum(cell.strip().isidentifier() for cell in cells))
        raise InputError(
            f"{name}:1: no header with a column {fields[0]!r} in the first {_TITLE_LINES} lines; add one, or set "
            f"data.promptField: {suggest(fields[0], [cell.strip()[:40] for cell in cells if cell.strip()])}"
        )
    return number, {"delimiter": separator, "skipinitialspace": f"{separator} " in top[number]}


def _checked(where: str, header: list[str]) -> list[str]:
    for index, column in enumerate(header):
        if column and column in header[:index]:
            raise InputError(f"{where}: the header has two columns named {column!r}; rename one")
    return header
