"""Opening a run's place: a path, or a URI in S3 or Google Cloud Storage."""

import os
from pathlib import Path
from typing import Any, cast

from kuberl.errors import InputError, OutageError


def locate(place: str | Path, *, patient: bool = False) -> Path:
    """A path, or for a URI an object with the methods of one that reading needs.

    Later calls retry through an outage. With S3, this first call does so only if `patient`.
    """
    scheme, is_uri, _ = str(place).partition("://")
    if not is_uri:
        return Path(place)
    if scheme not in ("s3", "gs"):
        raise InputError(f"{place}: a run's URI must begin with s3:// or gs://")
    uri = str(place).rstrip("/")
    try:
        return cast(Path, _in_s3(uri, patient) if scheme == "s3" else _in_gcs(uri))
    except ImportError:
        raise InputError(f"{place}: install KubeRL with its `{'s3' if scheme == 's3' else 'gcs'}` extra") from None


def _in_s3(uri: str, patient: bool) -> Any:
    from botocore.exceptions import BotoCoreError, NoCredentialsError
    from upath import UPath

    # As variables, so that torch's checkpoints, which make a client of their own, follow them too.
    os.environ.update({"AWS_RETRY_MODE": "standard", "AWS_MAX_ATTEMPTS": "30", **os.environ})
    path = UPath(uri, use_listings_cache=False)
    try:
        (path if patient else UPath(uri, config_kwargs={"retries": {"max_attempts": 2}})).fs.ls(path.path)
    except FileNotFoundError as error:
        if "bucket" in str(error).lower():
            raise InputError(f"{uri}: no such bucket") from None
    except (PermissionError, NoCredentialsError) as error:
        raise InputError(f"{uri}: {error}; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
    except (OSError, BotoCoreError) as error:
        raise OutageError(f"{uri}: cannot reach the store: {error}") from None
    return path


def _in_gcs(uri: str) -> Any:
    # Else gcsfs asks what kind of bucket it is, which takes a right beyond those to its objects.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import aiohttp
    from gcsfs.retry import HttpError
    from upath import UPath

    path = UPath(uri, use_listings_cache=False)
    bucket, _, prefix = path.path.partition("/")
    try:
        # `ls` gives the same error for a missing bucket and for a new run.
        path.fs.call("GET", "b/{}/o", bucket, prefix=f"{prefix}/", maxResults=1)
    except FileNotFoundError:
        raise InputError(f"{uri}: no such bucket") from None
    except (OSError, HttpError, aiohttp.ClientError) as error:
        advice = "check GOOGLE_APPLICATION_CREDENTIALS, or the service account of the pods"
        if str(error).startswith("Forbidden"):
            raise InputError(f"{uri}: {error}; {advice}") from None
        # gcsfs goes on without credentials if a new node's metadata server is not up yet.
        if getattr(error, "code", None) == 401:
            raise OutageError(f"{uri}: {error}; {advice}") from None
        raise OutageError(f"{uri}: cannot reach the store: {error}") from None
    return path
