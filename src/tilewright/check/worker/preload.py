"""What the fork server imports, so that workers start quickly. It touches no user file and no GPU."""

from functools import partial

# Dynamo is as slow to import as torch, and wraps some of torch's functions, which must precede the seal.
import torch._dynamo  # noqa: F401

import tilewright.ops  # noqa: F401
from tilewright.check.worker import main
from tilewright.check.worker.tampering import Seal

serve = partial(main.serve, seal=Seal())
