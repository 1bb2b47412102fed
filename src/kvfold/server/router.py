"""Routes requests to replicas, or refuses them, as Mooncake's conductor does. It sees only numbers, and no torch."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfold.engine.policies.costs import Costs, Load
from kvfold.utils.errors import QueueFullError

ROUTINGS = "random", "least-loaded", "local", "global"

_OUTPUT_DECAY = 0.98  # the decay of the mean output length with each finished request
_INITIAL_OUTPUT = 256
_DOUBT_S = 0.05  # estimates are no finer, so the longest prefix is not given up for less


@dataclass(frozen=True)
class Objectives:
    """The limits on the time to first token and on the time between tokens, in seconds."""

    first_token: float | None = None
    between_tokens: float | None = None


@dataclass(frozen=True)
class Traits:
    """What the router knows of a replica's speed and capacity."""

    costs: Costs
    fetch_s: float
    """The seconds to fetch one token's KV from a store."""
    pool_tokens: int
    store_tokens: int = 0
    """The capacity of the replica's local store."""
    chunk_tokens: int = 512
    is_learning: bool = False
    """Whether `costs` are fitted to the steps that the replica has run so far."""


@dataclass(eq=False)
class Ticket:
    """A routed request: its replicas, its length in tokens, and the estimates that the choice was based on."""

    prompt: int
    output: float
    """The expected length of the output."""
    prefill_replica: int
    decode_replica: int
    first_token_s: float
    """The estimated time to first token. `prefill_s` is the part of it for fetching and prefill."""
    prefill_s: float
    may_fetch: bool
    decodes_from: float
    is_prefilling: bool = True


@dataclass
class _Replica:
    traits: Traits | None = None
    """None while the replica is down."""
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """The blocks that the replica is assumed to have cached, least recently used first."""
    tickets: dict[Ticket, None] = field(default_factory=dict)
    """The requests that the replica decodes, or will decode after their prefill."""
    queued_s: float = 0
    requests: int = 0
    tokens: float = 0
    longest_prompt: int = 0


