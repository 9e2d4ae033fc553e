"""Builds requests briefly, and puts them to a preprocessor."""

import json

import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import InvalidRequest
from cleave.preprocessor.core import Preprocessor
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.inference_pb2 import Message, Request
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import PrepareRequest


def message(role, *texts, **fields):
    return Message(role=role, content=[{"text": text} if isinstance(text, str) else text for text in texts], **fields)


def user(*texts, **fields):
    return message("user", *texts, **fields)


def tool(name, parameters=None, **fields):
    return {"name": name, "parameters": "" if parameters is None else json.dumps(parameters), **fields}


def chat(*messages, kwargs=None, **fields):
    return {"chat": {"messages": messages, "chat_template_kwargs": json.dumps(kwargs) if kwargs else "", **fields}}


def request(*prompts, **fields):
    kinds = {str: lambda text: {"text": text}, list: lambda ids: {"tokens": {"ids": ids}}, dict: dict}
    return Request(prompts=[kinds[type(prompt)](prompt) for prompt in prompts], **fields)


def whole_jobs(prepared):
    shared = prepared.shared.SerializeToString()
    return [Job.FromString(shared + own.SerializeToString()) for own in prepared.jobs]


class Model:
    def __init__(self, model, **settings):
        settings = Settings(model=str(model), **settings)
        checkpoint = open_checkpoint(settings, weights=False)
        self.preprocessor = Preprocessor(settings, checkpoint)
        self._checkpoint = checkpoint
        self._tokenizer = None

    @property
    def tokenizer(self):
        self._tokenizer = self._tokenizer or load_tokenizer(self._checkpoint)
        return self._tokenizer

    def jobs(self, *prompts, pool=False, **fields):
        call = PrepareRequest(request_id="r1", request=request(*prompts, **fields), pooling=pool)
        return whole_jobs(self.preprocessor.prepare(call).to_message())

    def job(self, prompt, **fields):
        return self.jobs(prompt, **fields)[0]

    def ids(self, prompt, **fields):
        return list(self.job(prompt, **fields).token_ids)

    def text(self, prompt, **fields):
        return self.tokenizer.decode(self.ids(prompt, **fields))

    def refusal(self, *prompts, **fields):
        with pytest.raises(InvalidRequest) as raised:
            self.jobs(*prompts, **fields)
        return raised.value
