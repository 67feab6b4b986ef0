"""Decoding of text files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import webencodings

from jaxfqe.io.limits import MAX_LINE_SIZE, require_expanded_size, require_row_count

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_CHUNK_SIZE = 1 << 20
_TEXT_COPY_COUNT = 4  # that decoding and parsing hold at once


def read_text(path: Path, encoding: str | None, is_delimited: bool = False) -> str:
    """Decompress and decode a file. A byte order mark overrides `encoding`, by default UTF-8."""
    stream = pa.input_stream(str(path), COMPRESSION_BY_SUFFIX.get(path.suffix.lower()))
    try:
        with stream:
            content = _read_within_limits(stream, is_delimited)
        return webencodings.decode(content, encoding or "utf-8", errors="strict")[0]
    except OSError as error:
        raise ValueError(f"the file is corrupt: {error}") from None
    except LookupError:
        raise ValueError(
            f"`encoding` is {encoding!r}, but must be a WHATWG encoding label, such as 'cp1252', "
            "'latin1', 'utf-16' or 'shift_jis'."
        ) from None
    except UnicodeDecodeError as error:
        if b"\0\0" in error.object and "16" not in error.encoding:
            raise ValueError(
                "the file is binary, and its suffix is not that of a supported format. Save it as "
                "CSV, Parquet or .xlsx, or correct the suffix."
            ) from None
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line_number} is not {(encoding or error.encoding).upper()} text, and the file "
            'does not declare its encoding. Save it as UTF-8, or pass `encoding="cp1252"` '
            "(Western Windows), cp1250 (Central European), cp1251 (Cyrillic) or another."
        ) from None


def _read_within_limits(stream: pa.NativeFile, is_delimited: bool) -> bytearray:
    """Read in chunks, because a compressed stream does not declare its expanded size."""
    content, line_count, line_size = bytearray(), 0, 0
    while chunk := stream.read(_CHUNK_SIZE):
        require_expanded_size(len(content) + len(chunk), _TEXT_COPY_COUNT)
        content += chunk
        if is_delimited:
            line_count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            require_row_count(line_count)
            line_size = 0 if b"\n" in chunk or b"\r" in chunk else line_size + len(chunk)
            if line_size >= MAX_LINE_SIZE:
                raise ValueError(
                    f"line {line_count + 1} exceeds the limit of {MAX_LINE_SIZE:,} bytes. The file "
                    "must have a header and one line per step."
                )
    return content


def copy_to_arrow(content: bytes) -> pa.Buffer:
    """Copy `content`, because Arrow's threads hang if they release Python bytes during exit."""
    stream = pa.BufferOutputStream()
    stream.write(content)
    return stream.getvalue()
