"""Choosing how a model runs, by trying a cut-down copy of it against its own forward pass."""

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import transformers
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models import forward, miniature, plain
from kuberl.models.attention import Packed, PrefixGroup

# A gap is the largest difference in a logit, as a share of the logits' standard deviation. A real error gives 0.01
# or more. The tolerance lies between these two, by how much the random model magnifies rounding.
_TOLERANCES = (1e-4, 5e-3)
# Sequences that end before the miniature's window, between that and its rotary switch, and after both.
_GROUPS = (PrefixGroup(3, (2, 0, 10)), PrefixGroup(miniature.SWITCH + 3, (5,)))
_DRAWS = 3


@dataclass(frozen=True)
class Path:
    packs: bool
    caches: bool = True  # on the plain path, whether generation may use the model's own cache
    reason: str = ""
    refusal: str | None = None

    def __str__(self) -> str:
        slower = "" if self.caches else ". Its own cache has not passed the trial, so the embedded engine uses none"
        return f"{'packed' if self.packs else 'plain'} path, since {self.reason}{slower}"


# By a digest of the model's class and configuration. A launcher hands its own to the services that it forks.
PATHS: dict[str, Path] = {}


def path_of(built: PreTrainedModel) -> Path:
    """It depends only on the model's class and configuration."""
    settings = re.sub(r'"dtype": "\w+"', "", built.config.to_json_string(use_diff=False))
    key = xxhash.xxh3_128_hexdigest(f"{type(built)} {settings}".encode())
    if key not in PATHS:
        with torch.no_grad(), _quiet(), _without_kernels(built):
            PATHS[key] = _try(built)
    return PATHS[key]


def _try(built: PreTrainedModel) -> Path:
    try:
        config = miniature.cut_down(built.config)
        reference = miniature.random_model(type(built), config)
        # Calming a model shrinks its real errors too, so gross ones are looked for first.
        rough = _tolerance(reference)
        gross_failure = _packed_failure(reference, 10 * rough) if not rough < _TOLERANCES[1] else None
        tolerance = _calmed(reference, rough)
    except Exception as error:
        return Path(False, caches=False, reason=f"no cut-down copy of it could be run ({_brief(error)})")
    failure_of = functools.partial(_failure, tolerance)
    if not (packed_failure := gross_failure or _packed_failure(reference, tolerance)):
        return Path(True, reason="a packed trial agrees with its own forward pass")
    if failure := failure_of(functools.partial(_plain_gap, reference)):
        fix = "; set is_decoder in its config.json" if getattr(config, "is_decoder", None) is False else ""
        return Path(False, refusal=f"it is not causal: a whole sequence, held against its prefixes, {failure}{fix}")
    if failure := failure_of(functools.partial(_backward, reference)):
        return Path(False, refusal=f"with dropout off, its backward pass {failure}")
    return Path(False, not failure_of(functools.partial(_cache_gap, reference)), f"a packed trial {packed_failure}")


def _packed_failure(reference: PreTrainedModel, tolerance: float) -> str | None:
    packed = copy.deepcopy(reference)
    forward.pack(packed)
    return _failure(tolerance, functools.partial(_packed_gap, reference, packed))


def _calmed(model: PreTrainedModel, tolerance: float) -> float:
    """Returns its tolerance, after shrinking weights with which attention is so sharp that rounding grows by layer."""
    for _ in range(3):
        if tolerance < _TOLERANCES[1]:
            return tolerance
        for parameter in model.parameters():
            parameter.mul_(0.5)
        tolerance = _tolerance(model)
    return min(_TOLERANCES[1], tolerance)


def _tolerance(model: PreTrainedModel) -> float:
    """Twenty times what an error of about a millionth in each embedding does to the logits."""
    token_ids = _draw(model, 0)[:32]
    exact = _own(model, token_ids)

    def disturb(_: object, __: object, output: Tensor) -> Tensor:
        return output * (1 + 1e-6 * torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))

    with model.get_input_embeddings().register_forward_hook(disturb):
        return float((20 * _gap(_own(model, token_ids), exact)).clamp(min=_TOLERANCES[0]))


