"""What the tests of the policies and of the simulator share."""

import dataclasses

import numpy as np

from kvfold.engine.policies.costs import Costs
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.tools.simulation import results
from kvfold.tools.simulation.profile import A100, Timing
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.workload import Workload, synthetic


def papers_costs(fixed=0.0101, each=3.06e-7):
    """The paper's cost formula: a fixed time, and one for each token in the batch's caches."""
    return Costs(((1, fixed),), prefill_s=each, read_s=each)


def server_with(costs, swap_s=None, **options):
    return Server(dataclasses.replace(A100, timings={"exact": Timing(costs, swap_s)}), **options)


def poisson(lengths, rate, count, seed=0):
    return synthetic(lengths, count, seed).at(rate, seed)


def listed(*requests, blocks=None):
    """Build a workload from (arrival, prompt, output) tuples."""
    arrivals, prompts, outputs = np.array(requests, np.float64).T
    return Workload("listed", "plain", arrivals, prompts.astype(np.int64), outputs.astype(np.int64), blocks)


def simulate(workload, policy, server=None):
    return results.simulate(workload, server or Server(), PolicyConfig.parse(policy))
