"""A verl job's settings, each with where it came from, and a record of what became of it."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from kuberl.errors import InputError
from kuberl.spec import document
from kuberl.text import excerpt
from kuberl.verl import script

_STOCK_CONFIG = re.compile(r"(_generated_)?(ppo|dapo)(_megatron)?_trainer(\.yaml)?|_self_")
_TRAINERS = ("main_ppo", "main_dapo")
_REFERENCE = re.compile(r"\$\{(?:(oc\.select|oc\.env):)?([\w.]+)(?:,\s*([^${}]*))?\}")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Config:
    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        self.values: dict[str, Any] = {}
        self.refusals: list[str] = []
        self.caveats: list[str] = []
        self.differences: dict[str, str] = {}  # keys that change training and are not kept, with how it differs
        self.dropped: dict[str, str] = {}  # with the reason
        self._usual_manager = "naive"
        self._path = path
        self._places = dict[str, str]()
        self._read = set[str]()
        if path.suffix.lower() in (".yaml", ".yml"):
            self._read_yaml(path)
        else:
            self._read_script()
        for word in overrides:
            if not self._override(word, "the command line"):
                raise InputError(f"{word}: write KEY=VALUE, as in trainer.total_epochs=1")

    def get(self, key: str, default: Any) -> Any:
        """`default` is verl's. After a refusal it stands in, so that all refusals are found at once."""
        self._read.add(key)
        value = self.resolved(key)
        kind = type(default)
        if what := script.unknown_part(value):
            self.refuse(key, f"only running the script could tell {what}; give {key}=VALUE after the file's name")
        elif kind in (int, float) and isinstance(value, float | int) and not isinstance(value, bool) and value % 1 == 0:
            return kind(value)
        elif kind is list and isinstance(value, str):
            return [value]
        elif kind is str and isinstance(value, int | float):
            return str(value)
        elif value is not None and kind in _KINDS and type(value) is not kind:
            self.refuse(key, f"should be {_KINDS[kind]}")
        elif value is not None:
            return value
        return default

    def label(self, key: str, default: str) -> str:
        """A name, which changes nothing of the training."""
        if what := script.unknown_part(self.resolved(key)):
            self.drop(key, f"only running the script could tell {what}")
        return default if what else str(self.get(key, default))

    def size(self, key: str, default: int) -> int:
        if (value := self.get(key, default)) < 1:
            self.refuse(key, "should be at least 1")
        return int(value if value >= 1 else default)

    def size_if_known(self, key: str, default: int) -> int:
        """For a size that changes no result, so that one which is not known stops nothing."""
        if what := script.unknown_part(self.resolved(key)):
            self.drop(key, f"only running the script could tell {what}; {default} is taken")
        return default if what else self.size(key, default)

    def under(self, prefix: str) -> dict[str, Any]:
        """The keys below this one, as a mapping."""
        found: dict[str, Any] = {}
        for key in [key for key in self.values if key.startswith(f"{prefix}.")]:
            *parents, last = key.removeprefix(f"{prefix}.").split(".")
            holder = found
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = self.get(key, None)
        return found

    def spelling(self, *keys: str) -> str:
        """Of a setting that has moved between releases: the key that the job uses."""
        used = (key for key in keys for name in self.values if f"{name}.".startswith(f"{key}.") and self.values[name])
        return next(used, keys[0])

    def reward_manager(self) -> str:
        key = self.spelling("reward_model.reward_manager", "reward.reward_manager.name", "reward_manager.name")
        self.expect(key, ["naive", "prime", "batch", "dapo"], "write the reward as a function")
        return str(self.get(key, self._usual_manager))

    def expect(self, key: str, allowed: Sequence[Any], why: str) -> None:
        if (value := self.get(key, None)) is not None and value not in allowed:
            self.refuse(key, why)

    def refuse(self, key: str, why: str) -> None:
        value = self.values.get(key)
        shown = "" if value is None or script.unknown_part(value) else f"={excerpt(value)}"
        self.refusals.append(f"{self._places.get(key, self._path)}: {key}{shown}: {why}")

    def differ(self, key: str, how: str) -> None:
        self.differences[key] = how

    def drop(self, prefix: str, why: str) -> None:
        for key in self.values:
            if f"{key}.".startswith(f"{prefix}."):
                self.dropped.setdefault(key, why)

    def drop_unread(self, prefix: str, why: str) -> None:
        for key in self.unread():
            if f"{key}.".startswith(f"{prefix}."):
                self.dropped[key] = why

    def unread(self) -> list[str]:
        settled = self._read | self.dropped.keys() | self.differences.keys()
        return [key for key in self.values if key not in settled]

    def resolved(self, key: str, depth: int = 0) -> Any:
        """With OmegaConf's references followed."""

        def follow(match: re.Match[str]) -> Any:
            name = f"{key.rpartition('.')[0]}{match[2]}" if match[2].startswith(".") else match[2]
            if not match[1] and not any(f"{each}.".startswith(f"{name}.") for each in self.values):
                return f"{script.UNKNOWN}{name}, which is left at verl's default{script.UNKNOWN}"
            value = os.environ.get(name) if match[1] == "oc.env" else self.resolved(name, depth + 1)
            return _parsed(match[3] or "null") if value is None else value

        if not isinstance(value := self.values.get(key), str) or "${" not in value:
            return None if value == "???" else value
        if depth < 4 and (whole := _REFERENCE.fullmatch(value)):
            return follow(whole)
        text = _REFERENCE.sub(lambda match: str(follow(match) or match[0]), value, count=8) if depth < 4 else value
        return f"{script.UNKNOWN}{value}{script.UNKNOWN}" if "${" in text else text

    def _read_yaml(self, path: Path) -> None:
        content, lines = document.read(path)
        if not isinstance(content, dict) or not content.keys() & {"data", "actor_rollout_ref", "algorithm", "trainer"}:
            raise InputError(f"{path}: not a verl config: it has no data, actor_rollout_ref, algorithm or trainer")
        content.pop("hydra", None)
        for base in content.pop("defaults", None) or ():
            self._usual_manager = "dapo" if "dapo" in str(base) else self._usual_manager
            if not _STOCK_CONFIG.fullmatch(str(base)):
                self.refuse(
                    "defaults", f"{excerpt(base)} is not read; import the whole config, as `--cfg job` prints it"
                )
        for location, value in _leaves((), content):
            self._set(".".join(location), value, f"{path}:{lines.get(location, 1)}")

    def _read_script(self) -> None:
        variables = {**os.environ, "PWD": str(Path.cwd())}
        words = script.training_command(str(self._path), source := document.read_text(self._path), variables)
        self.caveats += script.caveats(str(self._path), source)
        text = " ".join(word for word, _ in words)
        place = f"{self._path}:{words[0][1]}"
        if not any(name in text for name in _TRAINERS):
            raise InputError(f"{place}: only {' and '.join(_TRAINERS)} are known; another trainer means other things")
        named = re.search(r"(?:--config-name|-cn)[= ](\S+)", text)
        self._usual_manager = "dapo" if "dapo" in (named[1] if named else text) and "main_dapo" in text else "naive"
        if named and not _STOCK_CONFIG.fullmatch(named[1]):
            folder = re.search(r"(?:--config-path|-cp)[= ](\S+)", text)
            file = Path(folder[1] if folder else "", f"{named[1].removesuffix('.yaml')}.yaml")
            if not (folder and file.is_file()):
                fix = "import where you launch verl, or import that YAML file with these overrides after its name"
                name = script.unknown_part(named[1]) or named[1]
                raise InputError(f"{place}: {name}: not one of verl's own configs, and not found; {fix}")
            self._read_yaml(file)
        start = next(index for index, (word, _) in enumerate(words) if any(name in word for name in _TRAINERS))
        for (before, _), (word, line) in zip(words[start:], words[start + 1 :], strict=False):
            is_flag = word.startswith("-") or (before.startswith("-") and "=" not in before + word)
            if not (is_flag or self._override(word, f"{self._path}:{line}")):
                what = script.unknown_part(word)
                why = f"only running the script could tell {what}" if what else f"{excerpt(word)} is no KEY=VALUE"
                self.refusals.append(f"{self._path}:{line}: {why}; write the overrides out")

    def _override(self, word: str, place: str) -> bool:
        if not (found := re.fullmatch(r"([+~]*)([\w.@/-]+)(?:=(.*))?", word, re.DOTALL)) or not (
            found[3] is not None or found[1] == "~"
        ):
            return False
        self.values = {key: value for key, value in self.values.items() if not key.startswith(f"{found[2]}.")}
        for location, value in _leaves((found[2],), None if found[1] == "~" else _parsed(found[3])):
            self._set(".".join(location), value, place)
        return True

    def _set(self, key: str, value: Any, place: str) -> None:
        self.values[key] = value
        self._places[key] = place


def _parsed(text: str) -> Any:
    """As Hydra reads a value."""
    if text.lower() in ("true", "false", "null", "none"):
        return {"true": True, "false": False}.get(text.lower())
    if script.UNKNOWN not in text and text[:1] in tuple("[{'\"+-.0123456789"):
        with contextlib.suppress(yaml.YAMLError, ValueError):
            # Hydra's {a:1} needs no space.
            return document.parse(re.sub(r"(?<=[{,])(\s*\w+):", r"\1: ", text) if text[0] == "{" else text)[0]
    return text


def _leaves(location: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves((*location, str(key)), child)
    else:
        yield location, value
