"""Linear attention in its parallel, chunked and recurrent forms, which are equal.

Tokens are numbered as they enter the state. `keys` are their features [..., tokens, features], `values` end in a 1 that
sums the weights, and a state is [..., slots, features, values]. `queries` are features [..., group, queries, features],
and `levels` what each of them multiplies a level by. `seen` is how many tokens each query sees.
"""

import torch
from torch import Tensor

_CHUNK = 128


class Plain:
    """All tokens count alike, in one slot."""

    def slots(self, count: int) -> int:
        return 1

    def _newest(self, count: int, like: Tensor) -> Tensor:
        """Return, for each slot, the number of a token whose weight all the slot's tokens share."""
        return torch.tensor([count - 1], device=like.device)

    def _weights(self, seen: Tensor, numbers: Tensor, levels: Tensor) -> Tensor:
        """Return each query's weight for the tokens with these numbers. It broadcasts to [..., group, queries, n]."""
        return (numbers < seen[:, None]).to(levels.dtype)

    def parallel(
        self, queries: Tensor, levels: Tensor, seen: Tensor, keys: Tensor, values: Tensor, first: int = 0
    ) -> Tensor:
        """Return each query's sums over these tokens, whose numbers begin at `first`."""
        numbers = torch.arange(first, first + keys.shape[-2], device=keys.device)
        return (queries @ keys.unsqueeze(-3).mT * self._weights(seen, numbers, levels)) @ values.unsqueeze(-3)

    def chunked(
        self, state: Tensor, count: int, queries: Tensor, levels: Tensor, seen: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Return each query's sums over a state of `count` tokens and the `keys` after them. `seen` must not fall."""
        sums, first, ends = [], count, seen.tolist()
        for begin in range(0, len(ends), _CHUNK):
            chunk = slice(begin, begin + _CHUNK)
            chunk_queries, chunk_levels, chunk_seen = queries[..., chunk, :], levels[..., chunk, :], seen[chunk]
            new, newest = slice(count - first, ends[chunk][-1] - first), self._newest(count, keys)
            tokens = keys[..., new, :], values[..., new, :]
            by_slot = torch.einsum("...gqf,...sfv->...gqsv", chunk_queries, state[..., : len(newest), :, :])
            earlier = (by_slot * self._weights(chunk_seen, newest, chunk_levels).unsqueeze(-1)).sum(-2)
            sums.append(earlier + self.parallel(chunk_queries, chunk_levels, chunk_seen, tokens[0], tokens[1], count))
            state, count = self.add(state, count, *tokens), ends[chunk][-1]
        return torch.cat(sums, dim=-2)

    def add(self, state: Tensor, count: int, keys: Tensor, values: Tensor) -> Tensor:
        """Return the state of `count` tokens with these tokens added."""
        return state + (keys.mT @ values).unsqueeze(-3)

    def step(self, state: Tensor, count: int, key: Tensor, value: Tensor) -> Tensor:
        """As `add`, for one token [..., 1, channels]. With `read`, it is the recurrent form."""
        return state + (key.mT * value).unsqueeze(-3)

    def read(self, state: Tensor, queries: Tensor, levels: Tensor) -> Tensor:
        """Return the sums of queries that see exactly the state's tokens."""
        return queries @ state


class Retention(Plain):
    """A token's weight decays by a factor with each later one, as in RetNet."""

    def __init__(self, log_decay: Tensor) -> None:
        """`log_decay` is below 0, with a number for each head."""
        self._log_decay = log_decay[..., None, None]

    def _weights(self, seen: Tensor, numbers: Tensor, levels: Tensor) -> Tensor:
        ages = seen[:, None] - 1 - numbers
        return (_decayed(self._log_decay * ages.clamp(min=0)) * (ages >= 0)).unsqueeze(-3)

    def add(self, state: Tensor, count: int, keys: Tensor, values: Tensor) -> Tensor:
        ages = torch.arange(keys.shape[-2] - 1, -1, -1, device=keys.device)[:, None]
        faded = state * _decayed(self._log_decay * len(ages)).unsqueeze(-3)
        return super().add(faded, count, keys * _decayed(self._log_decay * ages), values)

    def step(self, state: Tensor, count: int, key: Tensor, value: Tensor) -> Tensor:
        return super().step(state * self._log_decay.exp().unsqueeze(-3), count, key, value)


class LogLinear(Plain):
    """A slot for each level of a Fenwick tree, which a query weighs, as in Log-Linear Attention.

    Levels past those that the query has weights for share its last one.
    """

    def slots(self, count: int) -> int:
        return max(count - 1, 0).bit_length() + 1

    def _newest(self, count: int, like: Tensor) -> Tensor:
        last = max(count - 1, 0)
        # Level n holds the tokens that first differ from the last in bit n - 1. An empty slot is all zeros.
        older = (last >> level << level for level in range(1, self.slots(count)))
        return torch.tensor([last, *older], device=like.device)

    def _weights(self, seen: Tensor, numbers: Tensor, levels: Tensor) -> Tensor:
        chosen = level_of(seen[:, None] - 1, numbers).clamp(max=levels.shape[-1] - 1)
        return levels.gather(-1, chosen.expand(*levels.shape[:-1], -1)) * (numbers < seen[:, None])

    def add(self, state: Tensor, count: int, keys: Tensor, values: Tensor) -> Tensor:
        if not (added := keys.shape[-2]):
            return state
        last, newest = count + added - 1, self._newest(count, keys)
        moved = state.new_zeros(*state.shape[:-3], max(self.slots(last + 1), state.shape[-3]), *state.shape[-2:])
        moved.index_add_(-3, level_of(last, newest), state[..., : len(newest), :, :])
        end = added
        while end:  # each level takes a run of the new tokens
            level = (last ^ (count + end - 1)).bit_length()
            begin = max((last >> level << level) - count, 0)
            moved[..., level, :, :] += keys[..., begin:end, :].mT @ values[..., begin:end, :]
            end = begin
        return moved

    def step(self, state: Tensor, count: int, key: Tensor, value: Tensor) -> Tensor:
        merged = (count & -count).bit_length()
        state = torch.nn.functional.pad(state, (0, 0, 0, 0, 0, max(merged + 1 - state.shape[-3], 0)))
        if count:
            state[..., merged, :, :] = state[..., :merged, :, :].sum(-3)
            state[..., :merged, :, :] = 0
        state[..., 0, :, :] = key.mT * value
        return state

    def read(self, state: Tensor, queries: Tensor, levels: Tensor) -> Tensor:
        chosen = torch.arange(state.shape[-3], device=state.device).clamp(max=levels.shape[-1] - 1)
        weighted = levels[..., chosen, None] * queries.unsqueeze(-2)
        return weighted.flatten(-2) @ state.flatten(-3, -2).unsqueeze(-3)


def level_of(last: Tensor | int, numbers: Tensor) -> Tensor:
    """Return the length in bits of the two numbers' exclusive or."""
    return torch.frexp((numbers ^ last).double()).exponent.long()


def _decayed(logarithms: Tensor) -> Tensor:
    return logarithms.clamp(min=-40).exp()  # smaller numbers turn denormal in products, and those are slow
