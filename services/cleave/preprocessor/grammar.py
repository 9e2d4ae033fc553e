"""Builds the llguidance grammar for all that follows a reply's reasoning, and makes sure that it compiles."""

import json
from functools import lru_cache
from itertools import islice
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from cleave.errors import InvalidRequest
from cleave.preprocessor.documents import read_json
from cleave.preprocessor.schemas import enforceable
from cleave.preprocessor.tools import ToolFunction, Tools
from cleave.preprocessor.trial import GrammarFault, to_lark, try_out
from cleave.text import forms
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import OutputFormat
from cleave.v1.job_pb2 import JobReasoning

MAX_GRAMMAR_CHARACTERS = 4 << 20
# Enough to indent, and no more: given free rein, a small model pads until max_tokens.
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
# The parts of a faulty grammar that are compiled one by one, to name the field at fault.
_MOST_SUSPECTS = 32
_FORMAT = "response_format"

Part = dict[str, Any]  # one entry of llguidance's list of grammars; the first refers to the others as @name


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {token: tokenizer.spelling(token) for token in tokenizer.special_ids}
        self._fault = lru_cache(maxsize=32)(lambda salt, grammar: self._compile(grammar))

    def build(self, output: OutputFormat, tools: Tools | None, answer_rule: str, salt: str) -> str:
        """Empty when the reply is free. Only requests of one `salt` share what is cached, which shows in timing."""
        parts: dict[str, Part] = {}  # by the request field that each comes from
        kind = output.WhichOneof("kind")
        if kind and (kind != "json_object" or output.json_object):
            if output.ByteSize() > MAX_GRAMMAR_CHARACTERS:
                raise _too_large(_FORMAT)
            parts[_FORMAT] = {**_answer(output), "name": "answer"}
        answers = bool(parts) and not (tools and tools.required)
        functions = tools.callable if tools else []
        if not (parts or (tools and tools.required) or any(function.strict for function in functions)):
            return ""
        for index, function in enumerate(functions):
            parts[function.param] = {**_arguments(function), "name": f"arguments{index}"}

        rules = self._call_rules(tools) if tools and functions else []
        options = ["calls"] if functions else []
        if answers:
            options.append(answer_rule)
        elif tools and not tools.required:
            options = ["prose"]
            rules += self._prose_rules(tools)
        lark = "\n".join([f"start: {' | '.join(options)}", r"GAP: /\n{1,2}/", *rules])
        frame = [] if options == ["@answer"] else [{"name": "reply", "lark_grammar": lark}]
        grammar = _serialized(*frame, *parts.values())
        whole = "tools" if functions else _FORMAT
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise _too_large(whole)
        # Alone, a format that nothing satisfies is found out at its first token; behind a marker it is not.
        if answers:
            self._check(salt, _FORMAT, _serialized(parts[_FORMAT]))
        if self._fault(salt, grammar):
            for param, part in islice(parts.items(), _MOST_SUSPECTS):
                self._check(salt, param, _serialized(part))
            self._check(salt, whole, grammar)
        return grammar

    def _check(self, salt: str, param: str, grammar: str) -> None:
        if fault := self._fault(salt, grammar):
            raise _unenforceable(param, fault)

    def _compile(self, grammar: str) -> str:
        """What is wrong with the grammar, if anything. A matcher compiles without the GIL, unlike a validation."""
        try:
            try_out(grammar, self._tokenizer.vocab_size, self._special)
        except GrammarFault as fault:
            return str(fault)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.grammar_tokenizer(), grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher.get_error().strip()

    def _marker(self, text: str) -> str:
        token_id = self._tokenizer.token_id(text)
        return f"<[{token_id}]>" if token_id in self._tokenizer.special_ids else _literal(text)

    def answer_rule(self, reasoning: JobReasoning | None, turn: str) -> str:
        """How a format's answer follows the prompt. `turn` is the opening of the reply that the prompt holds.

        Newlines are allowed only next to markers, where the parser drops them.
        """
        if reasoning is None or reasoning.parser != forms.ERNIE_X1:
            return "GAP? @answer" if reasoning is not None and reasoning.state == JobReasoning.OPEN else "@answer"
        # The closing marker is optional because a pattern like .* takes it in, and would then never be let go.
        closed = f'@answer ("\\n"? {self._marker(forms.RESPONSE_CLOSE)} "\\n"?)?'
        if forms.RESPONSE_OPEN in turn.rpartition(forms.THINK_CLOSE)[2] and reasoning.state != JobReasoning.OPEN:
            return closed
        return f'GAP? {self._marker(forms.RESPONSE_OPEN)} "\\n"? {closed}'

    def _call_rules(self, tools: Tools) -> list[str]:
        heads = (
            f'{{"{forms.NAME_KEY}": {json.dumps(function.name, ensure_ascii=False)}, "{forms.ARGUMENTS_KEY}":'
            for function in tools.callable
        )
        functions = " | ".join(f'{_literal(head)} " " @arguments{index}' for index, head in enumerate(heads))
        return [
            f"calls: (GAP? {self._marker(forms.CALL_OPEN)} call){'+' if tools.parallel else ''} GAP?",
            f'call: "\\n"? ({functions}) "}}" "\\n"? {self._marker(forms.CALL_CLOSE)}',
        ]

    def _prose_rules(self, tools: Tools) -> list[str]:
        """Any text, but what follows an opening marker is a call: strict tools hold when the model may choose."""
        special = self._tokenizer.special_texts
        openings = ["lead", *([f"TEXT {self._marker(forms.CALL_OPEN)}"] if forms.CALL_OPEN in special else [])]
        wrappers = [self._marker(text) for text in (forms.RESPONSE_OPEN, forms.RESPONSE_CLOSE) if text in special]
        skipped = f"(TEXT ({' | '.join(wrappers)}))* " if wrappers else ""
        called = f"({' | '.join(openings)}) call"
        return [
            f"prose: {skipped}" + (f"({called})* TEXT" if tools.parallel else f"({called} | TEXT)"),
            f"lead[lazy]: TEXT {_literal(forms.CALL_OPEN)}",
            "TEXT: /(?s:.*)/",
        ]


