"""The staged store of an explicit kernel's epilogue: from registers to shared memory, and on by TMA."""

import tilewright as tw


@tw.inline
def staged(subtile: tw.Tile, staging: tw.Tensor, index: int) -> tw.Tensor:
    """Writes subtile number `index` of a result to a free buffer of `staging`, for `tw.copy_async` to store.

    With two buffers, one is written while TMA reads the other. A tile must then have an even number of
    subtiles, so that the next tile starts with the older buffer.
    """
    buffers = staging.shape[0]
    tw.copy_wait(buffers - 1)
    buffer: tw.Tensor = staging[index % buffers]
    buffer[...] = subtile
    return buffer
