"""Which tiles of queries a persistent block of attention takes, and in which order."""

from typing import NamedTuple

import tilewright as tw

_MOST_SLOTS = 1 << 29


class Order(NamedTuple):
    """Whole heads make up sections, whose keys and values stay in L2 while their tiles run.

    Under a causal mask a section has two slots for each block. Its longest tiles come first, and the blocks
    take slots forwards and then backwards, so that each gets a long tile and a short one. Spare slots hold
    an empty tile. The last section takes all the heads that are left.
    """

    blocks: int
    slots: int
    heads: int
    tiles: int  # of one head
    section_slots: int
    section_heads: int
    last_section: int

    @tw.inline
    def waves(self) -> range:
        """The first slot of each wave."""
        return range(0, self.slots, self.blocks)

    @tw.inline
    def tile(self, wave: int) -> tuple[int, int]:
        """This block's head and tile in a wave. An empty tile lies just past the head's last."""
        block = tw.block_index()
        slot = wave + _small(self.blocks - 1 - block if wave // self.blocks % 2 else block)
        section = min(slot // self.section_slots, self.last_section)
        first = _small(section * self.section_heads)
        heads = _small(self.heads - first if section == self.last_section else self.section_heads, 1)
        rank, head = divmod(_small(slot - section * self.section_slots), heads)
        return first + head, _small(self.tiles - 1 - rank if rank < self.tiles else self.tiles)


@tw.inline
def order_of(heads: int, tiles: int, is_causal: bool) -> Order:
    section_slots = _small(max(2 * tw.sm_count(), tiles) if is_causal else tiles, 1)
    section_heads = _small(section_slots // max(tiles, 1), 1)
    last = _small(heads // section_heads - 1)
    slots = last * section_slots + (heads - last * section_heads) * tiles
    assert slots <= _MOST_SLOTS, "too many tiles of queries for one launch"
    blocks = _small(min(tw.sm_count(), slots), 1)
    return Order(blocks, _small(slots), _small(heads), _small(tiles), section_slots, section_heads, last)


@tw.inline
def _small(number: int, least: int = 0) -> int:
    """Shows the compiler that 32 bits will do. A wider division is a slow call."""
    return clamp(number, least, _MOST_SLOTS)


@tw.inline
def clamp(number: int, least: int, most: int) -> int:
    return max(min(number, most), least)
