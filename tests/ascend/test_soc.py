import pytest
import torch

from kvscrub.adapters.errors import UnsupportedDeviceError
from kvscrub.ascend.soc import Soc, soc_of
from kvscrub.ascend.vendor import VENDOR


@pytest.mark.parametrize(
    ("soc", "codes"),
    [
        (Soc.ASCEND_310P, [200, 205]),
        (Soc.A2, [220, 225]),
        (Soc.A3, [250, 256]),
        (Soc.LATER, [260, 270]),
        (Soc.OTHER, [100, 206, 240]),
    ],
)
def test_codes_name_their_family(soc, codes):
    assert {soc_of(code) for code in codes} == {soc}


def test_an_unknown_chip_gets_no_back_end(monkeypatch):
    monkeypatch.setattr("kvscrub.ascend.vendor.detect_soc", lambda: Soc.OTHER)
    with pytest.raises(UnsupportedDeviceError, match="no back end for an Ascend"):
        VENDOR.choose(torch.device("privateuseone"))
