"""Moves torch's CPU generator, a Mersenne Twister, ahead without drawing. numpy's jumps only by 2**128 words.

Its words obey a linear recurrence over GF(2). So the state after n words is a sum of the next 19,937 states, chosen by
x**n modulo the recurrence's polynomial.
"""

from functools import cache

import numpy as np
import torch

BLOCK = 624  # words in its state
_DEGREE = 19937
# The polynomial's lower terms, as the Berlekamp-Massey algorithm finds them in any bit of the output.
_TERMS = (
    0, 1189, 1416, 1585, 1643, 1870, 2493, 2773, 3000, 3227, 3454, 3681, 3908, 4135, 4362, 4753, 5661, 6337, 6569, 7129,
    7477, 7525, 7583, 7752, 7979, 8206, 9505, 9901, 9969, 10128, 10693, 10761, 10920, 11089, 11147, 11157, 11215, 11321,
    11374, 11384, 11485, 11611, 11712, 11717, 11838, 11881, 11944, 11997, 12277, 12335, 12393, 12504, 12509, 12620,
    12673, 12731, 12736, 12789, 12905, 12958, 12963, 13137, 13185, 13190, 13243, 13301, 13412, 13528, 13533, 13639,
    13697, 13760, 13813, 13866, 14093, 14151, 14209, 14320, 14325, 14436, 14547, 14552, 14605, 14721, 14774, 14779,
    14953, 15001, 15006, 15059, 15117, 15228, 15344, 15349, 15455, 15513, 15576, 15629, 15682, 15909, 15967, 16025,
    16136, 16141, 16252, 16363, 16368, 16421, 16537, 16590, 16595, 16817, 16822, 16875, 16933, 17044, 17160, 17271,
    17329, 17445, 17498, 17725, 17783, 17841, 17952, 18068, 18179, 18237, 18406, 18633, 18691, 18860, 19087, 19314,
)  # fmt: skip
# The start of a CPU generator's state: see ATen/CPUGeneratorImpl.cpp.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("key", "u8", BLOCK)])


def jump(generator: torch.Generator, blocks: int) -> None:
    """Leaves it as drawing so many blocks of words would, of which there is at least one."""
    state = generator.get_state()
    fields = state.numpy()[: _STATE.itemsize].view(_STATE)[0]
    twister, keys = np.random.MT19937(), []
    twister.state = {"bit_generator": "MT19937", "state": {"key": fields["key"], "pos": BLOCK}}
    for _ in range(_DEGREE // BLOCK + 2):  # from the next one on, since a seed's first word is outside the recurrence
        twister.random_raw(BLOCK, output=False)
        keys.append(twister.state["state"]["key"])
    states = np.lib.stride_tricks.sliding_window_view(np.concatenate(keys), BLOCK)
    # In pieces, so that the chosen states are never all copied at once.
    sums = [np.bitwise_xor.reduce(states[chosen]) for chosen in np.array_split(_exponents((blocks - 1) * BLOCK), 64)]
    fields["key"] = np.bitwise_xor.reduce(sums)
    generator.set_state(state)


@cache
def _exponents(words: int) -> np.ndarray:
    """Of the terms of x**words modulo the polynomial. An integer's bits are the coefficients."""
    power = 1
    for digit in f"{words:b}":
        power = int(f"{power:b}", 4) << int(digit)  # squaring puts a 0 between the bits
        while excess := power >> _DEGREE:
            power ^= excess << _DEGREE
            for term in _TERMS:
                power ^= excess << term
    return np.flatnonzero([digit == "1" for digit in reversed(f"{power:b}")])
