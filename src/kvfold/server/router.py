"""Mooncake's conductor: which replica gets a request, and whether any should. It sees only numbers, and no torch."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfold.engine.policies.costs import Costs, Load
from kvfold.utils.errors import QueueFullError

ROUTINGS = "random", "least-loaded", "local", "global"

_REPLY_MEMORY = 0.98  # the weight that the mean reply keeps when one more ends
_FIRST_REPLY = 256
_DOUBT_S = 0.05  # estimates are no finer, so the longest prefix is not given up for less


@dataclass(frozen=True)
class Objectives:
    """In seconds."""

    first_token: float | None = None
    between_tokens: float | None = None


@dataclass(frozen=True)
class Traits:
    """What the conductor knows of a replica."""

    costs: Costs
    fetch_s: float
    """For a token from a store."""
    pool_tokens: int
    store_tokens: int = 0
    """In a store of its own."""
    chunk_tokens: int = 512
    is_learning: bool = False
    """Whether its costs are fitted to what it has run so far."""


@dataclass(eq=False)
class Ticket:
    """A request that has been routed."""

    prompt: int
    reply: float
    """As expected."""
    reader: int
    decoder: int
    first_token_s: float
    """As estimated, as is `reading_s`."""
    reading_s: float
    may_fetch: bool
    decodes_from: float
    is_reading: bool = True


@dataclass
class _Replica:
    traits: Traits | None = None
    """None while it is down."""
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """Least recently used first."""
    tickets: dict[Ticket, None] = field(default_factory=dict)
    """Those that it decodes, or will."""
    queued_s: float = 0
    requests: int = 0
    tokens: float = 0
    longest_prompt: int = 0


class Router:
    """Blocks are numbers that stand for a text up to their end. What each replica holds is inferred from what it was
    given, the least recently used going first.

    With `readers`, the first so many replicas only read prompts, and the others only decode.
    """

    def __init__(
        self,
        replicas: int,
        block_tokens: int,
        *,
        readers: int = 0,
        routing: str = "global",
        objectives: Objectives | None = None,
        seed: int = 0,
    ) -> None:
        self._replicas, self._block_tokens, self._readers = [_Replica() for _ in range(replicas)], block_tokens, readers
        self._routing, self._objectives, self._random = routing, objectives or Objectives(), random.Random(seed)
        self._holders: dict[int, int] = {}
        """For each block, a bit for each replica."""
        self._shared: OrderedDict[int, None] = OrderedDict()
        self._most_shared, self._mean_reply, self._replies = 0, float(_FIRST_REPLY), 0.0

    def update(self, number: int, traits: Traits | None) -> None:
        """None says that it is down, and has lost its pool."""
        replica = self._replicas[number]
        replica.traits = traits
        if traits is None:
            replica.longest_prompt = 0
            self._trim(number, 0)

    def set_shared(self, tokens: int) -> None:
        """The size of the tier that all replicas share."""
        self._most_shared = tokens // self._block_tokens * (self._routing == "global")
        self._trim_shared()

    def _trim_shared(self) -> None:
        while len(self._shared) > self._most_shared:
            self._shared.popitem(last=False)

    def is_up(self, number: int) -> bool:
        return self._replicas[number].traits is not None

    @property
    def can_route(self) -> bool:
        return all(any(map(self.is_up, own)) for own in self._roles)

    @property
    def _roles(self) -> tuple[range, range]:
        return range(self._readers or len(self._replicas)), range(self._readers, len(self._replicas))

    def route(
        self,
        now: float,
        prompt: int,
        most_reply: float,
        blocks: Sequence[int],
        *,
        is_whole: bool = False,
        may_refuse: bool = True,
    ) -> Ticket:
        """Needs `can_route`. One that `is_whole` is read where it is decoded. Raises if it would miss an objective."""
        reply = min(most_reply, self._mean_reply)
        readers, decoders = ([own for own in role if self.is_up(own)] for role in self._roles)
        held, shared = self._held(blocks), self._leading_shared(blocks)
        candidates = decoders if is_whole else readers
        if self._routing == "random":
            candidates = [self._random.choice(candidates)]
        elif self._routing == "least-loaded":
            candidates = [min(candidates, key=lambda own: (self._replicas[own].tokens, own))]
        readings: dict[tuple[int, int], tuple[float, bool]] = {}
        estimates = [self._estimate(own, prompt, reply, held.get(own, 0), shared, readings) for own in candidates]
        longest, quickest = max(held.values(), default=0), min(own[3] for own in estimates)

        def cost(estimate: tuple[float, int, int, float, bool]) -> tuple[float, int, int]:
            """Reading again what another replica holds delays this one's requests, and the next that comes."""
            seconds, requests, number, reading, _ = estimate
            if held.get(number, 0) == longest:
                return 0 if self._is_trial(self._replicas[number], prompt) else seconds, requests, number
            waste = _DOUBT_S + (reading - quickest) * (requests + 1)
            return seconds + waste, requests, number

        seconds, _, reader, reading, may_fetch = min(estimates, key=cost)
        decoder = reader
        if reader < self._readers:
            decoder = min(decoders, key=lambda own: self._replicas[own].tokens)
            seconds += self._wait_for_room(self._replicas[decoder], prompt + reply)
        ticket = Ticket(prompt, reply, reader, decoder, seconds, reading, may_fetch, now + seconds)
        if may_refuse and not self._is_trial(self._replicas[reader], prompt):
            self._check(ticket, now)
        self._replicas[reader].longest_prompt = max(self._replicas[reader].longest_prompt, prompt)
        self._replicas[reader].queued_s += reading
        for number in {reader, decoder}:
            self._count(number, ticket, 1)
        self._replicas[decoder].tickets[ticket] = None
        self._hold(reader, blocks)
        return ticket

    def _held(self, blocks: Sequence[int]) -> dict[int, int]:
        """By replica, how many of the first blocks it has."""
        held, alive = {}, self._holders.get(blocks[0], 0) if blocks else 0
        for count in range(1, len(blocks) + 1):
            left = alive & self._holders.get(blocks[count], 0) if count < len(blocks) else 0
            ended, alive = alive ^ left, left
            while ended:
                held[(lowest := ended & -ended).bit_length() - 1] = count
                ended ^= lowest
            if not alive:
                break
        return held

    def _leading_shared(self, blocks: Sequence[int]) -> int:
        return next((count for count, own in enumerate(blocks) if own not in self._shared), len(blocks))

    def _estimate(
        self,
        number: int,
        prompt: int,
        reply: float,
        held: int,
        shared: int,
        readings: dict[tuple[int, int], tuple[float, bool]],
    ) -> tuple[float, int, int, float, bool]:
        """The seconds to its first token, what breaks a tie, and the seconds of reading and whether to fetch."""
        replica, traits = self._replicas[number], self._replicas[number].traits
        assert traits is not None
        if (key := (id(traits), held)) not in readings:
            own, furthest = (min(count * self._block_tokens, prompt - 1) for count in (held, max(held, shared)))
            fetching = (furthest - own) * traits.fetch_s + _reading_s(traits, prompt, furthest)
            # What the store holds unknown to us is worth fetching too, if a token comes faster than it is computed.
            is_cheaper = traits.fetch_s * prompt < _reading_s(traits, prompt, 0)
            readings[key] = min(fetching, _reading_s(traits, prompt, own)), is_cheaper
        reading, may_fetch = readings[key]
        seconds = replica.queued_s + reading
        if number >= self._readers:
            # Each step until then decodes too.
            steps = seconds / max(_chunk_s(traits), 1e-9)
            seconds += (steps + 1) * traits.costs.linear(
                Load(0, replica.requests, min(replica.tokens, traits.pool_tokens))
            )
            seconds += self._wait_for_room(replica, prompt + reply)
        return seconds, replica.requests, number, reading, may_fetch

    def _wait_for_room(self, replica: _Replica, tokens: float) -> float:
        """A full pool turns over in the time of one reply."""
        assert replica.traits is not None
        pool = replica.traits.pool_tokens
        if (excess := min(replica.tokens + tokens - pool, replica.tokens)) <= 0:
            return 0
        running = replica.requests * min(pool / replica.tokens, 1)
        return excess / pool * self._mean_reply * replica.traits.costs.seconds(Load(0, running, pool))

    def _is_trial(self, replica: _Replica, prompt: int) -> bool:
        """Short prompts make long ones look slow, and avoiding those would keep it so. An idle replica finds out."""
        assert replica.traits is not None
        return replica.traits.is_learning and not replica.requests and prompt > 2 * replica.longest_prompt

    def _check(self, ticket: Ticket, now: float) -> None:
        first, between = self._objectives.first_token, self._objectives.between_tokens
        if first is not None and ticket.first_token_s > first:
            raise QueueFullError(
                f"The first token would take {ticket.first_token_s:.3g} s, and the objective is {first:g} s."
            )
        if between is not None and (seconds := self._between_tokens(ticket, now)) > between:
            raise QueueFullError(f"Tokens would come {seconds:.3g} s apart, and the objective is {between:g} s.")

    def _between_tokens(self, ticket: Ticket, now: float) -> float:
        """With the load that its decoder will have once the prompt has been read. The present one would lag behind."""
        replica = self._replicas[ticket.decoder]
        assert replica.traits is not None
        costs, pool, then = replica.traits.costs, replica.traits.pool_tokens, ticket.decodes_from
        step, load = costs.seconds(Load(0, replica.requests + 1, min(replica.tokens, pool))), [ticket]
        for own in replica.tickets:
            # One that has outlived its estimate is taken to be half way.
            end = max(own.decodes_from + own.reply * step, now + own.reply * step / 2)
            load += [own] * (own.decodes_from <= then < end)
        return costs.seconds(Load(0, len(load), min(sum(own.prompt + own.reply / 2 for own in load), pool)))

    def _count(self, number: int, ticket: Ticket, sign: int) -> None:
        replica = self._replicas[number]
        replica.requests += sign
        replica.tokens = replica.tokens + sign * (ticket.prompt + ticket.reply) if replica.requests else 0

    def has_been_read(self, ticket: Ticket, now: float) -> None:
        if ticket.is_reading:
            ticket.is_reading, ticket.decodes_from, reader = False, now, self._replicas[ticket.reader]
            reader.queued_s = max(reader.queued_s - ticket.reading_s, 0)
            if ticket.reader != ticket.decoder:
                self._count(ticket.reader, ticket, -1)

    def finish(self, ticket: Ticket, reply: int | None = None, blocks: Sequence[int] = ()) -> None:
        """With the reply's length and the blocks of the whole text, unless it has failed."""
        self.has_been_read(ticket, 0)
        self._count(ticket.decoder, ticket, -1)
        del self._replicas[ticket.decoder].tickets[ticket]
        if reply is not None:
            self._replies = _REPLY_MEMORY * self._replies + 1
            self._mean_reply += (reply - self._mean_reply) / self._replies
            self._hold(ticket.decoder, blocks)
            use_blocks(self._shared, blocks[: self._most_shared])
            self._trim_shared()

    def _hold(self, number: int, blocks: Sequence[int]) -> None:
        replica, bit, holders = self._replicas[number], 1 << number, self._holders
        if replica.traits:
            use_blocks(replica.blocks, blocks)
            for block in blocks:
                holders[block] = holders.get(block, 0) | bit
            self._trim(number, max(replica.traits.pool_tokens, replica.traits.store_tokens) // self._block_tokens)

    def _trim(self, number: int, most: int) -> None:
        blocks = self._replicas[number].blocks
        while len(blocks) > most:
            block = blocks.popitem(last=False)[0]
            if others := self._holders.pop(block) ^ (1 << number):
                self._holders[block] = others


def use_blocks(order: OrderedDict[int, None], blocks: Sequence[int]) -> None:
    """The deepest first, so that no block outlives one that it follows."""
    for block in reversed(blocks):
        order[block] = None
        order.move_to_end(block)


def _chunk_s(traits: Traits) -> float:
    return traits.costs.seconds(Load(traits.chunk_tokens))


def _reading_s(traits: Traits, prompt: int, held: int) -> float:
    whole, rest = divmod(prompt - held, traits.chunk_tokens)
    pairs = (prompt - held) * (prompt + held) / 2
    return whole * _chunk_s(traits) + bool(rest) * traits.costs.seconds(Load(rest)) + pairs * traits.costs.pair_s
