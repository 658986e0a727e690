"""A log as overlapping blocks of UTF-8, whatever its size, encoding or compression."""

import codecs
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

from grpo_launch.units import MIB

BLOCK_BYTES = 3 * MIB
CONTEXT_BYTES = 128 * 1024  # one traceback, among those of seven other ranks

_GZIP_MAGIC = b"\x1f\x8b"
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
# Removing a colour code costs as much as searching 50 bytes, so a block made of little else keeps most of them.
# They seldom split a message, and a line is cleaned again before it is read.
_ESCAPES_PER_BLOCK = BLOCK_BYTES // 64


@dataclass(frozen=True)
class Block:
    """`data[start:end]` is its own; what lies around that is context, and belongs to its neighbours."""

    data: bytes
    start: int
    end: int
    offset: int  # of `data` in the whole log


def blocks_of(stream: BinaryIO) -> Iterator[Block]:
    data, start, offset = b"", 0, 0
    for chunk in _decoded(_decompressed(stream.read)):
        data += without_escapes(chunk, limit=_ESCAPES_PER_BLOCK)
        end = len(data) - CONTEXT_BYTES
        if end - start >= BLOCK_BYTES // 2:
            yield Block(data, start, end, offset)
            dropped = max(0, end - CONTEXT_BYTES)
            data, start, offset = data[dropped:], end - dropped, offset + dropped
    yield Block(data, start, len(data), offset)


def without_escapes(data: bytes, limit: int = 0) -> bytes:
    return _ESCAPES.sub(b"", data, count=limit) if b"\x1b" in data else data


def _decompressed(read: Callable[[int], bytes]) -> Iterator[bytes]:
    first = read(BLOCK_BYTES)
    chunks = chain([first], iter(partial(read, BLOCK_BYTES), b""))
    return _gunzipped(chunks) if first.startswith(_GZIP_MAGIC) else chunks


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike `gzip.open`, it gives all that can be read of an archive that was cut short, as a killed job's is."""
    inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    with suppress(zlib.error):
        for chunk in chunks:
            while chunk:
                yield inflater.decompress(chunk, BLOCK_BYTES)
                chunk = inflater.unconsumed_tail
                if inflater.eof:  # archives that were appended to have several members
                    chunk, inflater = inflater.unused_data, zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        yield inflater.flush()


def _decoded(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """PowerShell redirects to UTF-16. Anything else is searched as it is, bad bytes and all."""
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    if first.startswith(b"\0\0\0\0") or encoding.startswith("utf-8"):
        yield from chain([first.removeprefix(codecs.BOM_UTF8)], chunks)  # a rotated log may start with zero bytes
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    for chunk in chain([first], chunks):
        yield decoder.decode(chunk).encode(errors="replace")
