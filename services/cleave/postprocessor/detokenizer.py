"""Turns one run of tokens' bytes into text, keeping only an unfinished character."""

from codecs import utf_8_decode


class Detokenizer:
    def __init__(self, *, strip_leading_space: bool) -> None:
        self._strip = strip_leading_space
        self._tail = b""

    def add(self, data: bytes) -> str:
        """The characters that `data` completes. Bytes that can be part of none give U+FFFD, as in a whole decode."""
        if self._strip and data:
            self._strip = False
            data = data.removeprefix(b" ")
        data = self._tail + data
        text, used = utf_8_decode(data, "replace", False)
        self._tail = data[used:]
        return text

    def cut(self) -> None:
        """Drops an unfinished character."""
        self._tail = b""
