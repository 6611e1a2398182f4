"""Compile and run a function so that its caller finds everything as it was."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from compile_paged.torch_compat import cached_code, convert_frame, eval_frame, pgo

T = TypeVar("T")
_OPAQUE = (type, FunctionType, ModuleType)  # `deepcopy` does not look inside these either
_SHARED = (torch.nn.Parameter, *filter(None, [getattr(torch.distributed, "ProcessGroup", None)]))


class Sandbox:
    """Copies of the arguments, and the old contents of any other tensor that a graph writes."""

    def __init__(self) -> None:
        self._own: dict[int, Tensor] = {}  # tensors that are copies, or are saved already
        self._saved: list[tuple[Tensor, Tensor]] = []

    def copy(self, tree: T) -> T:
        """A deep copy that shares weights."""
        memo: dict[int, Any] = {}
        for x in _reachable(tree):
            if isinstance(x, _SHARED):
                memo[id(x)] = x
            elif isinstance(x, Tensor) and not x.is_leaf:
                memo[id(x)] = x.clone()
        try:
            result = copy.deepcopy(tree, memo)
        except TypeError as error:
            raise TypeError(
                f"explain works on a copy of the function and its arguments, but {error}; "
                "pass a lambda that closes over what cannot be copied"
            ) from error
        copies = (x for key, x in memo.items() if isinstance(x, Tensor) and id(x) != key)
        self._own |= {id(x): x for x in copies}
        return result

    def guard(self, run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            for x in (args[i] for i in written if id(args[i]) not in self._own):
                self._own[id(x)] = x
                self._saved.append((x, x.detach().clone()))
            return run(*args)

        return guarded

    def close(self) -> None:
        for tensor, old in reversed(self._saved):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(old)


def _reachable(root: Any) -> Iterator[Any]:
    seen, pending = set(), [root]
    while pending:
        if id(x := pending.pop()) not in seen and not isinstance(x, _OPAQUE):
            seen.add(id(x))
            yield x
            pending += gc.get_referents(x)


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Dynamo as in a new process, and afterwards as before.

    It keeps compiled code, its count of recompiles and its verdict "never compile this" on code
    objects. So functions that have compiled code borrow a copy of their code object meanwhile.
    """
    in_use = {id(code): code for code in _codes() if cached_code(code)}

    def forget() -> None:
        for code in _codes():
            if id(code) not in in_use:
                eval_frame.reset_code(code)

    def lend(code: CodeType) -> CodeType:
        inner = (lend(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_consts=tuple(inner))

    with contextlib.ExitStack() as undo:
        for owner in gc.get_referrers(*in_use.values()) if in_use else ():
            if isinstance(owner, FunctionType) and id(owner.__code__) in in_use:
                undo.callback(setattr, owner, "__code__", owner.__code__)
                owner.__code__ = lend(owner.__code__)
        # Sizes seen here must not make the caller's next compilation dynamic, or the reverse.
        undo.enter_context(mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)))
        undo.callback(forget)
        forget()
        yield


def _codes() -> list[CodeType]:
    return [code for ref in convert_frame.input_codes.seen if (code := ref())]
