"""An engine that a test drives step by step, with everything that it has put out."""

from collections import defaultdict

from model import SamplingParams
from model.engine.engine import Engine
from model.engine.grammars import grammar_of
from model.engine.model_info import ModelInfo
from model.engine.request import Prompt, Request
from model.engine.scheduler import Scheduler


class Rig:
    def __init__(self, backend, capacity, context, end_ids, idle_pages=None, max_queue=100, vocabulary=None):
        model = ModelInfo(
            name="test",
            hub_id=None,
            context=context,
            vocab_size=capacity.vocab_size,
            vocabulary=vocabulary,
            end_ids=end_ids,
            sampling_defaults={},
            device=backend.device.type,
            backend=backend.description,
            max_batch=capacity.slots,
        )
        self.backend = backend
        self.scheduler = Scheduler(capacity, context, capacity.pages if idle_pages is None else idle_pages)
        self.engine = Engine(model, backend, self.scheduler)
        self.max_queue = max_queue
        self.tokens = defaultdict(list)
        self.logprobs = defaultdict(list)
        self.prompt_logprobs = defaultdict(list)
        self.endings = {}
        self.refused = []
        self.clients = []  # by sequence id

    def submit(self, prompt, seed=0, **options):
        """Returns the sequences' ids. Each request has one of two clients."""
        params = SamplingParams(seed=seed, **options)
        first = len(self.clients)
        self.clients += [first % 2] * params.n
        request = Request(id=first, prompts=[Prompt(prompt)], params=params, tenant=params.cache_salt.encode())
        if params.regex:
            request.grammar = grammar_of(params, "regex")
        self.engine.submit(first % 2, request, self.max_queue)
        return range(first, len(self.clients))

    def cancel(self, id):
        self.engine.cancel(self.clients[id], [id])

    def step(self):
        for client, output in self.engine.step().items():
            for id, token in zip(output.ids, output.tokens, strict=True):
                assert id not in self.endings
                assert self.clients[id] == client
                self.tokens[id].append(token)
            for id, entry in output.logprobs:
                self.logprobs[id].append(entry.logprob)
            for id, entry in output.prompt_logprobs:
                self.prompt_logprobs[id].append(entry.logprob)
            for id, ending in output.endings:
                assert id not in self.endings
                self.endings[id] = ending
            assert not output.errors
            self.refused += output.refused
        pages = self.scheduler.pages
        held = [page for sequence in self.scheduler.slots.running.values() for page in sequence.pages]
        assert sorted([*pages.free, *pages.idle, *set(held)]) == list(range(pages.count))
        assert pages.holders == [held.count(page) for page in range(pages.count)]

    def steps_until_ended(self, id):
        for steps in range(10_000):
            if id in self.endings:
                return steps
            self.step()
        raise AssertionError("the sequence never ended")

    def finish(self):
        for _ in range(10_000):
            if not self.engine.busy:
                return
            self.step()
        raise AssertionError("the engine never came to rest")
