"""What the kernels need to know about the device."""

from dataclasses import dataclass

import torch
import triton

from model.backends.cuda.interpreter import fix_order_of_sums
from model.errors import UserError


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]

    @property
    def pdl(self) -> bool:
        """Whether a kernel can start before the previous one has ended: see `await_inputs`."""
        return self.capability >= (9, 0)


INTERPRETER = Card("the interpreter", (0, 0))


def identify_card(device: torch.device) -> Card:
    """Raises UserError for a device that the kernels do not cover."""
    if triton.knobs.runtime.interpret:
        if device.type != "cpu":
            raise UserError("TRITON_INTERPRET is set, so the Triton kernels cannot run on a card: unset it.")
        fix_order_of_sums()
        return INTERPRETER
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        raise UserError("The Triton kernels need an NVIDIA card and a CUDA build of PyTorch.")
    name = torch.cuda.get_device_name(device)
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise UserError(f"The Triton kernels need a card of sm_80 or later, and the {name} is sm_{major}{minor}.")
    return Card(name, (major, minor))
