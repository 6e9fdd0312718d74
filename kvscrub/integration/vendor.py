"""What the plugin needs to know about a vendor's port of vLLM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvscrub.adapters.errors import InvalidTypeError, describe
from kvscrub.adapters.vendor import require_lower_case
from kvscrub.integration.connectors import ConnectorTable
from kvscrub.integration.runner import RunnerAdapter


@dataclass(frozen=True)
class TinyHybrid:
    """The model that `kvscrub check` makes when it is given none."""

    recurrent_layer: Literal["Mamba2", "GDN"] = "Mamba2"
    engine_defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Integration:
    """What `Vendor.integration` names. The defaults describe vLLM itself.

    Every process loads its module, so it must not import the vendor's libraries.
    """

    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The port's `KVSCRUB_<VENDOR>_*` variables, each with its values, the default first."""
    load_runner_adapter: Callable[[], type[RunnerAdapter]] | None = None
    """For a port that replaces vLLM's model runners."""
    safe_cache_classes: frozenset[str] = frozenset()
    """The dotted names of the port's own cache specs and managers that are safe to clear."""
    constant_cache_specs: frozenset[str] = frozenset()
    """Those of the specs whose blocks never change once they are full, and so get checksums."""
    connectors: ConnectorTable = field(default_factory=dict)
    """The port's own KV connectors, and those of vLLM's that behave differently in the port."""
    has_own_prefix_lookup: bool = False
    """Whether the port's search for prefix hits handles Mamba groups with a drafter itself."""
    tiny_hybrid: Callable[[], TinyHybrid] = TinyHybrid
    check_release: Callable[[], str | None] = lambda: None
    """Returns a warning if the port's release is untested, and raises if it cannot be served."""

    def __post_init__(self) -> None:
        for name, values in self.settings.items():
            if not isinstance(values, tuple) or not values:
                raise InvalidTypeError(f"{name} needs a tuple of values, not {describe(values)}")
            for value in values:
                require_lower_case(f"a value of {name}", value)
