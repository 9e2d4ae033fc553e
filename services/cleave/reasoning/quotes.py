"""Tells when an answer is inside a JSON string of a tool call, where reasoning markers are plain text."""

_QUOTE, _BACKSLASH, _LESS_THAN = b'"\\<'


class CallQuotes:
    def __init__(self, call_marker: bytes) -> None:
        self.inside = False
        self._marker = call_marker
        self._matched = 0  # of the marker's bytes; all of them for as long as its call lasts
        self._escaped = False

    def add(self, data: bytes) -> None:
        marker = self._marker
        if not (self._matched or _LESS_THAN in data):
            return
        for byte in data:
            if self.inside:
                self.inside = self._escaped or byte != _QUOTE
                self._escaped = not self._escaped and byte == _BACKSLASH
            elif byte == _LESS_THAN:  # outside its strings JSON has none, so this also ends a call
                self._matched = 1
            elif self._matched == len(marker):
                self.inside = byte == _QUOTE
            else:
                self._matched = self._matched + 1 if byte == marker[self._matched] else 0
