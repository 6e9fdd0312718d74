"""Noticing that a cache's memory has moved since its layout was planned."""

import torch

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.adapters.layout import Layout, plan_views
from kvscrub.adapters.views import CacheView, resolve_view

_address_of = torch.Tensor.data_ptr
_size_of = torch.UntypedStorage.nbytes


class Placement:
    """Where a layout's tensors lay when it was planned.

    It never reads their bytes, because sleep mode unmaps those and keeps the addresses.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tensors = [view.tensor for view in layout.views]
        self.addresses = [*map(_address_of, self._tensors)]
        self._forms = [*map(_form_of, self._tensors)]

        # Holding each storage keeps its memory from being reused after `set_` on its tensors.
        first_by_storage: dict[torch.UntypedStorage, torch.Tensor] = {}
        for tensor in self._tensors:
            first_by_storage.setdefault(tensor.untyped_storage(), tensor)
        self._storages, self._firsts = [*first_by_storage], [*first_by_storage.values()]
        self._first_addresses = [*map(_address_of, self._firsts)]
        self._sizes = [*map(_size_of, self._storages)]

    def storages_changed(self) -> bool:
        """This runs in every scheduler step, so it looks at one tensor of each storage.

        A tensor's address changes with its storage's, and also after `set_`. The size is needed
        too, because an allocator can give a smaller storage the address that it had before.
        """
        moved = [*map(_address_of, self._firsts)] != self._first_addresses
        return moved or [*map(_size_of, self._storages)] != self._sizes

    def views_changed(self) -> bool:
        """The same for every view, and for its shape, strides, dtype and device too."""
        return (
            self.storages_changed()
            or [*map(_address_of, self._tensors)] != self.addresses
            or [*map(_form_of, self._tensors)] != self._forms
        )

    def plan_again(self) -> Layout:
        """Plan the same views at their present addresses, or raise if they cannot be cleared."""
        num_blocks, views = self._layout.num_blocks, []
        try:
            for view, form in zip(self._layout.views, self._forms, strict=True):
                if _form_of(view.tensor) != form:
                    raise InvalidValueError(
                        f"{view.name} has another shape, strides, dtype or device; "
                        "create a new zeroer"
                    )
                same = CacheView(view.tensor, view.block_dim, view.rows_per_block)
                views.append(resolve_view(view.name, same, num_blocks))
            return plan_views(views, num_blocks)
        except KVScrubError as error:
            raise type(error)(f"a cache has changed since its zeroer was made: {error}") from None


def _form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
