"""The caller's arrays that a layer goes on reading: keeps them alive, and notices when torch moves or writes to them.

A NumPy array cannot move while a view of it lives. A torch tensor can: `share_memory_()` and `resize_()` free its
memory, and assigning to `.data` leaves the old values behind.
"""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ._errors import Error, InvalidArgumentError
from ._gradients import Factors, Term

_address_of = operator.methodcaller("data_ptr")
_strides_of = operator.methodcaller("stride")
_version_of = operator.attrgetter("_version")


class Borrowed:
    """One array, and where it was when it was borrowed."""

    def __init__(self, array: Any) -> None:
        self.held: Any
        self.root: Any = None  # the torch tensor that it is, or is a view of
        if isinstance(array, np.ndarray):
            self.held = array.view()
            return
        self.held = array.detach()  # which keeps the present memory, whatever is assigned to the tensor
        # A view that requires a gradient where its base does not is a leaf of autograd, and so stands for itself.
        is_own = array._base is None or (array.requires_grad and not array._base.requires_grad)
        self.root = array if is_own else array._base
        self.held_address, self.root_address = array.data_ptr(), self.root.data_ptr()
        self._is_root = array is self.root
        self._root_layout = self.root.shape, self.root.stride(), self.root.dtype == array.dtype
        self.offset = array.storage_offset() - self.root.storage_offset()

    def has_moved(self) -> bool:
        return self.root is not None and self.root.data_ptr() != self.root_address

    def has_other_strides(self) -> bool:
        return self.root is not None and self.root.stride() != self._root_layout[1]

    def relocated(self) -> Any:
        """The same elements where they are now. Raises RuntimeError if they are nowhere."""
        if self.root is None:
            return self.held
        if self._is_root:
            self.root.as_strided(self.root.shape, self.root.stride())  # raises if its storage has shrunk
            return self.root
        if (self.root.shape, self.root.stride(), True) != self._root_layout:
            raise RuntimeError("the tensor that it is a view of has another layout")
        return self.root.as_strided(self.held.shape, self.held.stride(), self.root.storage_offset() + self.offset)

    def is_true_copy(self) -> bool:
        """Whether the memory that is held is still there, and has the values that the tensor has now."""
        try:
            intact = self.held.data_ptr() == self.held_address
            return bool(intact and _bytes_of(self.relocated().detach().to(self.held)).equal(_bytes_of(self.held)))
        except RuntimeError:
            return False


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.contiguous().view(torch.uint8)


class Places:
    """Tells quickly whether any of many tensors has left its address. Views of one tensor cost as much as one."""

    def __init__(self, arrays: Iterable[Borrowed], copies: Iterable[Borrowed] = ()) -> None:
        places = [(each.root, each.root_address) for each in arrays if each.root is not None]
        places += [(each.held, each.held_address) for each in copies]
        distinct = {(id(tensor), address): tensor for tensor, address in places}
        self._tensors, self._addresses = list(distinct.values()), [address for _, address in distinct]

    def have_moved(self) -> bool:
        return bool(self._tensors) and list(map(_address_of, self._tensors)) != self._addresses


class Writes:
    """Tells whether torch has counted a write to any of some tensors."""

    def __init__(self) -> None:
        self._seen: tuple[list[Any], list[int]] = [], []

    def watch(self, arrays: Iterable[Any]) -> None:
        new = [array for array in arrays if not isinstance(array, np.ndarray) and not array.is_inference()]
        tensors, versions = self._seen
        self._seen = tensors + new, versions + list(map(_version_of, new))

    def have_happened(self) -> bool:
        tensors, versions = self._seen
        return bool(tensors) and list(map(_version_of, tensors)) != versions

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around a step that takes in the writes so far. One that comes during the step still counts afterwards."""
        versions = list(map(_version_of, self._seen[0]))
        yield
        tensors, earlier = self._seen
        self._seen = tensors, versions + earlier[len(versions) :]


class WeightLoans:
    """The caller's weights. Kernels and graphs have their addresses, so a layer cannot follow them elsewhere."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.arrays = {name: Borrowed(array) for name, array in weights.items() if not isinstance(array, dict)}
        self._copies: list[Borrowed] = []  # of tensors that have gone elsewhere with the same values, as in `.to()`
        self._copied = Writes()
        self._strides: list[tuple[int, ...]] = []
        self._note_places()

    def check(self, *, after_write: bool = False) -> None:
        """Raises unless the memory that the layer reads still has the caller's values."""
        written = self._copies and (after_write or self._copied.have_happened())
        if not written and not self._places.have_moved() and list(map(_strides_of, self._roots)) == self._strides:
            return
        copies = {
            name: array
            for name, array in self.arrays.items()
            if array.has_moved() or array.has_other_strides() or array in self._copies
        }
        for name, array in copies.items():
            if not array.is_true_copy():
                self._strides = []  # so that later calls raise too
                raise InvalidArgumentError(
                    f"{name}: torch has moved or replaced its memory since this layer was made, as share_memory_(), "
                    "resize_() and assigning to .data do; make the layer again"
                )
        for array in copies.values():
            array.root_address = array.root.data_ptr()
        self._copies, self._copied = list(copies.values()), Writes()
        self._copied.watch(array.root for array in self._copies)
        self._note_places()

    def _note_places(self) -> None:
        self._places = Places(self.arrays.values(), self._copies)
        self._roots = list(
            {id(each.root): each.root for each in self.arrays.values() if each.root is not None}.values()
        )
        self._strides = list(map(_strides_of, self._roots))

    def release(self, tensors: Iterable[Any]) -> None:
        freed = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.arrays = {
            name: array for name, array in self.arrays.items() if array.held.untyped_storage().data_ptr() not in freed
        }
        self._note_places()


