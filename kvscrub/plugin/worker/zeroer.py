"""Building a worker's zeroer."""

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.selection import select_backend
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.runner import GroupViews
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.worker.state import WorkerState


def build_zeroer(state: WorkerState, runner: ModelRunner, num_blocks: int) -> RunnerZeroer:
    """Replace `state.zeroer` with a new one, and compile its kernels. The runner is unchanged."""
    state.close_zeroer()
    backend = select_backend(runner.device, state.settings.backend).backend
    state.zeroer = adapter_for(runner).create_zeroer(num_blocks, backend, state.settings.vendor)
    state.zeroer.warmup(num_blocks)
    return state.zeroer


def require_whole_blocks(groups: list[GroupViews], num_blocks: int) -> None:
    """Raise unless every view has exactly the rows that `num_blocks` blocks need.

    With a wrong number of rows per block, a clear would land in other requests' blocks.
    """
    for group in groups:
        for name, views in group.items():
            for view in views:
                rows = view.tensor.shape[view.block_dim]
                if divmod(rows, num_blocks) != (view.rows_per_block, 0):
                    raise UnsafeLayoutError(
                        f"the {rows} rows of {name} are not {num_blocks} blocks of "
                        f"{view.rows_per_block} rows"
                    )
