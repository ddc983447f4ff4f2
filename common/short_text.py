"""Three ways to learn more from a short text, which a run reads several times.

All three change only the values of the weights, so the finished model is still a stock one. What
they must remember is kept in the optimizer's state, and so goes into every checkpoint.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from .config import RunConfig
from .model import GPTModel
from .support.shards import shard_like, whole
from .text.tokenizer import Tokenizer

GROUP_RATE = 0.1  # the step of a group of tokens, as a share of the learning rate
GROUP_BETA = 0.95  # like AdamW's beta2
AVERAGED_SHARE = 0.1  # the weights' average reaches back over about this much of the steps so far


class ShortTextTricks:
    def __init__(self, model: GPTModel, optimizer: Optimizer, tokenizer: Tokenizer) -> None:
        self.model, self.optimizer, self.tokenizer = model, optimizer, tokenizer
        self.spelling: SharedSpelling | None = None

    @torch.no_grad()
    def after_step(self, step: int, cfg: RunConfig) -> None:
        embedding = self.model.tok_emb.weight
        if cfg.share_spelling and self.optimizer.state.get(embedding):  # a frozen one has no state
            self.spelling = self.spelling or SharedSpelling(self.tokenizer, embedding.device)
            self.spelling.step(embedding, self.optimizer, step)
        if cfg.average_weights:
            average_weights(self.optimizer, step, is_last=step == cfg.steps)
        if cfg.soften < 1 and step == cfg.steps:
            # A model that has reread its text is too sure of itself on any other text. Shrinking
            # the last norm's output shrinks all the logits, as a higher temperature would.
            for parameter in self.model.final_norm.parameters():
                if parameter.requires_grad:
                    parameter.mul_(cfg.soften)


def average_weights(optimizer: Optimizer, step: int, is_last: bool) -> None:
    """Each step's weights carry some noise from the latest batches. An average over many steps has
    less of it, so the average takes the weights' place at the end."""
    share_of_newest = min(1 / (AVERAGED_SHARE * step), 1.0)
    for weight, state in optimizer.state.items():
        if "average" not in state:
            state["average"] = weight.clone()
        state["average"].lerp_(weight, share_of_newest)
        if is_last:
            weight.copy_(state["average"])


def groups_of(spelling: bytes) -> tuple:
    """What a token may have in common with others: its word, its kind, its start and its end."""
    kind = spelling.startswith(b" "), spelling.strip()[:1].isupper()
    return spelling.strip().lower(), kind, spelling[:1], spelling[:2], spelling[-1:], spelling[-2:]


class SharedSpelling:
    """To a model, " king", " King" and "king" are three unrelated rows of the embedding, and a
    short text has few examples of each. So we group the tokens by their spelling. After AdamW's
    own step, each group takes a step too, in the direction that its members have in common."""

    def __init__(self, tokenizer: Tokenizer, device: torch.device) -> None:
        group_ids: dict = {}
        rows = [
            [
                group_ids.setdefault(group, len(group_ids))
                for group in enumerate(groups_of(spelling))
            ]
            for spelling in map(tokenizer.token_bytes, range(tokenizer.vocab_size))
        ]
        groups = torch.tensor(rows)  # (vocab_size, 6): the ids of each token's groups
        members = groups.flatten().argsort(stable=True) // groups.shape[1]  # token ids, by group
        sizes = groups.flatten().bincount()
        self.groups, self.members = groups.to(device), members.to(device)
        self.offsets = (sizes.cumsum(0) - sizes).to(device)  # where each group's members begin

    def step(self, embedding: Tensor, optimizer: Optimizer, step: int) -> None:
        state, lr = optimizer.state[embedding], optimizer.param_groups[0]["lr"]
        # AdamW keeps a running average of each token's gradient. Add those up for each group, and
        # then divide the sum by its usual size, as AdamW does.
        momentum = F.embedding_bag(self.members, whole(state["exp_avg"]), self.offsets, mode="sum")
        if "group_squares" not in state:
            state["group_squares"] = torch.zeros_like(momentum)  # (groups, emb_dim)
        state["group_squares"].lerp_(momentum.square(), max(1 - GROUP_BETA, 1 / step))
        group_steps = momentum / (state["group_squares"].sqrt() + 1e-8)
        update = F.embedding_bag(self.groups, group_steps, mode="sum")  # (vocab_size, emb_dim)
        # The embedding may have rows of padding, and under 03 each rank has only some of its rows.
        update = F.pad(update, (0, 0, 0, len(embedding) - len(update)))
        embedding.sub_(shard_like(update, embedding), alpha=lr * GROUP_RATE)