def _answer(output: OutputFormat) -> Part:
    match output.WhichOneof("kind"):
        case "json_schema":
            schema = read_json(output.json_schema, _FORMAT)
            if schema is not True and not isinstance(schema, dict):
                raise InvalidRequest(f"The JSON schema in `{_FORMAT}` must be an object.", param=_FORMAT)
            return _json(enforceable({} if schema is True else schema, strict=True, param=_FORMAT))
        case "regex":
            part: Part = json.loads(LLMatcher.grammar_from_regex(output.regex))["grammars"][0]
            return part
        case "choice":
            if not output.choice.options:
                raise InvalidRequest(f"`{_FORMAT}` has no options to choose from.", param=_FORMAT)
            return {"lark_grammar": f"start: OPTION\nOPTION: {' | '.join(map(_literal, output.choice.options))}"}
        case "grammar":
            try:
                return {"lark_grammar": to_lark(output.grammar.removeprefix("\ufeff").replace("\r\n", "\n"))}
            except GrammarFault as fault:
                raise _unenforceable(_FORMAT, str(fault)) from None
    return _json({"type": "object"})


def _arguments(function: ToolFunction) -> Part:
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    named, required = schema.get("properties"), schema.get("required", [])
    # Few schemas bother to forbid further arguments, yet no function wants invented ones.
    plain = schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(named, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return _json(enforceable(schema, strict=function.strict, param=function.param))


def _json(schema: dict[str, Any]) -> Part:
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE}}}


def _literal(text: str) -> str:
    """Lark writes a string as JSON does, but takes no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _serialized(*parts: Part) -> str:
    return json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))


def _too_large(param: str) -> InvalidRequest:
    return InvalidRequest(f"`{param}` makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters.", param=param)


def _unenforceable(param: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"`{param}` cannot be enforced: {fault:.400}", param=param)
