"""Everything that differs between vLLM's releases and model runners, found by probing.

| Module         | Why it exists                                           | Can go from       |
|----------------|---------------------------------------------------------|-------------------|
| `runner`       | V1 and V2 keep their zeroer and take a step differently | 0.34 (V1 is gone) |
| `views`        | The cache is bound to layers in three different ways    | 0.29 and 0.34     |
| `graph_guard`  | A prompt can replay a decode graph on another's state   | 0.34 (V2: 0.28)   |
| `draft_groups` | Every cache group can be taken for the drafter's        | 0.33              |
| `early_frees`  | A window can free a block that its request still reads  | 0.26              |
| `engine`       | Newer engines defer frees, and lend out their cache     | never             |
| `stock_zeroer` | The bench builds vLLM's zeroer, whose arguments differ  | never             |
| `tested`       | A release that nobody has tested deserves a warning     | never             |
"""

from kvscrub.plugin.releases.engine import (
    blocks_awaiting_a_step,
    compiling_on_purpose,
    is_cache_lent,
    let_weight_updates_borrow_cache,
)
from kvscrub.plugin.releases.runner import (
    VllmRunnerAdapter,
    adapt,
    copy_destinations,
    has_host_resident_pool,
    request_update_method,
)

__all__ = [
    "VllmRunnerAdapter",
    "adapt",
    "blocks_awaiting_a_step",
    "compiling_on_purpose",
    "copy_destinations",
    "has_host_resident_pool",
    "is_cache_lent",
    "let_weight_updates_borrow_cache",
    "request_update_method",
]
