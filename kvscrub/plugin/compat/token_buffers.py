"""Where vLLM's two model runners keep token ids, and which of them a request still needs.

Each has a table with a row for every request. A row is never cleared: its next request overwrites
only as much as it needs. The other buffers are filled anew by each step that reads them.
"""

from collections.abc import Collection, Iterable, Mapping, MutableMapping

import torch

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import is_v2


def zero_unused_token_ids(runner: ModelRunner, unfinished: Collection[str], width: int) -> None:
    """Zero all but the unfinished requests' own tokens, in the first `width` columns of a table.

    Call this between steps, while the device is idle.
    """
    batch = require(runner, "req_states" if is_v2(runner) else "input_batch")
    rows = [row for name, row in require(batch, "req_id_to_index").items() if name in unfinished]
    (_zero_in_v2 if is_v2(runner) else _zero_in_v1)(runner, rows, width)


def encoder_outputs(runner: ModelRunner) -> MutableMapping[str, object]:
    path = "encoder_cache.encoder_outputs" if is_v2(runner) else "encoder_cache"
    # V2 has no encoder cache after the first pipeline stage.
    return {} if require(runner, "encoder_cache") is None else require(runner, path)


def _zero_in_v1(runner: ModelRunner, rows: list[int], width: int) -> None:
    batch = require(runner, "input_batch")
    counts, drafts = require(batch, "num_tokens_no_spec"), require(batch, "spec_token_ids")
    lengths = {row: int(counts[row]) + len(drafts[row]) for row in rows}
    _zero_past(require(batch, "token_ids_cpu_tensor")[:, :width], lengths)
    if (table := probes.V1_NGRAM_TOKENS.read(runner)) is not None:
        # The drafter counts a step's tokens before the host does.
        counts = require(runner, "num_tokens_no_spec_gpu").tolist()
        _zero_past(table[:, :width], {row: max(counts[row], lengths[row]) for row in rows})
    require(runner, "input_ids.cpu").zero_()
    require(runner, "input_ids.gpu").zero_()
    if (inputs := probes.V1_DRAFTER_TOKENS.read(probes.V1_DRAFTER.read(runner))) is not None:
        inputs.zero_()


def _zero_in_v2(runner: ModelRunner, rows: list[int], width: int) -> None:
    states = require(runner, "req_states")
    table, counts = require(states, "all_token_ids"), require(states, "total_len.gpu").tolist()
    _zero_past(require(table, "gpu")[:, :width], {row: counts[row] for row in rows})
    if pool := probes.STAGED_CONTENTS.read(table):
        for staging in require(pool, "_uva_bufs"):
            require(staging, "cpu").zero_()
            # Where the device cannot read the host's memory, this overwrites the device's copy.
            require(staging, "uva")()
    require(runner, "input_buffers.input_ids").zero_()
    if inputs := probes.V2_DRAFTER_INPUTS.read(probes.V2_DRAFTER.read(runner)):
        require(inputs, "input_ids").zero_()

    _zero_other_rows(require(states, "last_sampled_tokens"), rows)
    _zero_other_rows(require(states, "draft_tokens"), rows)
    _zero_other_rows(require(states, "next_prefill_tokens").transpose(0, -1), rows)
    if penalties := probes.PENALTIES.read(require(runner, "sampler")):
        # These say which tokens occurred. A request with no penalty leaves its row as it finds it.
        in_use = [row for row in rows if require(penalties, "use_penalty")[row]]
        _zero_other_rows(require(penalties, "prompt_bin_mask"), in_use)
        _zero_other_rows(require(penalties, "output_bin_counts"), in_use)


def _zero_past(table: torch.Tensor, lengths: Mapping[int, int]) -> None:
    for row, length in lengths.items():
        table[row, length:].zero_()
    _zero_other_rows(table, lengths)


def _zero_other_rows(table: torch.Tensor, rows: Iterable[int]) -> None:
    start = 0
    for row in [*sorted(rows), len(table)]:
        if start < row:
            table[start:row].zero_()
        start = row + 1