class Router:
    """Sends each request to the replica with the least estimated time to first token.

    A block is the hash of a prompt up to a block boundary. Replicas do not report their blocks: the router infers them
    from what it has routed, assuming LRU eviction. The first `num_prefill` replicas only prefill, and the others then
    only decode.
    """

    def __init__(
        self,
        replicas: int,
        block_tokens: int,
        *,
        num_prefill: int = 0,
        routing: str = "global",
        objectives: Objectives | None = None,
        seed: int = 0,
    ) -> None:
        self._replicas, self._block_tokens, self._num_prefill = (
            [_Replica() for _ in range(replicas)],
            block_tokens,
            num_prefill,
        )
        self._routing, self._objectives, self._random = routing, objectives or Objectives(), random.Random(seed)
        self._holders: dict[int, int] = {}
        """For each block, a bit mask of the replicas that have it."""
        self._shared: OrderedDict[int, None] = OrderedDict()
        self._most_shared, self._mean_output, self._output_weight = 0, float(_INITIAL_OUTPUT), 0.0

    def update(self, replica_id: int, traits: Traits | None) -> None:
        """Set a replica's traits. None means that the replica is down, and has lost its cached blocks."""
        replica = self._replicas[replica_id]
        replica.traits = traits
        if traits is None:
            replica.longest_prompt = 0
            self._trim(replica_id, 0)

    def set_shared(self, tokens: int) -> None:
        """Set the capacity of the store tier that all replicas share."""
        self._most_shared = tokens // self._block_tokens * (self._routing == "global")
        self._trim_shared()

    def _trim_shared(self) -> None:
        while len(self._shared) > self._most_shared:
            self._shared.popitem(last=False)

    def is_up(self, replica_id: int) -> bool:
        return self._replicas[replica_id].traits is not None

    @property
    def can_route(self) -> bool:
        return all(any(map(self.is_up, role)) for role in self._roles)

    @property
    def _roles(self) -> tuple[range, range]:
        """The ids of the replicas that can prefill, and of those that can decode."""
        return range(self._num_prefill or len(self._replicas)), range(self._num_prefill, len(self._replicas))

    def route(
        self,
        now: float,
        prompt: int,
        max_tokens: float,
        blocks: Sequence[int],
        *,
        is_colocated: bool = False,
        may_refuse: bool = True,
    ) -> Ticket:
        """Choose a request's replicas, and count it against them until `finish`. `can_route` must be true.

        A request that `is_colocated` is prefilled on its decode replica. With `may_refuse`, a request that would miss
        an objective raises QueueFullError.
        """
        output = min(max_tokens, self._mean_output)
        prefill_ids, decode_ids = (
            [replica_id for replica_id in role if self.is_up(replica_id)] for role in self._roles
        )
        held, shared = self._cached_blocks(blocks), self._leading_shared(blocks)
        candidates = decode_ids if is_colocated else prefill_ids
        if self._routing == "random":
            candidates = [self._random.choice(candidates)]
        elif self._routing == "least-loaded":
            candidates = [min(candidates, key=lambda replica_id: (self._replicas[replica_id].tokens, replica_id))]
        prefill_times: dict[tuple[int, int], tuple[float, bool]] = {}
        estimates = [
            self._estimate(candidate, prompt, output, held.get(candidate, 0), shared, prefill_times)
            for candidate in candidates
        ]
        longest, quickest = max(held.values(), default=0), min(estimate[3] for estimate in estimates)

        def cost(estimate: tuple[float, int, int, float, bool]) -> tuple[float, int, int]:
            """Penalise recomputing a prefix that another replica has, which also delays this replica's requests."""
            seconds, requests, replica_id, prefill_s, _ = estimate
            if held.get(replica_id, 0) == longest:
                return 0 if self._is_trial(self._replicas[replica_id], prompt) else seconds, requests, replica_id
            waste = _DOUBT_S + (prefill_s - quickest) * (requests + 1)
            return seconds + waste, requests, replica_id

        seconds, _, prefill_replica, prefill_s, may_fetch = min(estimates, key=cost)
        decode_replica = prefill_replica
        if prefill_replica < self._num_prefill:
            decode_replica = min(decode_ids, key=lambda replica_id: self._replicas[replica_id].tokens)
            seconds += self._wait_for_room(self._replicas[decode_replica], prompt + output)
        ticket = Ticket(prompt, output, prefill_replica, decode_replica, seconds, prefill_s, may_fetch, now + seconds)
        if may_refuse and not self._is_trial(self._replicas[prefill_replica], prompt):
            self._check(ticket, now)
        self._replicas[prefill_replica].longest_prompt = max(self._replicas[prefill_replica].longest_prompt, prompt)
        self._replicas[prefill_replica].queued_s += prefill_s
        for replica_id in {prefill_replica, decode_replica}:
            self._count(replica_id, ticket, 1)
        self._replicas[decode_replica].tickets[ticket] = None
        self._hold(prefill_replica, blocks)
        return ticket

    def _cached_blocks(self, blocks: Sequence[int]) -> dict[int, int]:
        """Return how many of the leading blocks each replica has. Replicas with none are left out."""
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
        return next((count for count, block in enumerate(blocks) if block not in self._shared), len(blocks))

    def _estimate(
        self,
        replica_id: int,
        prompt: int,
        output: float,
        held: int,
        shared: int,
        prefill_times: dict[tuple[int, int], tuple[float, bool]],
    ) -> tuple[float, int, int, float, bool]:
        """Return the time to first token, two tie-breakers, the prefill's seconds, and whether fetching pays."""
        replica, traits = self._replicas[replica_id], self._replicas[replica_id].traits
        assert traits is not None
        if (key := (id(traits), held)) not in prefill_times:
            local, furthest = (min(count * self._block_tokens, prompt - 1) for count in (held, max(held, shared)))
            fetching = (furthest - local) * traits.fetch_s + _prefill_s(traits, prompt, furthest)
            # The store may hold more than the router knows, so allow fetching whenever it beats prefill.
            is_cheaper = traits.fetch_s * prompt < _prefill_s(traits, prompt, 0)
            prefill_times[key] = min(fetching, _prefill_s(traits, prompt, local)), is_cheaper
        prefill_s, may_fetch = prefill_times[key]
        seconds = replica.queued_s + prefill_s
        if replica_id >= self._num_prefill:
            # The steps until the first token also decode the running requests.
            steps = seconds / max(_chunk_s(traits), 1e-9)
            seconds += (steps + 1) * traits.costs.linear(
                Load(0, replica.requests, min(replica.tokens, traits.pool_tokens))
            )
            seconds += self._wait_for_room(replica, prompt + output)
        return seconds, replica.requests, replica_id, prefill_s, may_fetch

    def _wait_for_room(self, replica: _Replica, tokens: float) -> float:
        """Estimate the seconds until `tokens` fit in the pool, which turns over in the time of one mean output."""
        assert replica.traits is not None
        pool = replica.traits.pool_tokens
        if (excess := min(replica.tokens + tokens - pool, replica.tokens)) <= 0:
            return 0
        running = replica.requests * min(pool / replica.tokens, 1)
        return excess / pool * self._mean_output * replica.traits.costs.seconds(Load(0, running, pool))

    def _is_trial(self, replica: _Replica, prompt: int) -> bool:
        """Whether an idle replica should get this prompt whatever the estimate, to learn its speed on long ones.

        Costs that were fitted to short prompts make long ones look slow, and avoiding those would never correct that.
        """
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
        """Estimate the time between tokens, from the load that the decode replica will have when the prefill ends."""
        replica = self._replicas[ticket.decode_replica]
        assert replica.traits is not None
        costs, pool, then = replica.traits.costs, replica.traits.pool_tokens, ticket.decodes_from
        step, load = costs.seconds(Load(0, replica.requests + 1, min(replica.tokens, pool))), [ticket]
        for running_ticket in replica.tickets:
            # A request that has outlived its estimate is assumed to be half done.
            end = max(
                running_ticket.decodes_from + running_ticket.output * step, now + running_ticket.output * step / 2
            )
            load += [running_ticket] * (running_ticket.decodes_from <= then < end)
        return costs.seconds(Load(0, len(load), min(sum(entry.prompt + entry.output / 2 for entry in load), pool)))

    def _count(self, replica_id: int, ticket: Ticket, sign: int) -> None:
        replica = self._replicas[replica_id]
        replica.requests += sign
        replica.tokens = replica.tokens + sign * (ticket.prompt + ticket.output) if replica.requests else 0

    def end_prefill(self, ticket: Ticket, now: float) -> None:
        """Record that a request's prefill has ended. Later calls do nothing."""
        if ticket.is_prefilling:
            ticket.is_prefilling, ticket.decodes_from, prefill_replica = (
                False,
                now,
                self._replicas[ticket.prefill_replica],
            )
            prefill_replica.queued_s = max(prefill_replica.queued_s - ticket.prefill_s, 0)
            if ticket.prefill_replica != ticket.decode_replica:
                self._count(ticket.prefill_replica, ticket, -1)

    def finish(self, ticket: Ticket, output: int | None = None, blocks: Sequence[int] = ()) -> None:
        """Release a ticket. Unless the request failed, give the output's length and the blocks of the whole text."""
        self.end_prefill(ticket, 0)
        self._count(ticket.decode_replica, ticket, -1)
        del self._replicas[ticket.decode_replica].tickets[ticket]
        if output is not None:
            self._output_weight = _OUTPUT_DECAY * self._output_weight + 1
            self._mean_output += (output - self._mean_output) / self._output_weight
            self._hold(ticket.decode_replica, blocks)
            use_blocks(self._shared, blocks[: self._most_shared])
            self._trim_shared()

    def _hold(self, replica_id: int, blocks: Sequence[int]) -> None:
        replica, bit, holders = self._replicas[replica_id], 1 << replica_id, self._holders
        if replica.traits:
            use_blocks(replica.blocks, blocks)
            for block in blocks:
                holders[block] = holders.get(block, 0) | bit
            self._trim(replica_id, max(replica.traits.pool_tokens, replica.traits.store_tokens) // self._block_tokens)

    def _trim(self, replica_id: int, most: int) -> None:
        blocks = self._replicas[replica_id].blocks
        while len(blocks) > most:
            block = blocks.popitem(last=False)[0]
            if others := self._holders.pop(block) ^ (1 << replica_id):
                self._holders[block] = others


def use_blocks(lru: OrderedDict[int, None], blocks: Sequence[int]) -> None:
    """Mark a text's blocks as most recently used, the last first, so that no block outlives its prefix."""
    for block in reversed(blocks):
        lru[block] = None
        lru.move_to_end(block)


def _chunk_s(traits: Traits) -> float:
    return traits.costs.seconds(Load(traits.chunk_tokens))


def _prefill_s(traits: Traits, prompt: int, held: int) -> float:
    whole, rest = divmod(prompt - held, traits.chunk_tokens)
    pairs = (prompt - held) * (prompt + held) / 2
    return whole * _chunk_s(traits) + bool(rest) * traits.costs.seconds(Load(rest)) + pairs * traits.costs.pair_s
