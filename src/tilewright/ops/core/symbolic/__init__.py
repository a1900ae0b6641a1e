"""Dynamic shapes for replay: one recording of a library operator serves a range of sizes.

Nothing outside needs this package for a right result. `docs/call_cache.md` explains it.
"""

from tilewright.ops.core.symbolic.caching import opaque
from tilewright.ops.core.symbolic.sizes import pinned

__all__ = ["opaque", "pinned"]