def _failure(tolerance: float, gap_of: Callable[[int], float]) -> str | None:
    """A real error shows in every draw of tokens. Rounding that tips a router's choice does not."""
    try:
        gaps = list(itertools.takewhile(lambda gap: not gap < tolerance, map(gap_of, range(_DRAWS))))
    except Exception as error:
        return f"fails ({_brief(error)})"
    return f"is off by {min(gaps):.2g} of the logits' deviation" if len(gaps) == _DRAWS else None


def _packed_gap(reference: PreTrainedModel, model: PreTrainedModel, seed: int) -> float:
    packed = Packed(_GROUPS, torch.device("cpu"))
    token_ids = _draw(model, seed)[: len(packed.positions)]
    found = forward.logits(model, forward.hidden_states(model, token_ids, packed.positions, packed))
    segments = iter(torch.arange(len(token_ids)).split([n for each in _GROUPS for n in (each.prompt, *each.replies)]))
    gaps = []
    for group in _GROUPS:
        prompt = next(segments)
        for reply in filter(len, itertools.islice(segments, len(group.replies))):
            places = torch.cat([prompt, reply])
            gaps.append(_gap(found[places], _own(reference, token_ids[places])))
    return float(torch.stack(gaps).max())


def _plain_gap(model: PreTrainedModel, seed: int) -> float:
    token_ids = _draw(model, seed)[: miniature.SWITCH + 8]
    sources = torch.tensor([0, 2, miniature.WINDOW + 1, miniature.SWITCH - 1, miniature.SWITCH, len(token_ids) - 1])
    expected = torch.stack([_own(model, token_ids[: source + 1])[-1] for source in sources])
    return float(_gap(plain.logits(model, token_ids, sources), expected))


def _backward(model: PreTrainedModel, seed: int) -> float:
    with torch.enable_grad():
        torch.autograd.backward(_own(model, _draw(model, seed)[:4]).sum())
    return 0.0


def _cache_gap(model: PreTrainedModel, seed: int) -> float:
    """Two sequences take turns, since some models keep part of their state in their own modules."""
    sequences = _draw(model, seed).view(2, -1)
    decodings = [plain.Decoding(model, caches=True) for _ in sequences]
    starts = (miniature.WINDOW - 2, miniature.SWITCH - 2)
    steps = range(5)
    found: list[list[Tensor]] = [[], []]
    for step, row in itertools.product(steps, range(2)):
        end = starts[row] + step
        found[row].append(decodings[row].extend(sequences[row, end - 1 if step else 0 : end].tolist()))
    if not decodings[0].has_cache:
        raise ValueError("it returns no cache")
    expected = [plain.logits(model, sequences[row], torch.tensor(steps) + starts[row] - 1) for row in range(2)]
    return float(_gap(torch.stack(found[0] + found[1]), torch.cat(expected)))


def _draw(model: PreTrainedModel, seed: int) -> Tensor:
    """The lowest and the highest ids are left out, since special tokens have them."""
    vocabulary = min(model.config.get_text_config().vocab_size, miniature.VOCABULARY)
    return torch.randint(vocabulary // 8, vocabulary * 7 // 8, (64,), generator=torch.Generator().manual_seed(seed))


def _own(model: PreTrainedModel, token_ids: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=token_ids[None], use_cache=False).logits[0]
    return logits


def _gap(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).abs().max() / expected.std()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


@contextlib.contextmanager
def _without_kernels(built: PreTrainedModel) -> Iterator[None]:
    """The trial runs on the CPU, where some versions of transformers call an installed GPU kernel all the same."""
    names = vars(sys.modules[type(built).__module__])
    functions = {name: each for name, each in names.items() if inspect.isfunction(each)}
    choosers = {name: each for name, each in functions.items() if each.__code__.co_filename.endswith("hub_kernels.py")}
    names.update({name: inspect.unwrap(each) for name, each in choosers.items()})
    try:
        yield
    finally:
        names.update(choosers)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What transformers has to say of the copy is not true of the model."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)
