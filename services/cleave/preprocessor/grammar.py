"""Builds the llguidance grammar for all that follows a reply's reasoning, and makes sure that it compiles."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from cleave.errors import InvalidRequest
from cleave.formats.base import CallFormat, Frame
from cleave.formats.rules import (
    MAX_GRAMMAR_CHARACTERS,
    LarkRules,
    NoGrammar,
    Part,
    Signature,
    json_part,
    literal,
    serialized,
)
from cleave.preprocessor.documents import read_json
from cleave.preprocessor.schemas import enforceable
from cleave.preprocessor.tools import ToolFunction, Tools
from cleave.preprocessor.trial import GrammarFault, to_lark, try_out
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import OutputFormat

_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
# The tools of a faulty grammar that are compiled one by one, to find those at fault.
_MOST_SUSPECTS = 32
_FORMAT = "response_format"
_LABELS, _WRAPPED = {"name", "description", "strict"}, {"schema", "json_schema", "parameters", "input_schema"}


@dataclass(frozen=True)
class ReplyForm:
    calls: CallFormat
    frame: Frame
    spaced: bool  # the answer follows a marker, so the parser drops newlines before it


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {token: tokenizer.spelling(token) for token in tokenizer.special_ids}
        self._fault = lru_cache(maxsize=32)(lambda salt, grammar: self._compile(grammar))

    def build(self, output: OutputFormat, tools: Tools | None, form: ReplyForm, salt: str) -> str:
        """Empty when the reply is free. Only requests of one `salt` share what is cached, which shows in timing."""
        answer, kind = None, output.WhichOneof("kind")
        if kind and (kind != "json_object" or output.json_object):
            if output.ByteSize() > MAX_GRAMMAR_CHARACTERS:
                raise _unenforceable(_FORMAT, f"it makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters")
            answer = _answer(output)
        if tools and tools.required:
            answer = None
        # Alone, a format that nothing satisfies is found out at its first token; behind a marker it is not.
        if answer and (fault := self._fault(salt, serialized({**answer, "name": "answer"}))):
            raise _unenforceable(_FORMAT, fault)
        if tools and (answer or tools.enforced):
            return self._with_tools(answer, tools, form, salt)
        if not answer:
            return ""
        if not (form.spaced or form.frame.markers):
            return serialized({**answer, "name": "answer"})
        return self._checked(salt, _FORMAT, form, answer)

    def matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer.grammar_tokenizer(), grammar, log_level=0, limits=limits)

    def _with_tools(self, answer: Part | None, tools: Tools, form: ReplyForm, salt: str) -> str:
        """A tool that is not strict never fails the request: if its schema is at fault, it takes any object."""
        functions = [_function(each) for each in tools.callable]

        def whole() -> str:
            return self._checked(salt, "tools", form, answer, functions, tools.required, tools.parallel)

        with suppress(InvalidRequest):
            return whole()
        for index, tool in enumerate(tools.callable[:_MOST_SUSPECTS]):
            try:
                self._checked(salt, tool.param, form, None, [functions[index]])
            except InvalidRequest:
                if tool.strict:
                    raise
                functions[index] = _loosened(functions[index])
        with suppress(InvalidRequest):
            return whole()
        functions[:] = [each if each.exact else _loosened(each) for each in functions]
        return whole()

    def _checked(
        self,
        salt: str,
        param: str,
        form: ReplyForm,
        answer: Part | None,
        functions: Sequence[Signature] = (),
        required: bool = True,
        parallel: bool = False,
    ) -> str:
        rules, options = LarkRules(self._tokenizer), []
        try:
            if answer:
                options.append(form.frame.answer_rule(rules, rules.part(answer), spaced=form.spaced))
            if functions and (answer or required):
                options.append(form.calls.calls_rule(rules, functions, parallel))
            elif functions:
                options.append(form.frame.prose_rule(rules, form.calls.prose_rule(rules, functions, parallel)))
        except NoGrammar as cause:
            raise _unenforceable(param, str(cause)) from None
        except RecursionError:
            raise _unenforceable(param, "its references run too deep") from None
        grammar = rules.grammar(" | ".join(options))
        if fault := self._fault(salt, grammar):
            raise _unenforceable(param, fault)
        return grammar

    def _compile(self, grammar: str) -> str:
        """What is wrong with the grammar, if anything. A matcher compiles without the GIL, unlike a validation."""
        try:
            try_out(grammar, self._tokenizer.vocab_size, self._special)
        except GrammarFault as fault:
            return str(fault)
        matcher = self.matcher(grammar)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher.get_error().strip()


def _answer(output: OutputFormat) -> Part:
    match output.WhichOneof("kind"):
        case "json_schema":
            schema = _unwrapped(read_json(output.json_schema, _FORMAT))
            if schema is not True and not isinstance(schema, dict):
                raise InvalidRequest(f"The JSON schema in `{_FORMAT}` must be an object.", param=_FORMAT)
            return json_part(enforceable({} if schema is True else schema, strict=True, param=_FORMAT))
        case "regex":
            part: Part = json.loads(LLMatcher.grammar_from_regex(output.regex))["grammars"][0]
            return part
        case "choice":
            if not output.choice.options:
                raise InvalidRequest(f"`{_FORMAT}` has no options to choose from.", param=_FORMAT)
            return {"lark_grammar": f"start: OPTION\nOPTION: {' | '.join(map(literal, output.choice.options))}"}
        case "grammar":
            try:
                return {"lark_grammar": to_lark(output.grammar.removeprefix("\ufeff").replace("\r\n", "\n"))}
            except GrammarFault as fault:
                raise _unenforceable(_FORMAT, str(fault)) from None
    return json_part({"type": "object"})


def _unwrapped(schema: Any) -> Any:
    """OpenAI's wrapper in a schema's place would constrain nothing."""
    while isinstance(schema, dict) and len(inner := schema.keys() - _LABELS) == 1 and inner <= _WRAPPED:
        schema = schema[inner.pop()]
    return schema


def _function(function: ToolFunction) -> Signature:
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    # Go writes null for what is empty, and PHP a list.
    schema |= {key: empty for key, empty in (("properties", {}), ("required", [])) if schema.get(key, 0) in (None, [])}
    named, required = schema.get("properties"), schema.get("required", [])
    # Few schemas bother to forbid further arguments, yet no function wants invented ones.
    plain = schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(named, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return Signature(function.name, enforceable(schema, strict=function.strict, param=function.param), function.strict)


def _loosened(function: Signature) -> Signature:
    return Signature(function.name, {"type": "object"}, exact=False)


def _unenforceable(param: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"`{param}` cannot be enforced: {fault:.400}", param=param)
