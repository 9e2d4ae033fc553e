"""Unpacks a compressed body as it arrives, in pieces, so that it is held to the limits of one that is not."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

from cleave.errors import InvalidRequest
from cleave.protocol import limits

_READABLE = (["gzip"], ["x-gzip"], ["deflate"])
# Any other word means no compression: some clients name their character set here.
_COMPRESSIONS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_PACKED_BYTES, _PIECE_BYTES = 4 << 10, 256 << 10  # of one step
_MOST_MEMBERS = 4096  # gzip files that follow one another, as bgzip and `cat` make them


def is_packed(content_encoding: str) -> bool:
    names = [name for name in content_encoding.lower().replace(",", " ").split() if name in _COMPRESSIONS]
    if names and names not in _READABLE:
        raise InvalidRequest(f"Content-Encoding {', '.join(names):.40} is not supported: send gzip, or plain JSON.")
    return bool(names)


async def unpacked(chunks: AsyncIterator[bytes], check_size: Callable[[int], None]) -> AsyncIterator[bytes]:
    """`check_size` hears how many packed bytes have come."""
    stream, members, size = zlib.decompressobj(_EITHER_HEADER), 1, 0
    async for chunk in chunks:
        check_size(size := size + len(chunk))
        for start in range(0, len(chunk), _PACKED_BYTES):
            rest, more = chunk[start : start + _PACKED_BYTES], True
            while more:
                if stream.eof:
                    stream = zlib.decompressobj(_EITHER_HEADER)
                    if (members := members + 1) > _MOST_MEMBERS:
                        raise limits.exceeded("", _MOST_MEMBERS, "gzip members")
                try:
                    piece = stream.decompress(rest, _PIECE_BYTES)
                except zlib.error as error:
                    raise InvalidRequest(f"The body is not compressed as Content-Encoding says: {error}.") from None
                rest = stream.unused_data if stream.eof else stream.unconsumed_tail
                more = bool(rest) or (len(piece) == _PIECE_BYTES and not stream.eof)
                yield piece
                await asyncio.sleep(0)
    if not stream.eof:
        raise InvalidRequest("The compressed body is cut short.")
