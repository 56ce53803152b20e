"""Seeds as a function of the position in a run, so that resuming needs no saved generator state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*position: int) -> int:
    """Hash nonnegative integers, such as (seed, iteration, sample index), to a 32-bit seed."""
    # The length is included because SeedSequence ignores trailing zeros.
    return int(np.random.SeedSequence([len(position), *position]).generate_state(1)[0])


@contextmanager
def seed_generators(*position: int) -> Iterator[None]:
    """Seed the global CPU generators, which augmentations and users' mappers use, and restore them on exit."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed = derive_seed(*position)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
