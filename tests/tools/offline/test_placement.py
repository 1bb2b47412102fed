"""The linear program against brute force."""

import itertools

import numpy as np
import pytest

from kvfold.tools.offline.arranging import fitting_programs, programs_for
from kvfold.tools.offline.placement import CacheSpeed, MemoryTier, Sizes, Speeds, Workload, best_placement


def splits(total, most):
    return [own for own in itertools.product(range(total + 1), repeat=3) if sum(own) == total and (own <= most).all()]


@pytest.mark.parametrize("seed", range(10))
def test_it_is_as_good_as_brute_force(seed):
    random, tiers = np.random.default_rng(seed), list(MemoryTier)[seed % 2 :]

    def some(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    cache = int(some(200, 3000))
    work = Workload(
        3 if MemoryTier.device in tiers else 6, some(5, 60), some(2, 100), cache, cache * int(random.choice([1, 3]))
    )
    sizes = Sizes(3, 1000, 2900, 100, 2000, int(some(1, 40)), 10, 50, 20, 10, 2)
    curve = [(1, 1.0), (16, some(1.5, 16))]
    speeds = Speeds(
        *(curve, curve),
        {tier: CacheSpeed(some(0.01, 1), some(0.01, 1), some(0.01, 0.1)) for tier in tiers},
        {tier: some(1e-4, 1e-2) for tier in tiers},
        *(some(1e-4, 1e-2), some(1e-5, 1e-4), some(1e-4, 1e-3) * (MemoryTier.device in tiers)),
    )
    limits = {tier: int(some(3000, 12000)) for tier in tiers[:-1]}
    programs = [own for own in programs_for(work, sizes, tiers, None, None) if own.shape.tokens <= 64]
    best = np.inf
    for program in programs:
        phases = [(steps, np.array(terms)) for steps, terms in program.phases(speeds)]
        every = itertools.product(*map(splits, program.totals, program.most.reshape(3, 3)))
        counts = np.array([[*itertools.chain(*own), 1] for own in every])
        fits = (counts[:, :9] >= program.least).all(1)
        for tier, most in limits.items():
            fits &= counts @ program.bytes_in(tier) <= most
        best = min(best, sum(steps * (counts @ terms.T).max(1) for steps, terms in phases)[fits].min(initial=np.inf))
    found = best_placement(fitting_programs(programs, limits), speeds, limits)
    assert found.seconds == pytest.approx(best, rel=1e-6)
    assert all(found.bytes[tier] <= most for tier, most in limits.items())


def test_a_slow_disk_is_answered_with_a_larger_block():
    work, sizes = Workload(64, 10, 50, 500, 500), Sizes(8, 1000, 8000, 0, 2000, 1, 10, 10, 10, 0, 8)
    curve, tiers, limits = [(1, 1.0), (2, 2.0)], [MemoryTier.ram, MemoryTier.disk], {MemoryTier.ram: 7000}
    cache = {MemoryTier.ram: CacheSpeed(0, 0.1, 0), MemoryTier.disk: CacheSpeed(0, 1, 0)}
    fast, slow = (
        best_placement(
            fitting_programs(programs_for(work, sizes, tiers, None, None), limits),
            Speeds(curve, curve, cache, {}, own, 0, 0),
            limits,
        )
        for own in (1e-5, 1e-1)
    )
    assert (fast.cache[MemoryTier.disk], slow.rows * sum(slow.cache.values())) == (0, 64)
