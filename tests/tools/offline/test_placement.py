"""The linear program against brute force."""

import itertools

import numpy as np
import pytest

from kvfold.tools.offline.placement import CacheSpeed, MemoryTier, Sizes, Speeds, Workload, best_placement
from kvfold.tools.offline.runner_choice import fitting_programs, programs_for


def splits(total, most):
    return [
        split
        for split in itertools.product(range(total + 1), repeat=3)
        if sum(split) == total and (split <= most).all()
    ]


@pytest.mark.parametrize("seed", range(10))
def test_it_is_as_good_as_brute_force(seed):
    random, tiers = np.random.default_rng(seed), list(MemoryTier)[seed % 2 :]

    def log_uniform(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    cache = int(log_uniform(200, 3000))
    workload = Workload(
        3 if MemoryTier.device in tiers else 6,
        log_uniform(5, 60),
        log_uniform(2, 100),
        cache,
        cache * int(random.choice([1, 3])),
    )
    sizes = Sizes(3, 1000, 2900, 100, 2000, int(log_uniform(1, 40)), 10, 50, 20, 10, 2)
    curve = [(1, 1.0), (16, log_uniform(1.5, 16))]
    speeds = Speeds(
        *(curve, curve),
        {tier: CacheSpeed(log_uniform(0.01, 1), log_uniform(0.01, 1), log_uniform(0.01, 0.1)) for tier in tiers},
        {tier: log_uniform(1e-4, 1e-2) for tier in tiers},
        *(log_uniform(1e-4, 1e-2), log_uniform(1e-5, 1e-4), log_uniform(1e-4, 1e-3) * (MemoryTier.device in tiers)),
    )
    limits = {tier: int(log_uniform(3000, 12000)) for tier in tiers[:-1]}
    programs = [program for program in programs_for(workload, sizes, tiers, None, None) if program.shape.tokens <= 64]
    best = np.inf
    for program in programs:
        phases = [(steps, np.array(terms)) for steps, terms in program.phases(speeds)]
        splits_by_kind = itertools.product(*map(splits, program.totals, program.most.reshape(3, 3)))
        counts = np.array([[*itertools.chain(*split), 1] for split in splits_by_kind])
        fits = (counts[:, :9] >= program.least).all(1)
        for tier, most in limits.items():
            fits &= counts @ program.bytes_in(tier) <= most
        best = min(best, sum(steps * (counts @ terms.T).max(1) for steps, terms in phases)[fits].min(initial=np.inf))
    placement = best_placement(fitting_programs(programs, limits), speeds, limits)
    assert placement.seconds == pytest.approx(best, rel=1e-6)
    assert all(placement.bytes[tier] <= most for tier, most in limits.items())


def test_a_slow_disk_is_answered_with_a_larger_block():
    workload, sizes = Workload(64, 10, 50, 500, 500), Sizes(8, 1000, 8000, 0, 2000, 1, 10, 10, 10, 0, 8)
    curve, tiers, limits = [(1, 1.0), (2, 2.0)], [MemoryTier.ram, MemoryTier.disk], {MemoryTier.ram: 7000}
    cache = {MemoryTier.ram: CacheSpeed(0, 0.1, 0), MemoryTier.disk: CacheSpeed(0, 1, 0)}
    fast, slow = (
        best_placement(
            fitting_programs(programs_for(workload, sizes, tiers, None, None), limits),
            Speeds(curve, curve, cache, {}, read_s, 0, 0),
            limits,
        )
        for read_s in (1e-5, 1e-1)
    )
    assert (fast.cache[MemoryTier.disk], slow.rows * sum(slow.cache.values())) == (0, 64)