Targets = Mapping[str, tuple[Any, Any, float]]
Install = Callable[[Targets, int | None, bool], int]
"""Attaches the arrays under an id, or with True has the pool follow them. Returns the id."""
Unload = Callable[[int], None]


@dataclass(eq=False)
class _Loan:
    factors: dict[str, tuple[Borrowed, Borrowed, float]]
    followed: bool
    refreshed: bool  # whether every call copies it again
    is_trainable: bool
    id: int | None = None  # None until the pool has taken it
    away: bool = False  # its tensors cannot be read at present, so the pool has unloaded it
    for_gradients: Factors | None = None  # made by its first call with gradients

    def arrays(self) -> list[Borrowed]:
        return [array for a, b, _ in self.factors.values() for array in (a, b)]

    def relocated(self) -> Targets:
        return {name: (a.relocated(), b.relocated(), scale) for name, (a, b, scale) in self.factors.items()}


def _roots_of(loans: Iterable[_Loan]) -> list[Any]:
    return list({id(it.root): it.root for loan in loans for it in loan.arrays() if it.root is not None}.values())


class AdapterLoans:
    """The adapters of one pool that are read from the caller's arrays. Every change of that pool goes through here."""

    _every: ClassVar[weakref.WeakSet[AdapterLoans]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loans: list[_Loan] = []
        self.places = Places(())
        self.refreshed: list[int] = []  # the ids that every call copies again
        self.roots: list[Any] = []  # the torch tensors that were lent
        self.trainable: list[Any] = []  # those of them that may get a gradient
        # Of these, the ones that were parameters, or required a gradient. Compiled code reads no others, since it would
        # be compiled again for each adapter that is attached.
        self.parameters: list[Any] = []
        self._every.add(self)

    def change(self, step: Callable[[], int]) -> int:
        """`step` changes the pool and returns an id, which then no longer reads what it was lent."""
        with self._lock:
            id = step()
            self._keep([loan for loan in self._loans if loan.id != id])
        return id

    def lend(
        self,
        targets: Targets,
        id: int | None,
        followed: bool,
        install: Install,
        refreshed: bool = False,
        is_trainable: bool = True,
    ) -> int:
        factors = {name: (Borrowed(a), Borrowed(b), scale) for name, (a, b, scale) in targets.items()}
        loan = _Loan(factors, followed, refreshed, is_trainable)
        with self._lock:
            # The loan is recorded before the pool gets its addresses, so that a KeyboardInterrupt between the two
            # cannot leave the pool reading memory that nothing keeps alive.
            self._loans.append(loan)
            try:
                loan.id = self.change(lambda: install(targets, id, followed))
            except Error:
                self._loans.remove(loan)
                raise
            self._list_refreshed()
        return loan.id

    def factors(
        self, ids: Container[int] | None, make: Callable[[int, dict[str, list[Term]]], Factors]
    ) -> list[Factors]:
        """Of those of these adapters, or of all, that were lent."""
        found = []
        for loan in self._loans:
            if loan.id is not None and not loan.away and (ids is None or loan.id in ids):
                if loan.for_gradients is None:
                    loan.for_gradients = make(
                        loan.id, {name: [(a, b, None)] for name, (a, b, _) in loan.factors.items()}
                    )
                    loan.for_gradients.is_trainable = loan.is_trainable
                found.append(loan.for_gradients)
        return found

    def unload(self, id: int, unload: Unload) -> None:
        def step() -> int:
            if not any(loan.away and loan.id == id for loan in self._loans):
                unload(id)
            return id

        self.change(step)

    def follow_moves(self, install: Install, unload: Unload) -> None:
        """Lends each adapter that has moved again.

        One whose memory is gone, as between FSDP's steps, is unloaded until it is back. Only its own calls fail.
        """
        with self._lock:
            for loan in list(self._loans):
                if loan.id is None or not any(array.has_moved() for array in loan.arrays()):
                    continue
                try:
                    self.lend(loan.relocated(), loan.id, loan.followed, install, loan.refreshed, loan.is_trainable)
                except (RuntimeError, Error):
                    if not loan.away:
                        unload(loan.id)
                    loan.away = True
                    for array in loan.arrays():
                        array.root_address = 0 if array.root is None else array.root.data_ptr()
                    self._keep(self._loans)

    def _keep(self, loans: list[_Loan]) -> None:
        self._loans = loans
        self.places = Places(array for loan in loans for array in loan.arrays())
        self.roots, self.trainable = _roots_of(loans), _roots_of(loan for loan in loans if loan.is_trainable)
        self.parameters = [root for root in self.trainable if root.requires_grad or type(root).__name__ == "Parameter"]
        self._list_refreshed()

    def _list_refreshed(self) -> None:
        self.refreshed = [loan.id for loan in self._loans if loan.refreshed and loan.id is not None and not loan.away]

    @classmethod
    def _renew_locks(cls) -> None:
        for each in cls._every:
            each._lock = threading.RLock()


os.register_at_fork(after_in_child=AdapterLoans._renew_locks)  # the child lacks the threads that may hold them
