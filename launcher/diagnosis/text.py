"""Reads a log as blocks of UTF-8, whether it is plain, gzipped or UTF-16."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase, BufferedReader

BLOCK = 16 * 1024
CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))


class NotText(Exception):
    """The input holds no log. The message says what it is instead."""


def blocks(file: BufferedReader) -> Iterator[bytes]:
    pieces = _pieces(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    empty = True
    for piece in _as_utf8(pieces):
        # Two jobs that write to one file leave holes of NUL in it.
        block = piece.replace(b"\0", b"")
        if empty and block.strip():
            empty = False
            if len(block) - len(block.translate(None, CONTROL)) > 2 + len(block) // 20:
                raise NotText("This is a binary file, not a log.")
        yield block
    if empty:
        raise NotText("The log is empty.")


def _pieces(file: BufferedIOBase) -> Iterator[bytes]:
    """The file in whole blocks, then the remainder. A damaged archive is read as far as the damage."""
    held = b""
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while more := file.read1(BLOCK - len(held)):
            held += more
            if len(held) == BLOCK:
                yield held
                held = b""
    yield held


def _as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    first = next(pieces)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        decode = codecs.getincrementaldecoder("utf-16")("replace").decode
        yield decode(first).encode()
        yield from (decode(piece).encode() for piece in pieces)
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
