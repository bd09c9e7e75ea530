"""What the client raises."""

import grpc

from temper.v1.error_details_pb2 import BadRequest, RpcStatus
from temper.v1.job_pb2 import Job, JobState


class TemperError(Exception):
    """`field` is the path of the field at fault, such as "data.train", or None."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field or None


class InvalidArgument(TemperError, ValueError):
    """The job, its data or its model is at fault, and another try would fail alike."""


class Unauthenticated(TemperError):
    """The token is missing, unknown or revoked."""


class PermissionDenied(TemperError):
    """The token's role or team does not allow this."""


class NotFound(TemperError):
    """There is no such thing, or it is another team's."""


class AlreadyExists(TemperError):
    """The name or the folder is taken."""


class FailedPrecondition(TemperError):
    """The job's or the cluster's state does not allow this now."""


class ResourceExhausted(TemperError):
    """A limit on requests, active jobs or sizes was reached."""


class Unavailable(TemperError, ConnectionError):
    """The controller could not be reached."""


class Timeout(TemperError, TimeoutError):
    """The time ran out. A job that was waited for carries on."""


class JobFailed(TemperError):
    """`job` has stopped without succeeding: it has failed, or was cancelled or paused."""

    def __init__(self, job: Job) -> None:
        state = JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
        super().__init__(f"{job.id} is {state}: {job.status}", job.failure.field)
        self.job = job

    def __reduce__(self) -> tuple[type["JobFailed"], tuple[Job]]:
        return JobFailed, (self.job,)


_BY_CODE: dict[grpc.StatusCode, type[TemperError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPrecondition,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    # A controller that shuts down cancels the streams that it still has.
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Timeout,
}


def _field_of(error: grpc.RpcError) -> str | None:
    for key, value in error.trailing_metadata() or ():  # type: ignore[misc]
        if key != "grpc-status-details-bin":  # type: ignore[has-type]
            continue
        for detail in RpcStatus.FromString(value).details:  # type: ignore[has-type]
            if detail.type_url.endswith("/google.rpc.BadRequest"):
                return BadRequest.FromString(detail.value).field_violations[0].field
    return None


def from_rpc(error: grpc.RpcError, address: str) -> TemperError:
    kind, message = _BY_CODE.get(error.code(), TemperError), error.details() or error.code().name
    if kind is Unavailable:
        message = f"the controller at {address} is not available: {message}"
    return kind(message, _field_of(error))
