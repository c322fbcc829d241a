"""What all sections of the manifest have in common."""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        alias_generator=to_camel,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    # Fields of which exactly one must be set.
    ONE_OF: ClassVar[tuple[str, ...]] = ()
    # The section's other rules as the API server checks them, each with its message. Defaults are filled in by then.
    CEL: ClassVar[dict[str, str]] = {}

    @classmethod
    def key(cls, field: str) -> str:
        """A field's name in the manifest."""
        return str(cls.model_fields[field].alias)

    @model_validator(mode="after")
    def _one_of(self) -> Self:
        given = [self.key(field) for field in self.ONE_OF if getattr(self, field) is not None]
        if self.ONE_OF and len(given) != 1:
            found = f"found {' and '.join(given)}" if given else "found none"
            raise ValueError(f"set exactly one of {', '.join(map(self.key, self.ONE_OF))}; {found}")
        return self

    def refuse(self, field: str, reason: str, path: tuple[str | int, ...] = ()) -> None:
        """Refuses a setting that can have no effect. Its default passes, so that a filled-in manifest loads again."""
        if getattr(self, field) != type(self).model_fields[field].get_default(call_default_factory=True):
            raise FieldError((*path, self.key(field)), f"has no effect {reason}; remove it")


class FieldError(ValueError):
    """A rule across fields that blames one of them. `path` starts at the section that holds the rule."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.path = path
