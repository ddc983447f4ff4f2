"""One way to solve each of the chapter's exercises."""

import torch
import torch.nn.functional as F


def roofline(tokens, d_in, d_out, flop_rate, byte_rate):
    flops = 2 * tokens * d_in * d_out
    moved = 4 * (tokens * d_in + d_in * d_out + tokens * d_out)
    return max(flops / flop_rate, moved / byte_rate)


def attention(queries, keys, values):
    contexts = []
    for start in range(0, len(queries), 64):
        end = start + 64  # no query of this group sees a key from here on
        scores = queries[start:end] @ keys[:end].T / keys.shape[1] ** 0.5
        future_mask = torch.ones_like(scores, dtype=torch.bool).triu(start + 1)
        contexts.append(scores.masked_fill(future_mask, -torch.inf).softmax(-1) @ values[:end])
    return torch.cat(contexts)


def shorten(x, limit):
    return x * (limit / x.norm()).clamp(max=1)


def accumulate(model, inputs, targets, micro_batch_size):
    for x, y in zip(inputs.split(micro_batch_size), targets.split(micro_batch_size), strict=True):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        (loss * len(x) / len(inputs)).backward()  # a short last micro-batch must weigh less
