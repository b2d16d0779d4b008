"""CSV as spreadsheets save it, and Parquet. Each row is a document."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from torchtitan_like.data.readers import text
from torchtitan_like.data.readers.conversations import Conversation, chat_fields, row_document
from torchtitan_like.data.readers.fields import BadRecord, field_index, matching
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # no decoded text has it
_HEADER_WITHIN_LINES = 50


def csv_documents(path: Path, pieces: Iterator[str], field: str) -> Iterator[str]:
    csv.field_size_limit(text.MAX_RECORD_CHARS)
    lines = text.lines(path, pieces)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(map(str.strip, head)):
        head = list(itertools.islice(filter(str.strip, lines), 1))
        if head:
            raise UserError(f"{path} starts with {_HEADER_WITHIN_LINES} blank lines. Remove them.")
        return
    above, delimiter = _find_header(head, field)
    rows = csv.reader(
        itertools.chain(head[above:], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in head[above],  # typed by hand: id, text
        strict=True,
    )
    line = above + 1
    try:
        header = next(rows)
        column = field_index(header, field)
        if titles := [title.strip() for title in head[:above] if title.strip(_DELIMITERS + " \n")]:
            log.warning(f"{path}: skipped what is above the header, line {line}: {titles[0]!r:.60}")
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        line = above + rows.line_num + 1
        for row in rows:
            if len(row) > 1 and [cell.lstrip("\ufeff") for cell in row] == header:
                log.warning(f"{path}, line {line}: skipped a repeat of the header.")
            elif any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[len(header) :])):
                    raise BadRecord(
                        f"the row has {len(row)} cells, but the header has {len(header)}. Put "
                        f"text that has a {delimiter!r} or a line break in double quotes."
                    )
                _note_swallowed_rows(path, line, row[column], delimiter, width)
                yield row[column]
            elif row:
                yield ""
            line = above + rows.line_num + 1
    except BadRecord as error:
        raise UserError(f"{path}, line {line}: {error}") from None
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.too_long(f"{path}, line {line}") from None
        raise UserError(
            f"{path}, line {line}: a quote in this row is stray or never closed, or the file is "
            'cut off. Inside a quoted cell, write a quote as "".'
        ) from None


def _note_swallowed_rows(path: Path, line: int, cell: str, delimiter: str, width: int) -> None:
    """Warn of a TSV cell whose opening quote has taken in the rows after it."""
    if delimiter == "\t" and "\t" in cell and width > 1:
        _, *later = cell.split("\n")
        if later and all(each.count("\t") == width - 1 for each in later[:-1] or later):
            log.warning(
                f"{path}, line {line}: a quoted cell takes in {len(later)} more line(s) that look "
                'like rows. If they are, put the cell in quotes and write its own as "".'
            )


def _find_header(head: list[str], field: str) -> tuple[int, str]:
    """Find the header's index and delimiter. If no line has the field, give the likeliest."""
    widest, likeliest = 0, (0, _NO_DELIMITER)
    for index, line in enumerate(head):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        # One with the field, else the one that gives the most cells.
        delimiter = max(splits, key=lambda d: (bool(matching(splits[d], field)), len(splits[d])))
        cells = splits[delimiter]
        filled = sum(bool(cell.strip()) for cell in cells)
        # In a single column, a comma is part of the text.
        place = (index, delimiter if len(cells) > 1 else _NO_DELIMITER)
        # A title is narrower than the header. Under a line as wide, "text" is a row's value.
        if matching(cells, field) and (filled > widest or widest == 1):
            return place
        if filled > widest and widest < 2:
            likeliest = place
        widest = max(widest, filled)
    return likeliest


def parquet_documents(
    path: Path, field: str, prefer_chat: bool = False
) -> Iterator[tuple[str | Conversation, float]]:
    """Yield each document, and the share of the file that is read by then."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from None
    done, where = 0, str(path)
    try:
        # Without these, pyarrow loads a whole row group, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names, rows = file.schema_arrow.names, file.metadata.num_rows
            is_chat = chat_fields(names, field, prefer_chat)
            names = names if is_chat else [names[field_index(names, field)]]
            for batch in file.iter_batches(256, columns=names, use_threads=False):
                for cells in zip(*batch.columns, strict=True):
                    done += 1
                    where = f"{path}, row {done}"
                    row = {name: cell.as_py() for name, cell in zip(names, cells, strict=True)}
                    yield row_document(row, field, prefer_chat, where), done / rows
    except BadRecord as error:
        raise UserError(f"{where}: {error}") from None
    except UnicodeDecodeError:
        raise UserError(f"{where}: the text is not valid UTF-8. Mend or remove the row.") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{where}: the file is cut off, damaged or not Parquet ({str(error).strip()}). "
            "Download or copy it again."
        ) from None
