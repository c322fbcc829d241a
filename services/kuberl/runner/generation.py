"""One reply, from as many streams and replicas as it takes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import xxhash

from kuberl.chat.template import Chat
from kuberl.episodes import Ending
from kuberl.images import Image
from kuberl.mesh.client import PeerError
from kuberl.runner.router import Route, Router
from kuberl.samples import SampleBuilder, decode_columns
from kuberl.v1.rollout_pb2 import Chunk, GenerateRequest
from kuberl.v1.rollout_pb2_grpc import RolloutStub

log = logging.getLogger(__name__)

# A stream that outlasts this is simply taken up again from its tokens.
STREAM_SECONDS = 1800
# How often replicas may answer one request with an error. A lost replica does not count.
ATTEMPTS = 3
# A chunk costs the same whatever its size, so the interval between chunks grows with the number of open streams.
CHUNKS_PER_SECOND = 100
# Limits on that interval. A replica that crashes loses its unsent tokens, and a stop string is seen only once sent.
# The second limit also holds where an agent reads the reply as a stream.
MOST_CHUNK_SECONDS = 60.0
MOST_WITH_STOP_STRINGS = 0.5


@dataclass(frozen=True)
class Decoding:
    temperature: float
    top_p: float
    max_new_tokens: int
    stop: Sequence[str]
    max_response_tokens: int | None = None
    context: int | None = None
    listener: Callable[[], None] | None = None  # called as sampling begins, and whenever tokens have been added


class Generator:
    def __init__(self, router: Router, chat: Chat) -> None:
        self._router = router
        self._chat = chat
        self._streams = 0

    async def reply(
        self, tokens: SampleBuilder, images: Mapping[str, Image], decoding: Decoding, route: Route, seed: str
    ) -> Ending:
        """Adds the reply to `tokens`. `images` are by hash. Raises PeerError if replicas keep refusing it."""
        start = len(tokens.token_ids)
        errors = 0
        if decoding.listener:
            decoding.listener()
        while True:
            sampled = len(tokens.token_ids) - start
            request = GenerateRequest(
                token_ids=tokens.token_ids,
                images=[images[name] for name, _ in tokens.images],
                image_starts=[first for _, first in tokens.images],
                given_tokens=tokens.given_at_end,
                max_new_tokens=decoding.max_new_tokens - sampled,
                temperature=decoding.temperature,
                top_p=decoding.top_p,
                # A stream that went on with the same seed would repeat the random numbers of its first tokens.
                seed=xxhash.xxh3_64_intdigest(f"{seed}/{sampled}".encode()) >> 1,
                stop_token_ids=self._chat.stop_token_ids,
                min_version=route.min_version or 0,
            )
            try:
                if ending := await self._stream(request, tokens, start, decoding, route):
                    return ending
            except PeerError as error:
                log.debug("%s goes on from token %d: %s", seed, len(tokens.token_ids) - start, error)
                # A stream that gave tokens makes progress, whatever became of its replica.
                if error.cut_off and len(tokens.token_ids) - start == sampled:
                    route.losses.note(error.role, error.replica)
                errors += not error.lost
                if errors == ATTEMPTS:
                    raise

    async def _stream(
        self, request: GenerateRequest, tokens: SampleBuilder, start: int, decoding: Decoding, route: Route
    ) -> Ending | None:
        stop = decoding.stop
        async with self._router.lease(route) as link:
            most = MOST_WITH_STOP_STRINGS if stop or decoding.listener else MOST_CHUNK_SECONDS
            request.chunk_seconds = min(self._streams / CHUNKS_PER_SECOND, most)
            call = RolloutStub(link.channel).Generate(request, metadata=link.metadata, timeout=STREAM_SECONDS)
            ending: Ending | None = None
            self._streams += 1
            try:
                async for chunk in call:
                    cut = self._through_stop(tokens.token_ids, start, chunk.token_ids, stop) if stop else None
                    if chunk.given_columns:
                        tokens.describe_given(decode_columns(chunk.given_columns))
                    more = {name: column[:cut] for name, column in decode_columns(chunk.columns).items()}
                    tokens.add_sampled(chunk.token_ids[:cut], chunk.logprobs[:cut], chunk.version, **more)
                    if cut is not None or chunk.finish in (Chunk.STOP, Chunk.LENGTH):
                        ending = "length" if cut is None and chunk.finish == Chunk.LENGTH else "stop"
                        break
                    if decoding.listener:
                        decoding.listener()
            finally:
                self._streams -= 1
                call.cancel()
            return ending

    def _through_stop(self, before: list[int], start: int, new: Sequence[int], stop: Sequence[str]) -> int | None:
        """How many of the new tokens it takes to complete a stop string, if they do."""
        # A token is at least a byte, so a stop string reaches no further back than this.
        reach = max(len(text.encode()) for text in stop)
        recent = before[max(start, len(before) - reach) :]

        def stops(count: int) -> bool:
            text = self._chat.raw_text([*recent, *new[:count]])
            return any(each in text for each in stop)

        return next(filter(stops, range(1, len(new) + 1))) if stops(len(new)) else None
