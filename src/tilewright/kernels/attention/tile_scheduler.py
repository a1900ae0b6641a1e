"""Which tiles of queries a persistent block of attention takes, and in which order."""

from typing import NamedTuple

import tilewright as tw

_MAX_SLOTS = 1 << 29


class TileOrder(NamedTuple):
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
        slot = wave + _fit_int32(self.blocks - 1 - block if wave // self.blocks % 2 else block)
        section = min(slot // self.section_slots, self.last_section)
        first = _fit_int32(section * self.section_heads)
        heads = _fit_int32(self.heads - first if section == self.last_section else self.section_heads, 1)
        rank, head = divmod(_fit_int32(slot - section * self.section_slots), heads)
        return first + head, _fit_int32(self.tiles - 1 - rank if rank < self.tiles else self.tiles)


@tw.inline
def tile_order(heads: int, tiles: int, is_causal: bool) -> TileOrder:
    section_slots = _fit_int32(max(2 * tw.sm_count(), tiles) if is_causal else tiles, 1)
    section_heads = _fit_int32(section_slots // max(tiles, 1), 1)
    last = _fit_int32(heads // section_heads - 1)
    slots = last * section_slots + (heads - last * section_heads) * tiles
    assert slots <= _MAX_SLOTS, "too many tiles of queries for one launch"
    blocks = _fit_int32(min(tw.sm_count(), slots), 1)
    return TileOrder(
        blocks, _fit_int32(slots), _fit_int32(heads), _fit_int32(tiles), section_slots, section_heads, last
    )


@tw.inline
def _fit_int32(number: int, least: int = 0) -> int:
    """Shows the compiler that 32 bits will do. A 64-bit division is a slow subroutine on a GPU."""
    return clamp(number, least, _MAX_SLOTS)


@tw.inline
def clamp(number: int, least: int, most: int) -> int:
    return max(min(number, most), least)
