"""The baseline that a transformer has to beat: the next token depends on the last one alone."""

from torch import Tensor, nn

from model.networks.config import Config
from model.networks.language_model import LanguageModel
from model.networks.ops import Ops, look_up


class Bigram(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = 1
        self.token_embedding_table = nn.Embedding(config.vocab_size, config.vocab_size)  # row i: the logits after i
        nn.init.normal_(self.token_embedding_table.weight, std=0.02)

    @staticmethod
    def config_for(vocab_size: int) -> Config:
        """The context only bounds a request to the server: `forward` takes any length."""
        return Config(vocab_size=vocab_size, context=1024, width=1, layers=0, heads=1)

    def forward(self, ids: Tensor, ops: Ops | None = None) -> Tensor:
        """Token ids [B, T] to fp32 logits [B, T, V]. A table look-up has no use for `ops`."""
        return look_up(self.token_embedding_table, ids).float()
