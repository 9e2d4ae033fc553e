"""Whatever the deltas, OpenAI's SDK adds a stream up to the whole reply."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from cleave.errors import Unavailable
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.chat.reply import ChatStream, chat_completion
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.completions.reply import CompletionStream, text_completion
from cleave.protocol.replies.pieces import pieces as json_pieces
from cleave.protocol.replies.reports import in_portions
from cleave.protocol.replies.whole import WholeReply
from cleave.protocol.responses.body import ResponseBody
from cleave.protocol.responses.reply import ResponseStream
from cleave.v1.inference_pb2 import (
    LENGTH,
    STOP,
    TOOL_CALLS,
    Delta,
    GenerateResponse,
    Image,
    Logprob,
    Part,
    PromptReport,
    Request,
    ToolCall,
    Usage,
)
from tests.gateway.wire import HELLO, event_data

REASONING, ANSWER = 'Hm, "两"\n', "Two\u2028calls%b\\"
ARGUMENTS = ['{"city": "Rome"}', '{"city": "北京"}']
USAGE = Usage(prompt_tokens=2, completion_tokens=9, cached_tokens=1, reasoning_tokens=3)
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


@st.composite
def pieces(draw, text):
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=3)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@st.composite
def one_choice(draw, index=0):
    deltas = [Delta(reasoning=piece) for piece in draw(pieces(REASONING))]
    deltas += [Delta(text=piece) for piece in draw(pieces(ANSWER))]
    for number, arguments in enumerate(ARGUMENTS):
        calls = [ToolCall(index=number, arguments=piece) for piece in draw(pieces(arguments))]
        calls[0].id, calls[0].name = f"call_{number}", "weather"
        deltas += [Delta(tool_calls=[call]) for call in calls]
    deltas[0].prompt.CopyFrom(PromptReport(token_ids=[] if index else [7, 8]))
    deltas[-1].finish_reason = TOOL_CALLS
    for token, delta in enumerate(deltas):
        delta.index = index
        delta.token_ids.append(token)
    return deltas


@st.composite
def three_choices(draw):
    choices = [draw(one_choice(index)) for index in range(3)]
    turns = draw(st.permutations([index for index, deltas in enumerate(choices) for _ in deltas]))
    return [choices[index].pop(0) for index in turns]


def responses_of(deltas, n=1):
    async def from_the_cluster():
        for start in range(0, len(deltas), 2):
            usage = USAGE if start + 2 >= len(deltas) else None
            yield GenerateResponse(model="m", system_fingerprint="f", deltas=deltas[start : start + 2], usage=usage)

    async def gather():
        request = Request(sampling={"n": n}, reporting={"echo": True})
        return [response async for response in in_portions(request, from_the_cluster())]

    with ThreadPoolExecutor(1) as thread:  # which leaves this thread's event loop alone
        return thread.submit(asyncio.run, gather()).result()


def streamed(stream, deltas, n=1):
    return event_data(
        b"".join(b"".join(stream.feed(each)) for each in responses_of(deltas, n)) + b"".join(stream.finish())
    )


def whole(render, body, deltas):
    reply = WholeReply()
    for response in responses_of(deltas):
        reply.add(response)
    return json.loads(b"".join(json_pieces(render(body, "id", reply))))


def added_up(chunks):
    state = ChatCompletionStreamState()
    for chunk in chunks[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return state.get_final_completion()


@settings(max_examples=30)
@given(deltas=three_choices(), ids=st.booleans())
def test_chat_chunks_add_up_to_the_whole_reply(deltas, ids):
    body = ChatBody(messages=HELLO, n=3, return_token_ids=ids, stream_options={"include_usage": True})
    chunks = streamed(ChatStream(body, "id"), deltas, n=3)
    assert chunks[-1] == "[DONE]"
    assert [c["index"] for chunk in chunks[:-1] for c in chunk["choices"] if "role" in c["delta"]] == [0, 1, 2]

    for reply in added_up(chunks), ChatCompletion.model_validate(whole(chat_completion, body, deltas)):
        assert ([choice.index for choice in reply.choices], reply.system_fingerprint) == ([0, 1, 2], "f")
        assert (reply.usage.total_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (11, 3)
        for choice in reply.choices:
            message = choice.message
            assert (message.role, message.reasoning_content, message.content) == ("assistant", REASONING, ANSWER)
            assert [(c.id, c.type, c.function.name, c.function.arguments) for c in message.tool_calls] == [
                (f"call_{number}", "function", "weather", arguments) for number, arguments in enumerate(ARGUMENTS)
            ]
            assert choice.finish_reason == "tool_calls"
            if ids:
                count = sum(delta.index == choice.index for delta in deltas)
                assert (message.prompt_token_ids, message.completion_token_ids) == ([7, 8], list(range(count)))


def test_text_image_text_comes_back_as_three_parts():
    painted = Part(image=Image(url="u", token_ids=[1]))
    steps = [[Part(text="a")], [Part(text="b"), painted], [painted, Part(text="c")], [Part(text="d")]]
    deltas = [Delta(parts=parts, finish_reason=STOP if parts is steps[-1] else 0) for parts in steps]
    image = {"type": "image", "url": "u"}
    expected = [{"type": "text", "text": "ab"}, image, image, {"type": "text", "text": "cd"}]
    body = ChatBody(messages=HELLO)
    assert whole(chat_completion, body, deltas)["choices"][0]["message"]["multimodal_content"] == expected
    assert added_up(streamed(ChatStream(body, "id"), deltas)).choices[0].message.multimodal_content == [
        part | {"index": index} for index, part in enumerate(expected)
    ]


def test_text_completions_open_in_index_order():
    deltas = [Delta(index=index, text="x", finish_reason=LENGTH) for index in (2, 0, 1)]
    chunks = streamed(CompletionStream(CompletionBody(prompt="a", n=3), "id"), deltas)[:-1]
    seen = [(chunk["choices"][0]["index"], chunk["choices"][0]["text"]) for chunk in chunks]
    assert seen == [(0, ""), (1, ""), (2, "x"), (0, "x"), (1, "x")]


def test_text_offsets_count_characters_and_skip_what_the_text_lacks():
    def entry(data, logprob=-1.0):
        return Logprob(token=data.decode(errors="backslashreplace"), token_bytes=data, logprob=logprob)

    prompt = PromptReport(text="Hi 你", logprobs=[entry(b"<s>", None), entry(b" Hi"), entry(" 你".encode())])
    half, rest = "好".encode()[:2], "好".encode()[2:]
    deltas = [
        Delta(prompt=prompt, logprobs=[entry(half)]),
        Delta(text="好", logprobs=[entry(rest)]),
        Delta(text="!", logprobs=[entry(b"!")], finish_reason=LENGTH),
    ]
    body = CompletionBody(prompt="Hi 你", echo=True, logprobs=0)
    choice = whole(text_completion, body, deltas)["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hi 你好!", [0, 0, 2, 4, 4, 5])
    chunks = streamed(CompletionStream(body, "id"), deltas)[:-1]
    for field, values in choice["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][field]] == values


@settings(max_examples=30)
@given(deltas=one_choice())
def test_response_events_add_up_to_the_final_response(deltas):
    events = streamed(ResponseStream(ResponseBody(input="a"), "id"), deltas)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(RESPONSE_EVENT.validate_python(event))

    reasoning, answer, *calls = output = Response.model_validate(events[-1]["response"]).output
    assert (reasoning.content[0].text, answer.content[0].text) == (REASONING, ANSWER)
    assert [(call.call_id, call.arguments) for call in calls] == [("call_0", ARGUMENTS[0]), ("call_1", ARGUMENTS[1])]
    for item, text in zip(output, [REASONING, ANSWER, *ARGUMENTS], strict=True):
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item.id) == text

    def prose(kind):
        return ["content_part.added", f"{kind}.done", "content_part.done"]

    inside = [prose("reasoning_text"), prose("output_text"), *[["function_call_arguments.done"]] * 2]
    items = [name for names in inside for name in ["output_item.added", *names, "output_item.done"]]
    assert [event["type"] for event in events if "delta" not in event] == [
        f"response.{name}" for name in ["created", "in_progress", *items, "completed"]
    ]


@pytest.mark.parametrize("delta", [Delta(text="a", finish_reason=LENGTH), Delta(finish_reason=LENGTH)])
def test_a_response_that_is_cut_off_is_incomplete(delta):
    last = streamed(ResponseStream(ResponseBody(input="a"), "id"), [delta])[-1]
    response = RESPONSE_EVENT.validate_python(last).response
    assert (last["type"], response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output_text) == ("incomplete", delta.text)


def test_a_response_that_fails_says_so_twice():
    stream = ResponseStream(ResponseBody(input="a"), "id")
    stream.feed(GenerateResponse(deltas=[Delta(text="a")]))
    error, failed = map(RESPONSE_EVENT.validate_python, event_data(b"".join(stream.fail(Unavailable("Gone.")))))
    assert (error.type, error.message, error.error["code"]) == ("error", "Gone.", "unavailable")
    assert (failed.type, failed.response.error.message) == ("response.failed", "Gone.")


def test_a_model_name_stays_text_in_the_prebuilt_frames():
    name = 'a"%d}\n'
    stream = ChatStream(ChatBody(messages=HELLO), "id")
    events = b"".join(stream.feed(GenerateResponse(model=name, deltas=[Delta(text="x")]))).split(b"\n\n")[:-1]
    assert [json.loads(event[6:])["model"] for event in events] == [name, name]
