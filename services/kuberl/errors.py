"""Errors whose message is all that a user needs to see."""

# The exit status of a service that crashed, and may be restarted.
CRASHED = 3
# The exit status of a service that was told to stop. 0 means that the job is over.
STOPPED = 143


class JobError(Exception):
    """The job cannot go on, and starting the process again would not help."""

    exit_status = 1


class InputError(JobError):
    """The manifest, the data or the user's code is wrong. The message names the place."""

    exit_status = 2


class OutageError(JobError):
    """Something outside the job cannot be reached, and may be back for the next start."""

    exit_status = CRASHED


class SupersededError(JobError):
    """A newer start has taken this process's place, and this one must not touch the run again."""

    exit_status = CRASHED


def check_reachable(error: BaseException, name: str) -> None:
    """Raises if this error in loading `name` comes from the way to the hub, and not from the name."""
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None) or 0
        if (
            isinstance(cause, ConnectionError | TimeoutError)
            or "couldn't connect" in str(cause).lower()
            or status == 429
            or status >= 500
        ):
            raise OutageError(f"cannot reach the hub for {name}: {str(error).splitlines()[0]}") from None
        cause = cause.__cause__ or cause.__context__


def not_text(where: str) -> InputError:
    """Other encodings cannot be told apart, and a wrong guess would change the text unseen."""
    return InputError(
        f"{where}: not UTF-8 text; save the file as UTF-8, or set data.encoding, such as cp1252 for Excel"
    )
