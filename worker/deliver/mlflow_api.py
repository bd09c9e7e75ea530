"""MLflow's REST API.

MLflow's own client is not used: it would put artifacts wherever the run says, on this host's disk
or with this host's cloud credentials, and a team chooses that place.
"""

from typing import Any
from urllib.parse import quote

import httpx

from prepare.errors import JobError, PassingError

_TIMEOUT_SECONDS = 20


class NotFound(JobError):
    """The experiment or the run is not there."""


class MlflowApi:
    def __init__(self, access: dict[str, str]) -> None:
        """Takes an MlflowAccess."""
        url = httpx.URL(access["uri"])
        if url.scheme not in ("http", "https"):
            raise JobError("MLFLOW_TRACKING_URI must be a server's http:// or https:// address")
        # It reaches messages and the job, so it is kept without its password.
        self.address = str(url.copy_with(userinfo=b"")).rstrip("/")
        user = (access["username"] or url.username, access["password"] or url.password)
        self._http = httpx.Client(
            base_url=f"{self.address}/api/2.0/",
            headers={"Authorization": f"Bearer {access['token']}"} if access["token"] else {},
            auth=user if user[0] and not access["token"] else None,
            timeout=_TIMEOUT_SECONDS,
        )

    def close(self) -> None:
        self._http.close()

    def get(self, method: str, **query: str) -> Any:
        return self._send("GET", f"mlflow/{method}", params=query).json()

    def post(self, method: str, **body: Any) -> Any:
        return self._send("POST", f"mlflow/{method}", json=body).json()

    def put_artifact(self, path: str, content: bytes) -> None:
        """For a server that stores artifacts itself, as it does by default."""
        self._send("PUT", f"mlflow-artifacts/artifacts/{quote(path)}", content=content)

    def _send(self, verb: str, path: str, **arguments: Any) -> httpx.Response:
        where = f"MLflow at {self.address}"
        try:
            answer = self._http.request(verb, path, **arguments)
        except httpx.HTTPError as error:
            raise PassingError(f"{where} cannot be reached: {type(error).__name__}") from None
        if answer.is_success:
            return answer
        is_json = answer.headers.get("Content-Type", "").startswith("application/json")
        refusal = answer.json() if is_json else {}
        code = refusal.get("error_code", "")
        if code == "RESOURCE_DOES_NOT_EXIST":
            raise NotFound(f"{where}: {refusal.get('message', code)}")
        if code in ("INVALID_PARAMETER_VALUE", "INVALID_STATE"):
            raise JobError(f"{where}: {refusal.get('message', code)}")
        # Also a token that has expired, since the operator may replace it.
        raise PassingError(f"{where} answered HTTP {answer.status_code} {code}".rstrip())
