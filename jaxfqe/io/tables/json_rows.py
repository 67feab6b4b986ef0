"""Parsing of JSON and JSON Lines as a `RawTable`."""

from __future__ import annotations

import dataclasses
import io
import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from jaxfqe.io.limits import MAX_JSON_DEPTH
from jaxfqe.io.tables.frames import convert_frame, convert_records, flatten_structs
from jaxfqe.io.tables.raw_table import RawTable
from jaxfqe.io.tables.text import copy_to_arrow

_MAX_EXACT_INTEGER = 2.0**53  # in float64
_DEPTH_CHANGES = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\0")  # as int8
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')
_JSON_LINES_START = re.compile(r"\s*\{[^\r\n]*\}[^\S\r\n]*[\r\n]\s*\S")


def parse_json_table(text: str) -> RawTable:
    """Parse one object per line, or one document with a list of rows or an object of columns."""
    if _JSON_LINES_START.match(text):
        if (table := _try_parse_with_arrow(text)) is not None:
            row_numbers = np.arange(1, len(table) + 1)
            return dataclasses.replace(convert_frame(table), row_numbers=row_numbers)
        lines = split_lines(text)
        records = [parse_json(line, line_number) for line_number, line in lines.items()]
        row_numbers = np.array(list(lines))
    elif isinstance(document := parse_json(text), dict):
        return convert_frame(document)
    else:
        records = document if isinstance(document, list) else [document]
        row_numbers = np.arange(len(records))
    for row_number, record in zip(row_numbers, records, strict=True):
        if not isinstance(record, dict):
            raise ValueError(
                f"row {row_number} is not a JSON object. Write each step as {{name: value}}."
            )
    return convert_records(records, row_numbers)


def split_lines(text: str) -> dict[int, str]:
    """Return the non-blank lines of `text` by line number."""
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return {line_number: line.rstrip() for line_number, line in lines if line.strip()}


def parse_json(text: str, first_line_number: int = 1) -> Any:
    """Parse one JSON document, and report a syntax error by its position in the file."""
    if not text.strip():
        raise ValueError("the file is empty.")
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        _require_depth(text.encode())
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line_number + error.lineno - 1}, character {error.colno} is not valid "
            f"JSON ({error.msg}). Correct that line."
        ) from None


def _require_depth(content: bytes) -> None:
    """Raise for nesting that could overflow the stack of a parser or of Arrow's converters."""
    if b"\\" in content:
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    tokens = np.frombuffer(content.translate(_DEPTH_CHANGES, _OTHER_BYTES), np.int8)
    is_outside_string = ~np.logical_xor.accumulate(tokens == 0)
    depths = np.cumsum(tokens[is_outside_string & (tokens != 0)], dtype=np.int32)
    if depths.max(initial=0) > MAX_JSON_DEPTH:
        raise ValueError(
            f"the JSON is nested too deeply: {depths.max():,} levels, but the limit is "
            f"{MAX_JSON_DEPTH}. Write each step as {{name: value}}."
        )


def _try_parse_with_arrow(text: str) -> pa.Table | None:
    """Use Arrow's much faster parser, unless it would change a cell or a line number."""
    content = text.encode()
    codes = np.frombuffer(content, np.uint8)
    newline_count = np.count_nonzero(codes == ord("\n"))
    line_count = newline_count - text.count("\n", text.rfind("}")) + 1  # without trailing lines
    if b"[" in content or np.count_nonzero(codes == ord("{")) > line_count:  # otherwise flat rows
        _require_depth(content)
    buffer = copy_to_arrow(content)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(buffer))
        if date_names := [f.name for f in table.schema if pa.types.is_timestamp(f.type)]:
            options = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(date_names, pa.string())))
            text_table = pyarrow.json.read_json(pa.BufferReader(buffer), parse_options=options)
            table = text_table.select(table.column_names)
    except pa.ArrowException:  # mixed types, or a syntax error that Python's parser can locate
        return None
    table = flatten_structs(table)
    return table if len(table) == line_count and all(map(_is_lossless, table.columns)) else None


def _is_lossless(cells: pa.ChunkedArray) -> bool:
    """Return whether Arrow neither rounded long integers to floats nor parsed text as dates."""
    if pa.types.is_floating(cells.type):
        return not pc.any(pc.greater_equal(pc.abs(cells), _MAX_EXACT_INTEGER)).as_py()
    return "timestamp" not in str(cells.type)
