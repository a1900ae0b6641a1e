"""`replayed`: a call like several before it repeats their allocations and launches, and runs nothing else."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from tilewright import torch_internals
from tilewright.ops.core.checks import name_a_non_tensor
from tilewright.ops.core.fallbacks import FallbackError
from tilewright.ops.core.recorder import Recorder, current_recorder
from tilewright.ops.core.symbolic.recorder import DynamicDims, SymbolicRecorder
from tilewright.ops.core.symbolic.sizes import Size
from tilewright.ops.core.tensors import PLAIN_TYPES, SCALAR_TYPES, tensors_in
from tilewright.runtime import hooks
from tilewright.runtime.call_cache import MAX_BUCKETS, MISS, Bucket, CallCache, Values

Function = TypeVar("Function", bound=Callable[..., Any])
# Whether a recording serves no call, calls of its own shapes, or also calls whose sizes have changed.
Policy = Literal["never", "static", "dynamic"]

MIN_MISSES = 3  # before a recording, which costs about as much as ten calls
HOT_LOOKUPS = 256  # after which a shape gets a static entry, which is a little quicker than a dynamic one

# A wrapper with the function's own parameters lets Python match the arguments, which it does quickest.
_WRAPPER = """
def make(_tw_function, _tw_new_cache, _tw_is_compiling, _tw_miss):
    _tw_cache = _tw_new_cache(lambda {values}: _tw_function({passed}))
    def wrapper{signature}:
        if _tw_is_compiling():
            return _tw_function({passed})
        _tw_result = _tw_cache.latest(_tw_values := ({values}))
        return _tw_cache.call(_tw_values) if _tw_result is _tw_miss else _tw_result
    return wrapper
"""


def replayed(function: Function, policy: Policy = "dynamic") -> Function:
    """For a function whose work depends only on its tensors' metadata and its other arguments."""
    declared = inspect.signature(function).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared):
        raise TypeError(f"{function.__name__} cannot take *args or **kwargs")
    source = _WRAPPER.format(
        signature=inspect.Signature([p.replace(default=p.empty, annotation=p.empty) for p in declared]),
        values="".join(f"{p.name}, " for p in declared),
        passed=", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in declared),
    )
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, f"<replayed {function.__name__}>", "exec"), scope)
    new_cache = functools.partial(ReplayCache, function, policy)
    wrapper = scope["make"](function, new_cache, torch.compiler.is_dynamo_compiling, MISS)
    defaults = [p for p in declared if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    return cast(Function, functools.update_wrapper(wrapper, function))


def is_plain(values: Values) -> bool:
    """Whether, autograd aside, the dispatcher would only hand these arguments to the operator's body."""
    if torch_internals.is_observed() or (torch_internals.has_function_mode() and not current_recorder()):
        return False
    return _have_plain_types(values) and torch_internals.has_only_usual_keys(tensors_in(values))


_ARGUMENT_TYPES = PLAIN_TYPES | SCALAR_TYPES | {torch.Size, Size}


def _have_plain_types(values: Any) -> bool:
    return all(
        type(x) in _ARGUMENT_TYPES or (type(x) in (list, tuple) and _have_plain_types(x)) for x in values
    )


class ReplayCache(CallCache):
    """A function's call cache. It decides when to record a call, and which of its sizes to leave free."""

    def __init__(self, function: Callable[..., Any], policy: Policy, invoke: Callable[..., Any]) -> None:
        self._function, self._policy, self._invoke = function, policy, invoke
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self._dims: dict[Values, DynamicDims] = {}  # by the calls' ranks and scalars

    def call(self, values: Values) -> Any:
        """For a call that the latest entry has refused."""
        if (result := self.previous(values)) is not MISS:
            return result
        if hooks.installed and (recorder := current_recorder()):
            with recorder.nested(is_pure=self._policy != "never", is_library=self._policy == "dynamic"):
                return self._run(values)
        if self._policy == "never" or (hooks.installed and hooks.current()):
            return self._run(values)
        bucket = self.bucket(values)
        if bucket.lookups == HOT_LOOKUPS and self.dynamic:
            return self._record(values, bucket)
        if (result := self.lookup(bucket, values)) is not MISS:
            return result
        # Calls that cannot be replayed, or that never fit what was recorded, are recorded ever more rarely.
        is_due = bucket.misses >= MIN_MISSES and not bucket.misses & (bucket.misses + 1)
        if self._policy == "dynamic" and (dims := self._dims_of(values)).observe(values):
            return self._record(values, bucket, dims) if dims.is_due() or is_due else self._run(values)
        return self._record(values, bucket) if is_due else self._run(values)

    def _dims_of(self, values: Values) -> DynamicDims:
        key = tuple([(x.ndim,) if type(x) in PLAIN_TYPES else type(x) in SCALAR_TYPES and x for x in values])
        if len(self._dims) >= MAX_BUCKETS:
            self._dims = {}
        return self._dims.get(key) or self._dims.setdefault(key, DynamicDims(MIN_MISSES))

    def _run(self, values: Values) -> Any:
        try:
            return self._invoke(*values)
        except AttributeError:
            name_a_non_tensor(self._function, values)
            raise

    def _record(self, values: Values, bucket: Bucket, dims: DynamicDims | None = None) -> Any:
        is_flat = len(tensors_in(values)) == sum(isinstance(x, torch.Tensor) for x in values) > 0
        if not (is_flat and is_plain(values)) or torch_internals.is_torch_function_disabled():
            return self._run(values)
        recorder = SymbolicRecorder(values, dims) if dims else Recorder(values)
        try:
            with recorder.nested(is_pure=True, is_library=self._policy == "dynamic"):
                result, entry = recorder.run(lambda: self._run(values))
        except Exception as error:
            # A fallback complains only after torch has done the work, perhaps in place.
            if not dims or recorder.has_written or isinstance(error, (FallbackError, Warning)):
                raise
            dims.back_off()
        else:
            if entry:
                self.add(bucket, entry, is_dynamic=recorder.is_dynamic)
            if dims and not (entry and recorder.is_dynamic):
                dims.back_off()
            return result
        return self._record(values, bucket)  # The symbols may be to blame. If the call is, it raises again.
