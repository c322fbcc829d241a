import functools
import random

import pytest

from kuberl.chat.decoding import decoder
from tests.support import tiny


@pytest.mark.parametrize("skip", [False, True])
def test_the_table_gives_the_tokenizers_own_text(skip):
    """With broken UTF-8, added tokens that are not byte-level, and ids past the vocabulary."""
    tokenizer, draw = tiny.tokenizer(tags=("<think>", "a b", "<\uff5cé>", "éé")), random.Random(0)
    decode = decoder(tokenizer, skip_special_tokens=skip)
    assert not isinstance(decode, functools.partial)
    for _ in range(2000):
        ids = draw.choices(range(tiny.VOCABULARY + 5), k=draw.randrange(12))
        ids += tokenizer.encode("ü€😀")[: draw.randrange(10)]
        assert decode(ids) == tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
