"""The manifest's sections that only a cluster reads."""

import posixpath
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kuberl.spec.section import FieldError, Section
from kuberl.spec.tasks import Text

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]

# Where a pod finds what the operator gives it.
POD_ROOT = "/kuberl"


class Mount(Section):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the job's namespace."""
    path: str = Field(pattern=r"^/[^:]+$", max_length=1024)
    """Where the pods see it: an absolute path."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if f"{posixpath.normpath(self.path)}/".startswith(f"{POD_ROOT}/"):
            raise FieldError(("path",), f"{POD_ROOT} is KubeRL's own; choose another path")
        return self


class Code(Section):
    CEL: ClassVar = {"!has(self.include) || size(self.include) == 0": "include is read by `kuberl submit` alone"}

    config_map: ObjectName | None = None
    """A ConfigMap whose keys are files. Relative paths start there. `kuberl submit` makes one."""
    include: list[Text] = Field(default_factory=list)
    """Files, folders or globs for `kuberl submit` to send, besides those that the manifest names and they import."""
    requirements: list[Annotated[str, Field(pattern=r"^[^-\s]")]] = Field(default_factory=list)
    """pip requirements, installed over the image's packages as each pod starts."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.config_map:
            self.refuse("include", "with configMap")
        return self


class Storage(Section):
    CEL: ClassVar = {
        "!has(self.claimName) || (self.size == '100Gi' && !has(self.className))": (
            "size and className have no effect with claimName"
        ),
        "!has(self.uri) || (!has(self.claimName) && self.size == '100Gi' && !has(self.className))": (
            "uri takes the place of a claim"
        ),
    }

    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim of yours. Unset: one is made, named `JOB-runs`, and it outlives the job."""
    size: str = Field("100Gi", pattern=r"^[0-9]+(\.[0-9]+)?[MGTP]i?$", max_length=16)
    """Of the claim that is made."""
    class_name: ObjectName | None = None
    """The StorageClass of the claim that is made. Unset: the cluster's default."""
    uri: Annotated[str, Field(pattern=r"^(s3|gs)://[^/\s$]+[^\s$]*$", max_length=1024)] | None = None
    """An object store in place of a claim: `s3://BUCKET/PREFIX`, with `AWS_` variables in `env`, or `gs://...`."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        for field in ("claim_name", "size", "class_name") if self.uri else ():
            self.refuse(field, "with uri")
        if self.claim_name:
            self.refuse("size", "with claimName")
            self.refuse("class_name", "with claimName")
        return self
