"""The digest of a worker's tensors."""

import pytest
import torch

from kvscrub.plugin.worker import digest
from kvscrub.plugin.worker.digest import digest_of


def tensors(device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    made = {
        "rows and a rest": random(70, 1001).bfloat16(),
        "transposed": random(300, 200).to(torch.float8_e4m3fn).t(),
        "short": random(5),
        "scalar": random(),
        "empty": random(0, 3),
    }
    made = {name: tensor.to(device) for name, tensor in made.items()}
    made["unaligned"] = random(20_001).half().to(device)[1:]
    made["strided"] = random(100, 200).to(device)[:, ::2]
    return made


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("most_pending", [1, digest._MOST_PENDING_BYTES])
def test_one_changed_bit_anywhere_changes_it(device, most_pending, monkeypatch):
    monkeypatch.setattr(digest, "_MOST_PENDING_BYTES", most_pending)
    weights = tensors(device)
    before = digest_of(weights.items())
    assert before == digest_of(tensors().items())
    for name in weights.keys() - {"empty"}:
        tensor = weights[name]
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
        for corner in (0, -1):
            index = (corner,) * tensor.dim()
            bits[index] ^= 1
            assert digest_of(weights.items()) != before, name
            bits[index] ^= 1
    assert digest_of(weights.items()) == before


def test_the_same_values_in_other_places_change_it():
    weight, other = torch.randn(2, 64, 4096)
    variants = [weight, weight.flip(0), weight.flip(1), weight.roll(2, 1), -weight]
    digests = {digest_of([("a", one), ("b", other)]) for one in variants}
    digests.add(digest_of([("a", other), ("b", weight)]))
    digests.add(digest_of([("a", weight.view(128, -1)), ("b", other)]))
    assert len(digests) == len(variants) + 2
