"""Calls JobService's methods, and turns their failures into this package's errors."""

import ipaddress
import math
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from temper.errors import Timeout, Unavailable, from_rpc
from temper.v1.job_pb2 import JobEvent, LogLine
from temper.v1.job_service_pb2 import StreamLogsRequest, WatchJobRequest

_Reply = TypeVar("_Reply", bound=Message)
_Numbered = TypeVar("_Numbered", JobEvent, LogLine)

_SERVICE = "/temper.v1.JobService/"
_CALL_SECONDS = 120.0
_RETRY_SECONDS = 0.25
_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Finds out a connection that was cut without a word, as when a laptop changes networks.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return address.startswith("unix:") or host.lower() == "localhost"


def _serialise(message: Message) -> bytes:
    return message.SerializeToString()


class Channel:
    def __init__(
        self, address: str, token: str, ca: Path | None, insecure: bool, patience: float
    ) -> None:
        self._address, self._patience = address, patience
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        local = _is_local(address)
        # gRPC would also obey https_proxy and http_proxy, which are set to reach the hub.
        proxied = not local and bool(os.environ.get("grpc_proxy"))  # noqa: SIM112
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(proxied))]
        if insecure or (local and ca is None):
            self._channel = grpc.insecure_channel(address, options)
        else:
            credentials = grpc.ssl_channel_credentials(ca.read_bytes() if ca else None)
            self._channel = grpc.secure_channel(address, credentials, options)

    def close(self) -> None:
        self._channel.close()

    def once(
        self, method: str, request: Message, reply: type[_Reply], seconds: float | None = None
    ) -> _Reply:
        stub = self._channel.unary_unary(_SERVICE + method, _serialise, reply.FromString)
        try:
            return stub(request, timeout=seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise from_rpc(error, self._address) from None

    def call(self, method: str, request: Message, reply: type[_Reply]) -> _Reply:
        """For a method that is safe to repeat: it is, for a while, if the controller is away."""
        last_try = time.monotonic() + self._patience
        while True:
            try:
                return self.once(method, request, reply, _CALL_SECONDS)
            except Unavailable:
                if time.monotonic() >= last_try:
                    raise
            time.sleep(_RETRY_SECONDS)

    def write(self, method: str, requests: Iterator[Message], reply: type[_Reply]) -> _Reply:
        failures: list[OSError] = []

        def noting_failure() -> Iterator[Message]:
            try:
                yield from requests
            except OSError as error:  # gRPC cancels the call, and would only log the cause.
                failures.append(error)
                raise

        stub = self._channel.stream_unary(_SERVICE + method, _serialise, reply.FromString)
        try:
            return stub(noting_failure(), metadata=self._metadata)
        except grpc.RpcError as error:
            raise failures[0] if failures else from_rpc(error, self._address) from None

    def read(
        self, method: str, request: Message, item: type[_Reply], seconds: float | None = None
    ) -> Generator[_Reply, None, None]:
        stub = self._channel.unary_stream(_SERVICE + method, _serialise, item.FromString)
        stream = stub(request, timeout=seconds, metadata=self._metadata)
        try:
            yield from stream
        except grpc.RpcError as error:
            raise from_rpc(error, self._address) from None
        finally:
            stream.cancel()

    def follow(
        self,
        method: str,
        request: WatchJobRequest | StreamLogsRequest,
        item: type[_Numbered],
        timeout: float | None,
    ) -> Generator[_Numbered, None, None]:
        """Reads a numbered stream, taking it up again where it broke."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                for entry in self.read(method, request, item, None if timeout is None else left):
                    request.after_sequence = entry.sequence
                    yield entry
                return
            except Unavailable:
                time.sleep(_RETRY_SECONDS)
            except Timeout:
                break
        raise Timeout(f"{request.id} has not stopped within {timeout:g} s")
