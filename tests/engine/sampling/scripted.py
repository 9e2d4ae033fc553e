"""Drives the sampler with logits that a test writes, in place of a model's."""

import threading

import numpy as np

from cleave.engine.sampling.sampler import Sampler
from cleave.reasoning.plan import make_plan
from cleave.settings import Settings
from cleave.text.tokenizer import Tokenizer
from cleave.text.tokenizer_json import JsonVocabulary
from cleave.v1.job_pb2 import Choice, Job
from tests.tokenizers import SPECIAL, write_byte_level

END = 4
DEFAULTS = {"max_tokens": 64, "temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "seed": 0}


def small_tokenizer(folder, *added):
    size = write_byte_level(folder, added=added)
    return Tokenizer(JsonVocabulary(folder / "tokenizer.json", [], list(SPECIAL)), size, {}, [END])


class Sampling:
    """A choice's state, joined to a back end."""

    def __init__(self, state, choose):
        self.state, self.choose = state, choose

    def sample(self, logits):
        return self.state.accept(self.choose(logits, self.state.rules(len(logits))))


class Rig:
    def __init__(self, tokenizer, choose, **settings):
        self.tokenizer, self.choose = tokenizer, choose
        self.sampler = Sampler(Settings(**settings), tokenizer, self._wake)
        self.compiled = threading.Condition()

    def with_settings(self, **settings):
        return Rig(self.tokenizer, self.choose, **settings)

    def _wake(self):
        with self.compiled:
            self.compiled.notify_all()

    def open(self, *, index=0, replay=(), prompt=(10,), **fields):
        """Fields of Sampling and of Job may be mixed."""
        of_job = {name: fields.pop(name) for name in list(fields) if name in Job.DESCRIPTOR.fields_by_name}
        job = Job(token_ids=prompt, end_token_ids=[END], sampling=DEFAULTS | fields, **of_job)
        state = self.sampler.open(job, make_plan(job, self.tokenizer), Choice(index=index, token_ids=replay))
        with self.compiled:
            assert self.compiled.wait_for(lambda: state.ready, timeout=60)
        return Sampling(state, self.choose)

    def run(self, model, **fields):
        """Samples to the end. `model` gives the logits for the ids generated so far."""
        state, ids, steps = self.open(**fields), list(fields.get("replay", ())), []
        while not (steps and steps[-1].finish_reason):
            steps.append(state.sample(model(ids)))
            ids.append(steps[-1].token_id)
        return steps

    def ids(self, model, **fields):
        return [step.token_id for step in self.run(model, **fields)]

    def text(self, model, **fields):
        return self.tokenizer.decode(self.ids(model, **fields))

    def row(self, values):
        logits = np.zeros(self.tokenizer.vocab_size, np.float32)
        logits[list(values)] = list(values.values())
        return logits

    def always(self, values):
        return lambda ids: self.row(values)

    def saying(self, *script):
        """A model that wants the script's nth piece, a token or its text, at position n; and then to end."""
        wanted = [piece if isinstance(piece, int) else self.token(piece) for piece in script]
        return lambda ids: self.row({wanted[len(ids)] if len(ids) < len(wanted) else END: 9})

    def babbling(self, bias=None):
        """A model whose logits are random, but a function of what came before."""

        def model(ids):
            noise = np.random.default_rng([len(ids), *ids]).standard_normal(self.tokenizer.vocab_size, np.float32)
            return noise + self.row(bias or {})

        return model

    def token(self, text):
        return self.tokenizer.token_bytes.index(text.encode())
