"""A prefill and a decode engine with no sockets between them, and traffic to disturb them with."""

from queue import SimpleQueue

from hypothesis import strategies as st

from cleave.engine.fetches import Fetches
from cleave.engine.prompt import PromptSequence, WholePromptSequence
from cleave.engine.streams import DecodeStreams
from cleave.errors import PeerLost
from cleave.kv.sources.base import Fetched
from cleave.kv.sources.prefill import PrefillSource
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Prefilled
from tests.engine.jobs import Results, generate, make_job, make_start, tokens

REPEATING = {"logit_bias": {50: 30, 60: 27}}  # so that draft tokens are proposed, and now and then are wrong
PREFILL = Peer(id="prefill")


class Pair:
    """Two engines, with the moment and the outcome of each KV transfer left to the test."""

    def __init__(self, prefill, decode, **flags):
        self.prefill, self.decode = prefill.engine, decode.engine
        settings = Settings(**flags)
        self.sources = [PrefillSource(settings, None, None, "")]  # only for its offers
        self.ended = SimpleQueue()
        self.streams = DecodeStreams(settings, self.decode, Fetches(settings, self.decode, self), lambda: None)
        self.fetches, self.aborted, self.results = [], set(), Results()

    def begin(self, fetch):
        self.fetches.append(fetch)

    def abort(self, fetch):
        self.aborted.add(fetch)

    def deliver(self, index=0):
        fetch = self.fetches.pop(index)
        missing, pinned = fetch.missing, fetch.pinned
        given = missing.job, list(missing.token_ids)
        prompt = WholePromptSequence(*given) if missing.whole else PromptSequence(*given, scored=missing.scored)
        self.prefill.add(prompt)
        while self.prefill.admit() or self.prefill.step().busy:
            pass
        self.write(pinned, self.prefill.memory.own[prompt.blocks[pinned.first_block :][: len(pinned.blocks)].tolist()])
        self.prefill.remove(prompt)
        prefilled = Prefilled(computed_tokens=prompt.work, scores=prompt.scores, last_state=prompt.state)
        self.end(fetch, Fetched(len(pinned.blocks), prefilled))

    def fail(self, index=0):
        fetch = self.fetches.pop(index)
        self.write(fetch.pinned, 0x3F)
        self.end(fetch, PeerLost("lost", member="prefill"))

    def end(self, fetch, result):
        fetch.asked, fetch.result = [offer.source for offer in fetch.offers], result
        self.ended.put(fetch)

    def write(self, pinned, values):
        """After the steps that were queued when the blocks were pinned, and without waiting for others."""
        if pinned.vacated is not None:
            pinned.vacated.wait()
        self.decode.memory.own[pinned.blocks] = values

    def step(self):
        moved = self.streams.step()
        self.results.take(self.streams.take_outputs().get(0, []))
        return moved

    def run(self):
        """Until nothing moves without a KV transfer."""
        while self.step():
            pass

    def finish(self):
        self.run()
        while self.fetches:
            self.deliver()
            self.run()
        assert len(self.streams) == 0 and self.decode.load().blocks_held == 0


_SAMPLINGS = [{}, REPEATING, {"stop_token_ids": range(100, 160), "frequency_penalty": 1}]
_starts = st.tuples(
    *(st.integers(*ends) for ends in [(0, 1), (1, 50), (0, 30), (1, 4), (-1, 0)]), st.sampled_from(_SAMPLINGS)
)
_events = _starts | st.sampled_from(["deliver", "deliver", "fail", "cancel"]) | st.integers(1, 25)
TRAFFIC = st.lists(_events, min_size=8, max_size=25)


def check_undisturbed(pair, plain, events):
    """Whatever was not cancelled or lost gives the tokens that `plain` gives for it alone."""
    expected, cancelled = {}, set()
    for event in events:
        if isinstance(event, tuple):
            topic, length, max_tokens, n, priority, sampling = event
            scored = 1 if length % 3 == 0 else None
            prompt = tokens(50, topic)[:length]
            job = make_job(prompt, max_tokens, prompt_logprobs=scored, priority=priority, sampling=sampling)
            start = make_start(job, len(expected), indices=range(n), prefill=PREFILL)
            expected |= generate(plain, start)
            pair.streams.start(0, start, {})
        elif isinstance(event, int):
            for _ in range(event):
                pair.step()
        elif event == "cancel":
            cancelled.add(len(expected) // 2)
            pair.streams.cancel(0, len(expected) // 2)
        elif pair.fetches:
            (pair.deliver if event == "deliver" else pair.fail)(len(pair.fetches) // 2)
    pair.finish()
    for stream, undisturbed in expected.items():
        result = pair.results[stream]
        assert result.scores == undisturbed.scores[: len(result.scores)]
        assert result == undisturbed or stream in cancelled or result.failure.member == "prefill"
