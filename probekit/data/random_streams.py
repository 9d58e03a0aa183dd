"""The seed components that keep the package's random sequences independent."""

from enum import IntEnum, unique


@unique
class RandomStream(IntEnum):
    """An element of a generator's seed sequence. Changing a value changes stored tables.

    The paper's prior uses the index of the split, from 0 to 2, in the same position.
    """

    PAPER_SHAPES = 3
    LABEL_TASKS = 1000
    SIMULATION = 2000
    WIDE_TABLES = 3000
    WIDE_SHAPES = 3001
    ROLE_TASKS = 4000
    PRETRAINING = 5000
    USER_TABLES = 6000
    REALISTIC_TABLES = 7000
    REALISTIC_SHAPES = 7001
    DISCOVERY_BATCHES = 9000
    PRECISION_CHECK = 2**31
