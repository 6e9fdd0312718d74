"""Which Ascend chip this is. Every chip has the device type `npu`, so only its code tells."""

from enum import Enum
from importlib.util import find_spec


class Soc(Enum):
    ASCEND_310P = "310P"
    A2 = "A2"
    A3 = "A3"
    LATER = "A5 or later"
    OTHER = "chip of another family"


A2_OR_LATER = (Soc.A2, Soc.A3, Soc.LATER)

_CODES = {Soc.ASCEND_310P: range(200, 206), Soc.A2: range(220, 226), Soc.A3: range(250, 257)}
_FIRST_LATER_CODE = 260


def soc_of(code: int) -> Soc:
    """The family of a code from `torch_npu.npu.get_soc_version()`."""
    if code >= _FIRST_LATER_CODE:
        return Soc.LATER
    return next((soc for soc, codes in _CODES.items() if code in codes), Soc.OTHER)


def detect_soc() -> Soc | None:
    """The family of this machine's NPU, or None if it has none.

    This initialises the NPU, which a process that is forked afterwards cannot use.
    """
    if find_spec("torch_npu") is None:
        return None
    import torch_npu

    return soc_of(torch_npu.npu.get_soc_version()) if torch_npu.npu.is_available() else None


def reason_nans_never_arise() -> str | None:
    """Return why the NPU computes no NaN and no infinity, or None if it follows IEEE 754."""
    import torch_npu

    if torch_npu.npu.utils.is_support_inf_nan():
        return None
    cause = (
        "INF_NAN_MODE_FORCE_DISABLE=1 selects that mode"
        if detect_soc() in (Soc.A2, Soc.A3)
        else "this NPU has no other mode"
    )
    return (
        "the NPU saturates, so that it computes 0 in place of NaN and the largest finite value in "
        f"place of infinity ({cause})"
    )
