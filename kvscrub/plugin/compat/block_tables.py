"""The block tables in vLLM's V1 and V2 runners, to which a step can only append.

vllm-ascend's tables have the same members, or for a 310P those of the CPU's.
"""

from collections.abc import MutableSequence, Sequence

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import is_v2


def groups_with_masked_tables(runner: ModelRunner) -> list[int]:
    """Return the groups in which the runner itself hides the blocks that have left the window."""
    # Prefill context parallelism gathers its tables without the mask.
    if not is_v2(runner) or probes.PCP_MANAGER.read(runner) is not None:
        return []
    reaches = probes.MASKED_WINDOWS.read(require(runner, "block_tables")) or ()
    return [group for group, reach in enumerate(reaches) if reach]


def require_row_lengths(runner: ModelRunner, group: int) -> None:
    """Stop start-up if `shorten_row` would not work."""
    _row_lengths(runner, group)
    _rows(runner)


def shorten_row(runner: ModelRunner, request_id: str, group: int, old: int, new: int) -> None:
    """Cut a request's row from `old` blocks to `new`, so that the next ids are written there."""
    if not is_v2(runner):
        # V1 builds the row from this list whenever the request enters its batch.
        del require(runner, "requests")[request_id].block_ids[group][new:]
    if (row := _rows(runner).get(request_id)) is not None:
        lengths = _row_lengths(runner, group)
        entries_per_block = lengths[row] // old
        lengths[row] = new * entries_per_block


def _rows(runner: ModelRunner) -> dict[str, int]:
    owner = "req_states" if is_v2(runner) else "input_batch"
    rows: dict[str, int] = require(runner, f"{owner}.req_id_to_index")
    return rows


def _row_lengths(runner: ModelRunner, group: int) -> MutableSequence[int]:
    """Return each row's number of entries. One block has several, if the kernel's are smaller."""
    if not is_v2(runner):
        table = require(runner, "input_batch.block_table")[group]
        lengths: MutableSequence[int] = require(table, "num_blocks_per_row")
        return lengths
    tables, on_host = require(runner, "block_tables"), probes.HOST_ROW_LENGTHS
    name = on_host.name if on_host.exists_on(tables) else "num_blocks.np"
    by_group: Sequence[MutableSequence[int]] = require(tables, name)
    return by_group[group]
