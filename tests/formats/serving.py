"""A preprocessor and a postprocessor for one template, with a vocabulary that has the markers or spells them."""

import json
from functools import cache

from cleave.formats.choice import CALL_FORMATS, REASONING_FORMATS
from tests.formats.templates import TEMPLATES
from tests.postprocessor.replies import Replier, add_up, write_model
from tests.preprocessor.asking import Model, chat, message, tool
from tests.tokenizers import write_byte_level

_ALL = [marker for form in CALL_FORMATS for marker in form.openers + form.markers]
_ALL += [marker for form in REASONING_FORMATS for marker in (*form.frame.markers, form.opening, form.closing)]
MARKERS = [each for each in dict.fromkeys(_ALL) if each[0] in "<[" and each[-1] in ">]" and each.count("<") < 2]
MARKERS += ["<|channel>", "<｜User｜>"]
VOCABULARIES = {"spelled": {}, "added": {"added": MARKERS}, "special": {"special": MARKERS}}


def as_chat(messages, tools=(), **fields):
    def turn(role, content, tool_calls=(), **more):
        made = [(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in tool_calls]
        made = [{"id": i, "name": n, "arguments": a if isinstance(a, str) else json.dumps(a)} for i, n, a in made]
        texts = [content] if isinstance(content, str) else content or []
        return message(role, *texts, tool_calls=made, **more)

    return chat(*(turn(**each) for each in messages), tools=[tool(**each) for each in tools], **fields)


class Served(Model):
    def __init__(self, replier, source, **settings):
        folder = replier.checkpoint.folder
        super().__init__(folder, cache_dir=folder / "cache", chat_template=source, **settings)
        self.replier, self._tokenizer = replier, replier.tokenizer

    def reply(self, job, token_ids, cuts=None):
        fields = {field.name: value for field, value in job.ListFields() if field.name != "token_ids"}
        return add_up(self.replier.deltas(token_ids, cuts=cuts, **fields))

    def read(self, job, text):
        """The text, the reasoning and the calls of a reply. They are the same whole, by tokens and by bytes."""
        end, encode = [self.replier.end], self.replier.encode
        runs = [(encode(text), []), (encode(text), None), (encode(text.encode()), None)]
        replies = [self.reply(job, token_ids + end, cuts) for token_ids, cuts in runs]
        first, *others = [(each.text, each.reasoning, [(n, json.loads(a)) for n, a in each.calls]) for each in replies]
        assert others == [first] * 2
        return first


def server(tmp_path_factory):
    @cache
    def replier(vocabulary):
        folder = tmp_path_factory.mktemp("model")
        return Replier(write_model(folder, write_byte_level, context=1 << 15, **VOCABULARIES[vocabulary]))

    @cache
    def serve(name, vocabulary="special", **settings):
        return Served(replier(vocabulary), TEMPLATES.get(name, name), **settings)

    return serve
