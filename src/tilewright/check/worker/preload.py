"""What the fork server imports, so that workers start quickly. It touches no user file and no GPU."""

from functools import partial

import tilewright.ops  # noqa: F401
from tilewright.check.worker import main
from tilewright.check.worker.tampering import Seal
from tilewright.torch_internals import load_dynamo

# Dynamo is as slow to import as torch, and wraps some of torch's functions, which must precede the seal.
load_dynamo()
serve = partial(main.serve, seal=Seal())
