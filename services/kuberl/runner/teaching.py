"""A teacher's log-probabilities of a sample's sampled tokens."""

import itertools
from collections.abc import Mapping

import numpy as np

from kuberl.images import Image
from kuberl.mesh.client import PeerError
from kuberl.runner.generation import ATTEMPTS
from kuberl.runner.router import Route, Router
from kuberl.runner.state import EpisodeError
from kuberl.samples import TEACHER_LOGPROBS, Sample
from kuberl.v1.teacher_pb2 import ScoreTokensRequest
from kuberl.v1.teacher_pb2_grpc import TeacherStub

# It allows for all that may be queued ahead.
_SECONDS = 3600


async def taught(router: Router, sample: Sample, images: Mapping[str, Image], route: Route) -> Sample:
    """The sample with that column. Only the call is made again if a replica is lost, so no token is lost with it."""
    column = np.zeros(len(sample.token_ids), np.float32)
    if sample.trained_tokens:
        placed = sample.placed_media()
        request = ScoreTokensRequest(
            token_ids=sample.token_ids.tolist(),
            scored=np.flatnonzero(sample.loss_mask).tolist(),
            images=[images[name] for name, _ in placed],
            image_starts=[start for _, start in placed],
        )
        column[sample.loss_mask] = await _scores(router, request, route)
    if not np.isfinite(column).all():
        raise EpisodeError("the teacher gave a log-probability that is not finite")
    return sample.with_columns(**{TEACHER_LOGPROBS: column})


async def _scores(router: Router, request: ScoreTokensRequest, route: Route) -> list[float]:
    errors = itertools.count(1)
    while True:
        try:
            async with router.lease(route) as link:
                found = await TeacherStub(link.channel).Score(request, metadata=link.metadata, timeout=_SECONDS)
            return list(found.logprobs)
        except PeerError as error:
            if error.cut_off:
                route.losses.note(error.role, error.replica)
            if not error.lost and next(errors) == ATTEMPTS:
                raise EpisodeError(f"the teacher failed: {error}") from None
