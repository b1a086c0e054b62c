"""The matrix product, with whatever follows it done before the result leaves the registers."""

import triton.language as tl

from model.backends.cuda.launch import await_inputs, jit


@jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 sqrt(2 / pi).
        x = x * tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
    elif KIND == "gelu_erf":
        x = 0.5 * x * (1 + tl.erf(0.7071067812 * x))
    else:
        tl.static_assert(KIND == "relu")
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return x


@jit
def linear(
    out: tl.tensor,  # [rows, N]; for "qkv" the queries alone, [rows, K]
    inputs: tl.tensor,  # fp16 [rows, K]
    weights: tl.tensor,  # fp16 [N, K]
    biases: tl.tensor,  # fp32 [N]
    row_count: tl.tensor,  # [1]
    cache: tl.tensor,  # for "qkv", fp16 [entries, 2K]: each token's keys, then its values; otherwise None
    entries: tl.tensor,  # [rows]: each row's entry in the cache
    N: tl.constexpr,
    K: tl.constexpr,
    THEN: tl.constexpr,  # "store", "add" (to what out holds), "qkv", or the name of an activation
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program computes one [BLOCK_M, BLOCK_N] block of inputs @ weights.T + biases.

    K is summed in order into one fp32 accumulator, so that neither the tiling nor the other rows change a result.
    """
    first_row = tl.program_id(0) * BLOCK_M
    first_column = tl.program_id(1) * BLOCK_N
    m = first_row + tl.arange(0, BLOCK_M)
    n = first_column + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    count = tl.load(row_count)
    in_m = m < count
    in_n = (n < N) | (N % BLOCK_N == 0)
    bias = tl.load(biases + n, in_n)
    if THEN == "qkv":
        entry = tl.load(entries + m, in_m, other=0).to(tl.int64)  # a layer's cache can pass 2**31 numbers
    await_inputs(PDL)
    if first_row >= count:
        return

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        in_k = (start + k < K) | (K % BLOCK_K == 0)
        left = tl.load(inputs + m[:, None] * K + start + k[None, :], in_m[:, None] & in_k[None, :], other=0.0)
        right = tl.load(weights + n[None, :] * K + start + k[:, None], in_k[:, None] & in_n[None, :], other=0.0)
        total = tl.dot(left, right, total)
    total += bias[None, :]

    inside = in_m[:, None] & in_n[None, :]
    if THEN == "qkv":
        # The first K columns are queries. A block holds both kinds only if BLOCK_N does not divide K.
        if first_column < K:
            is_query = (n < K) | (K % BLOCK_N == 0)
            tl.store(out + m[:, None] * K + n[None, :], total, inside & is_query[None, :])
        if first_column + BLOCK_N > K:
            is_cached = (n >= K) | (K % BLOCK_N == 0)
            # Attention hides a later row's value behind a weight of zero, which would not hide NaN. The weights bound
            # the values (see `rebalance`), so NaN comes only from the row's inputs, and then its keys carry it on.
            cached = tl.where((n[None, :] < 2 * K) | (total == total), total, 0.0)
            tl.store(cache + entry[:, None] * (2 * K) + (n[None, :] - K), cached, inside & is_cached[None, :])
    else:
        block = out + m[:, None] * N + n[None, :]
        if THEN == "add":
            total += tl.load(block, inside)
        elif THEN != "store":
            total = activate(total, THEN)
        tl.store(block, total, inside)
