"""The output items of a response as they grow: reasoning, a message or a call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cleave.protocol.replies.arguments import arguments_object, read_arguments
from cleave.protocol.replies.pieces import Runs, long_list
from cleave.protocol.replies.shapes import TokenLogprob
from cleave.protocol.responses.shapes import (
    ItemStatus,
    OutputCustomCall,
    OutputFunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
)
from cleave.protocol.responses.tools import CUSTOM_INPUT, Callee

# An event's type, less its "response." prefix, and its fields.
Event = tuple[str, dict[str, object]]


class Item(ABC):
    prefix: str

    def __init__(self, request_id: str, index: int) -> None:
        self.id = f"{self.prefix}_{request_id}_{index}"
        self.status: ItemStatus = "in_progress"
        self._index = index
        self._pieces: list[str] = []
        self._place: dict[str, object] = {"item_id": self.id, "output_index": index}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def render(self) -> OutputItem: ...

    @abstractmethod
    def _closing(self) -> list[Event]: ...

    def open(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.render()})]

    def close(self, status: ItemStatus) -> list[Event]:
        self.status = status
        return [*self._closing(), ("output_item.done", {"output_index": self._index, "item": self.render()})]


class _Prose(Item):
    """An item with one content part, which is announced apart from the item."""

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._place["content_index"] = 0
        self._has_part = False

    @abstractmethod
    def _part(self) -> OutputText | ReasoningText: ...

    def open(self) -> list[Event]:
        events = super().open()
        self._has_part = True
        return [*events, ("content_part.added", {**self._place, "part": self._part()})]

    def _closing(self) -> list[Event]:
        return [("content_part.done", {**self._place, "part": self._part()})]


class GrowingReasoning(_Prose):
    prefix = "rs"

    def add(self, text: str) -> Event:
        self._pieces.append(text)
        return "reasoning_text.delta", {**self._place, "delta": text}

    def render(self) -> OutputReasoning:
        content = [self._part()] if self._has_part else []
        return {"type": "reasoning", "id": self.id, "status": self.status, "summary": [], "content": content}

    def _part(self) -> ReasoningText:
        return {"type": "reasoning_text", "text": self.text}

    def _closing(self) -> list[Event]:
        return [("reasoning_text.done", {**self._place, "text": self.text}), *super()._closing()]


class GrowingAnswer(_Prose):
    prefix = "msg"

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._logprobs: list[Runs[TokenLogprob]] = []

    def add(self, text: str, logprobs: Sequence[Runs[TokenLogprob]]) -> Event:
        self._pieces.append(text)
        self._logprobs += logprobs
        return "output_text.delta", {**self._place, "delta": text, "logprobs": long_list(*logprobs)}

    def render(self) -> OutputMessage:
        content = [self._part()] if self._has_part else []
        return {"type": "message", "id": self.id, "status": self.status, "role": "assistant", "content": content}

    def _part(self) -> OutputText:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": long_list(*self._logprobs)}

    def _closing(self) -> list[Event]:
        logprobs = long_list(*self._logprobs)
        done: Event = "output_text.done", {**self._place, "text": self.text, "logprobs": logprobs}
        return [done, *super()._closing()]


class GrowingCall(Item):
    prefix = "fc"

    def __init__(self, request_id: str, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(request_id, index)
        self._call_id = call_id
        self._namespace, self._name = callee.key

    def add(self, arguments: str) -> list[Event]:
        self._pieces.append(arguments)
        return [("function_call_arguments.delta", {**self._place, "delta": arguments})]

    def render(self) -> OutputItem:
        call: OutputFunctionCall = {
            "type": "function_call",
            "id": self.id,
            "status": self.status,
            "call_id": self._call_id,
            "name": self._name,
            "arguments": self.text,
        }
        return {**call, "namespace": self._namespace} if self._namespace else call

    def _closing(self) -> list[Event]:
        return [("function_call_arguments.done", {**self._place, "name": self._name, "arguments": self.text})]


class _WholeCall(GrowingCall):
    """Its arguments are read once they are all there."""

    def add(self, arguments: str) -> list[Event]:
        self._pieces.append(arguments)
        return []


class GrowingCustomCall(_WholeCall):
    prefix = "ctc"

    def render(self) -> OutputItem:
        call: OutputCustomCall = {
            "type": "custom_tool_call",
            "id": self.id,
            "status": self.status,
            "call_id": self._call_id,
            "name": self._name,
            "input": self._input(),
        }
        return {**call, "namespace": self._namespace} if self._namespace else call

    def _closing(self) -> list[Event]:
        text = self._input()
        return [
            ("custom_tool_call_input.delta", {**self._place, "delta": text}),
            ("custom_tool_call_input.done", {**self._place, "input": text}),
        ]

    def _input(self) -> str:
        """A model may give the one parameter another name. Whatever else it wrote goes to the tool as it is."""
        arguments = read_arguments(self.text)
        values = [arguments[CUSTOM_INPUT]] if CUSTOM_INPUT in arguments else list(arguments.values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self.text if arguments else ""


class GrowingSearch(_WholeCall):
    prefix = "tsc"

    def render(self) -> OutputItem:
        return {
            "type": "tool_search_call",
            "id": self.id,
            "status": self.status,
            "call_id": self._call_id,
            "execution": "client",
            "arguments": arguments_object(self.text),
        }

    def _closing(self) -> list[Event]:
        return []


CALL_ITEMS = {"function": GrowingCall, "custom": GrowingCustomCall, "tool_search": GrowingSearch}
