"""A network, its optimizer, and the step that moves them."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from model.checkpoints.assemble import skeleton
from model.data.dataset import InputsAndTargets
from model.errors import UserError
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT
from model.training.corpus import NOT_LEARNED, Corpus
from model.training.example_corpus import ExampleCorpus
from model.training.recipe import Precision
from model.training.state import State

BETAS = (0.9, 0.95)
DIVERGED = 3  # times the loss of the first step, or of guessing if that is higher


def compute_dtype(precision: Precision, device: str) -> torch.dtype:
    if precision == "auto" and device == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


class Trainer:
    """A new run and a resumed one both begin from a `State`, so they cannot differ."""

    def __init__(self, state: State, corpus: Corpus | ExampleCorpus, device: str) -> None:
        self.record = state.record
        self.recipe = state.record.recipe
        self.corpus = corpus
        dtype = compute_dtype(self.recipe.precision, device)
        self.network = _network_of(state, device).compute_with(dtype)
        self.parameters = dict(self.network.named_parameters())
        groups = [
            {"params": [p for p in self.parameters.values() if p.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((2, self.recipe.weight_decay), (1, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        for key, tensor in state.optimizer.items():
            name, moment = key.split("/")
            self.optimizer.state[self.parameters[name]][moment] = tensor.to(device, copy=True)
        self.scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
        if self.record.scaler:
            self.scaler.load_state_dict(self.record.scaler)

    def step(self) -> float:
        """Updates the weights once, and returns the loss from before."""
        loss = self._loss(self._next_batch())
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(self.record.step + 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.record.losses.append(value := loss.item())
        if not math.isfinite(value):
            raise self._divergence(value)
        return value

    def validate(self) -> float:
        """Records and returns the mean loss a token on the held-out text."""
        total = 0.0
        count = 0
        for inputs, targets in self.corpus.validation_batches():
            learned = int((targets != NOT_LEARNED).sum())
            total += learned * self._measure((inputs, targets))
            count += learned
        loss = total / count
        if not math.isfinite(loss):
            raise self._divergence(loss)
        self.record.validation_losses[self.record.step] = loss
        return loss

    def state(self) -> State:
        """What to save. It shares the live tensors, and is refused if the run has diverged."""
        finite = all(parameter.isfinite().all() for parameter in self.parameters.values())
        loss = self._measure(self._next_batch()) if finite else math.nan
        if not loss <= DIVERGED * max([math.log(self.record.config.vocab_size), *self.record.losses[:1]]):
            raise self._divergence(loss)
        self.record.scaler = self.scaler.state_dict()
        optimizer = {
            f"{name}/{moment}": tensor
            for name, parameter in self.parameters.items()
            for moment, tensor in self.optimizer.state[parameter].items()
        }
        return State(self.record, {name: p.detach() for name, p in self.parameters.items()}, optimizer)

    def _next_batch(self) -> InputsAndTargets:
        """The batch and its dropout depend on the seed and the step alone, so no generator has to be saved."""
        random = np.random.default_rng([self.recipe.seed, self.record.step])
        torch.manual_seed(int(random.integers(2**63)))
        return self.corpus.training_batch(random, self.record.step)

    def _loss(self, batch: InputsAndTargets) -> Tensor:
        inputs, targets = (tensor.to(self.network.device) for tensor in batch)
        return nn.functional.cross_entropy(self.network(inputs).flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def _measure(self, batch: InputsAndTargets) -> float:
        self.network.eval()
        loss = self._loss(batch).item()
        self.network.train()
        return loss

    def _divergence(self, loss: float) -> UserError:
        return UserError(
            f"Training diverged by step {self.record.step} (loss {loss:.3g}), so these weights were not saved: "
            f"start again with a --learning-rate below {self.recipe.learning_rate:g}."
        )


def _network_of(state: State, device: str) -> GPT | Bigram:
    """The weights are copied: a checkpoint's may be transposed views of a mapped file, which fused AdamW misreads."""
    config = state.record.config
    network = skeleton(Bigram, config) if state.record.bigram else skeleton(GPT, config)
    own = {
        id(parameter): nn.Parameter(state.weights[name].to(device, memory_format=torch.contiguous_format, copy=True))
        for name, parameter in network.named_parameters()
    }
    named = network.named_parameters(remove_duplicate=False)  # a tied head stays one parameter under two names
    network.load_state_dict({name: own[id(parameter)] for name, parameter in named}, assign=True)
    return network
