"""Long reports and replays are made in steps, between which other requests go on."""

from cleave.postprocessor.backlog import Backlog
from cleave.postprocessor.stream import ReplyStream
from cleave.v1.decode_pb2 import Output, Scores
from cleave.v1.job_pb2 import Choice, Job


class Reader:
    def __init__(self, model, request_id, taken, job, choice):
        self.request_id, self.taken = request_id, taken
        self.reply = ReplyStream(model.postprocessor.rules(job), choice)

    def take(self, output):
        self.taken.append((self.request_id, self.reply.feed(output)))

    def crash(self, error):
        self.taken.append((self.request_id, error))


def scored(length):
    job = Job(token_ids=[7] * length, prompt_text="text", reporting={"prompt_logprobs": 0, "echo": True})
    return job, Output(token_ids=[9], prompt={"scores": [Scores(logprob=-1)] * (length - 1), "cached_tokens": 1})


def test_short_work_overtakes_long_work_and_each_choice_keeps_its_order(model):
    backlog, taken, (long_job, long), (short_job, short) = Backlog(), [], scored(5000), scored(300)
    reporting = Reader(model, "report", taken, long_job, Choice())
    backlog.add(reporting, long)
    backlog.add(reporting, Output(token_ids=[10]))
    backlog.add(Reader(model, "replay", taken, Job(), Choice(token_ids=[7] * 2000)), Output(token_ids=[11]))
    backlog.add(gone := Reader(model, "gone", taken, short_job, Choice()), short)
    backlog.add(Reader(model, "short", taken, short_job, Choice()), short)
    backlog.add(Reader(model, "plain", taken, Job(), Choice()), Output(token_ids=[12]))
    backlog.drop(gone)
    while backlog:
        backlog.work(1)
    assert [(name, delta.token_ids, len(delta.prompt.logprobs)) for name, delta in taken] == [
        ("plain", [12], 0),
        ("short", [9], 300),
        ("replay", [11], 0),
        ("report", [9], 5000),
        ("report", [10], 0),
    ]


def test_a_report_that_cannot_be_made_fails_its_own_choice(model):
    backlog, taken = Backlog(), []
    backlog.add(Reader(model, "bad", taken, scored(5)[0], Choice()), scored(3)[1])
    while backlog:
        backlog.work(1)
    assert [type(error) for _, error in taken] == [ValueError]


def test_only_choice_0_reports_the_prompt(model):
    job, output = scored(5)
    report = model.open(job, Choice(index=1)).feed(output).prompt
    assert [field.name for field, _ in report.ListFields()] == ["cached_tokens"]
