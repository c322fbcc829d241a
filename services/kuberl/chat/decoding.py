"""From tokens to text. A byte-level vocabulary is only a table, which is quicker to read than to ask."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode


def decoder(tokenizer: Any, *, skip_special_tokens: bool) -> Callable[[Sequence[int]], str]:
    own = functools.partial(
        tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )
    kind: Any = type(tokenizer)
    is_plain = kind.decode is TokenizersBackend.decode and kind._decode is TokenizersBackend._decode
    if not (is_plain and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)):
        return own
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    added = tokenizer.added_tokens_decoder

    @functools.cache
    def spelling(token_id: int) -> bytes:
        token: str = tokenizer.backend_tokenizer.id_to_token(token_id) or ""
        if skip_special_tokens and token_id in added and added[token_id].special:
            return b""
        return bytes(byte_of[char] for char in token) if byte_of.keys() >= set(token) else token.encode()

    return lambda token_ids: b"".join(map(spelling, token_ids)).decode(errors="replace")
