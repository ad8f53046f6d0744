"""What a two-tower model is trained for, and judged by."""

import math

import numpy as np

from sparseloom.arrays import Floats, Ints
from sparseloom.runtime.objectives import LossEstimate, Objective


class RetrievalObjective(Objective):
    """Telling an event's item from the others. It has no label, and so no task.

    Training takes a softmax over the items of a slice's events. Validation ranks the whole catalogue, and its loss is
    the mean logarithm of the item's rank, which is 0 for a perfect model. Popularity plays the part of the constant.
    """

    temperature = 0.1
    """What a cosine is divided by in the softmax."""

    def __init__(self) -> None:
        super().__init__(labels=(), weights=())

    def clicks(self, labels: Floats) -> None:
        return None

    @staticmethod
    def corrections(shares: Floats, num_events: int) -> Floats:
        """Return what items' terms in a slice's softmax are multiplied by: 1 / the chance of being among its items.

        Without this logQ correction (Yi and others, 2019), an item would be pushed down as often as it is popular.
        """
        chance_of_absence = np.ones(len(shares))
        power = 1 - shares.astype(np.float64)
        for bit in range(num_events.bit_length()):  # By squaring, as NumPy's power has other bits on other processors.
            if num_events >> bit & 1:
                chance_of_absence *= power
            power *= power
        return np.asarray(1 / (1 - chance_of_absence), np.float32)

    @staticmethod
    def estimate(ranks: Ints, popularity_ranks: Ints) -> LossEstimate:
        """Return the loss of some ranks, which count from 1, beside that of ranking by popularity."""
        count = max(len(ranks), 1)
        losses = np.array([math.log(rank) for rank in ranks.tolist()])
        popularity_losses = np.array([math.log(rank) for rank in popularity_ranks.tolist()])
        excess = losses - popularity_losses
        return LossEstimate(
            loss=math.fsum(losses) / count,
            constant_loss=math.fsum(popularity_losses) / count,
            standard_error=math.sqrt(math.fsum((excess**2).tolist())) / count,
            own_loss=False,
        )
