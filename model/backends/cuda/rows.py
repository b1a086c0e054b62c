"""The kernels that give one program to each row: the embedding and the layer norm."""

import triton.language as tl

from model.backends.cuda.launch import await_inputs, jit


@jit
def embed(
    x: tl.tensor,  # out: fp32 [rows, WIDTH]
    tokens: tl.tensor,  # [rows]
    positions: tl.tensor,  # [rows]
    slots: tl.tensor,  # [rows]
    last_drawn: tl.tensor,  # [all slots]
    row_count: tl.tensor,  # [1]
    wte: tl.tensor,  # fp16 [vocabulary, WIDTH]
    wpe: tl.tensor,  # fp16 [context, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,  # the power of two that covers WIDTH
) -> None:
    """A step's first kernel. It is launched without PDL, so all that came before the step has finished."""
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if row < tl.load(row_count):
        token = tl.load(tokens + row)
        token = tl.where(token < 0, tl.load(last_drawn + tl.load(slots + row)), token)  # LAST_DRAWN is negative
        word = tl.load(wte + token * WIDTH + column, inside)
        place = tl.load(wpe + tl.load(positions + row) * WIDTH + column, inside)
        tl.store(x + row * WIDTH + column, word.to(tl.float32) + place.to(tl.float32), inside)


@jit
def norm(
    out: tl.tensor,  # fp16 [rows, WIDTH]
    x: tl.tensor,  # fp32 [rows, WIDTH]
    gains: tl.tensor,  # fp32 [WIDTH]
    biases: tl.tensor,  # fp32 [WIDTH]
    row_count: tl.tensor,  # [1]
    picks: tl.tensor,  # the row of x that each row of out comes from, or None for the same row
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(gains + column, inside)
    bias = tl.load(biases + column, inside)
    count = tl.load(row_count)
    source = row if picks is None else tl.load(picks + row)
    await_inputs(PDL)
    if row < count:
        values = tl.load(x + source * WIDTH + column, inside, other=0.0)
        centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
        variance = tl.sum(centred * centred) / WIDTH
        tl.store(out + row * WIDTH + column, centred * tl.rsqrt(variance + EPS) * gain + bias, inside)
