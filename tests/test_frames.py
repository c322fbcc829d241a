import itertools
import random

import pytest
import torch

from kuberl.v1.broadcast_pb2 import PublishPart
from kuberl.v1.weights_pb2 import Frame, Part
from kuberl.weights import blocks, wire
from kuberl.weights.blocks import BLOCK_BYTES, Bytes
from kuberl.weights.frames import apply, delta
from kuberl.weights.layout import covers
from kuberl.weights.writer import Writer, checksum_of


@pytest.mark.parametrize("seed", range(30))
def test_a_delta_gives_back_every_bit(seed):
    """Of any bits at all, so NaNs and both zeros are among them."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    words, share = draw.choice([500, 70_001, 1 << 19]), draw.choice([0, 1e-5, 0.01, 0.25])
    old, noise = torch.randint(-(1 << 15), 1 << 15, (2, words), dtype=torch.int16, generator=generator)
    new = torch.where(torch.rand(words, generator=generator) < share, noise, old)
    new[draw.choice([0, -1])] += 1
    old, new = old.view(torch.uint8), new.view(torch.uint8)
    apply(delta(old, new, 6), old.numpy())
    assert torch.equal(old, new)


@pytest.mark.parametrize("words", [10, 100_000])
def test_a_range_that_has_mostly_changed_goes_as_it_is(words):
    assert delta(torch.zeros(2 * words, dtype=torch.uint8), torch.ones(2 * words, dtype=torch.uint8), 0) is None


@pytest.mark.parametrize("size", [5, BLOCK_BYTES, 7 * BLOCK_BYTES + 1])
@pytest.mark.parametrize("count", [1, 3, 16])
def test_the_parts_hold_every_byte_once_and_differ_by_a_block_at_most(size, count):
    spans = [blocks.span(Part(index=index, count=count), size) for index in range(count)]
    assert covers([(span.start, span.stop) for span in spans], size)
    assert max(map(len, spans)) <= size / count + BLOCK_BYTES


@pytest.mark.parametrize("seed", range(5))
async def test_a_checksum_does_not_depend_on_how_the_bytes_were_cut_or_in_what_order_they_came(seed):
    draw, data = random.Random(seed), torch.randint(256, (2 * BLOCK_BYTES + 77,), dtype=torch.uint8)
    cuts = sorted({0, BLOCK_BYTES, 2 * BLOCK_BYTES, len(data), *draw.sample(range(len(data)), 2 * seed)})
    spans = draw.sample(list(itertools.pairwise(cuts)), len(cuts) - 1)
    writer = Writer(BLOCK_BYTES, copy := torch.zeros_like(data))
    for start, end in spans:
        assert writer.checksum() is None
        await writer.write(Bytes(BLOCK_BYTES + start, data[start:end].numpy().data), sender=start % 3)
    await writer.flush()
    assert torch.equal(copy, data) and writer.checksum() == await checksum_of(BLOCK_BYTES, data)
    swapped = torch.cat([data[BLOCK_BYTES : 2 * BLOCK_BYTES], data[:BLOCK_BYTES], data[2 * BLOCK_BYTES :]])
    assert writer.checksum() != await checksum_of(BLOCK_BYTES, swapped)


@pytest.mark.parametrize(("offset", "size"), [(0, BLOCK_BYTES), (5 << 40, BLOCK_BYTES), (7, 100)])
def test_a_block_on_the_wire_is_an_ordinary_message(offset, size):
    data = random.Random(0).randbytes(size)
    ordinary = PublishPart(frame=Frame(offset=offset, data=data))
    encoded = wire.encode(Bytes(offset, memoryview(data)))
    assert PublishPart.FromString(encoded) == ordinary
    for message in (encoded, ordinary.SerializeToString()):
        assert wire.decode(message) in (ordinary, (offset, data))
