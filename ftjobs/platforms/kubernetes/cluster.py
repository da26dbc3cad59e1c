"""One namespace of one API server, as plain JSON. The only module that imports the client."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import yaml

from ftjobs.model.config import Kubernetes
from ftjobs.model.errors import FtjobsError, RejectedError, UnreachableError, UsageError

try:
    import kubernetes
    import urllib3
    import websocket
except ImportError:
    raise UsageError("Kubernetes needs its Python client: pip install kubernetes") from None

Object = dict[str, Any]

_API_VERSIONS = {
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "ReplicaSet": "apps/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_AND_READ_SECS = (5, 30)
_ENFORCED_LEVEL = "pod-security.kubernetes.io/enforce"
_INVALID = (400, 413, 422)
_NO_ANSWER = (
    urllib3.exceptions.HTTPError,
    websocket.WebSocketException,
    OSError,
    json.JSONDecodeError,
)


class RefusedError(UnreachableError):
    """The API server said no, for a reason that can pass, such as a quota or a missing right."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def api_version(kind: str) -> str:
    return _API_VERSIONS.get(kind, "v1")


def api_group(kind: str) -> str:
    return api_version(kind).rpartition("/")[0]


def plural(kind: str) -> str:
    return "networkpolicies" if kind == "NetworkPolicy" else f"{kind.lower()}s"


def as_json(model: object) -> Object:
    return dict(kubernetes.client.ApiClient().sanitize_for_serialization(model))


def pinned(settings: Kubernetes) -> Kubernetes:
    """Names the context and the namespace, so that a later `use-context` cannot lose the run."""
    context: Object = {}
    if _has_kubeconfig():
        with _kubeconfig_errors():
            contexts, current = kubernetes.config.list_kube_config_contexts(_kubeconfig())
        wanted = settings.context or current["name"]
        context = next((each for each in contexts if each["name"] == wanted), {})
        if not context:
            known = ", ".join(each["name"] for each in contexts)
            raise UsageError(f"kubernetes.context: the kubeconfig has no {wanted}; it has {known}")
        default = context["context"].get("namespace")
    else:
        default = _OWN_NAMESPACE.read_text() if _OWN_NAMESPACE.exists() else None
    namespace = settings.namespace or default or "default"
    return settings.model_copy(update={"context": context.get("name"), "namespace": namespace})


class Cluster:
    """Connects at the first request. `as_pod` uses the pod's own account, not a kubeconfig."""

    def __init__(self, settings: Kubernetes, as_pod: bool = False) -> None:
        self.namespace = settings.namespace
        self._context = settings.context
        self._as_pod = as_pod

    def create(self, manifest: Object, dry_run: bool = False) -> Object:
        # Strict, or a misspelt field of a patch would be dropped in silence.
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        return self.request("POST", self._path(manifest["kind"]), manifest, query)

    def get(self, kind: str, name: str) -> Object | None:
        with tolerating(404):
            return self.request("GET", f"{self._path(kind)}/{name}")
        return None

    def security_level(self) -> str:
        """The level of Pod Security that the namespace is known to enforce."""
        labels: Object = {}
        with contextlib.suppress(FtjobsError):
            metadata = self.request("GET", f"/api/v1/namespaces/{self.namespace}")["metadata"]
            labels = metadata.get("labels", {})
        return str(labels.get(_ENFORCED_LEVEL, "privileged"))

    def listing(self, kind: str, **query: str) -> Object:
        return self.request("GET", self._path(kind), query=query)

    def items(self, kind: str, **query: str) -> list[Object]:
        return list(self.listing(kind, **query)["items"])

    def delete(self, kind: str, name: str, force: bool = False) -> None:
        """Does not wait. What the object owns goes too."""
        options = {"propagationPolicy": "Background"}
        with tolerating(404):
            body = {**options, "gracePeriodSeconds": 0} if force else options
            self.request("DELETE", f"{self._path(kind)}/{name}", body)

    def changes_since(self, kind: str, version: str, selector: str) -> Iterator[Object]:
        """Watch events from a past listing up to now, as far as the server remembers them."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "1"}
        query["labelSelector"] = selector
        with self._errors():
            response = self._send("GET", self._path(kind), None, query)
            with contextlib.closing(response):
                yield from (e for e in map(json.loads, response) if e["type"] != "ERROR")

    def pod_log(self, name: str) -> str:
        with self._errors():
            response = self._send("GET", f"{self._path('Pod')}/{name}/log", None, {})
            return str(response.data.decode(errors="replace"))

    def execute(self, pod: str, container: str, command: list[str]) -> Any:
        """The command's open streams, as the client's WSClient."""
        # Not through CoreV1Api, which takes over a second to import.
        query = [("container", container), *(("command", part) for part in command)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        configuration = self._configuration
        host = configuration.host.replace("http", "ws", 1)
        url = f"{host}{self._path('Pod')}/{pod}/exec?{urlencode(query)}"
        headers = {each["key"]: each["value"] for each in configuration.auth_settings().values()}
        with self._errors():
            return kubernetes.stream.ws_client.WSClient(configuration, url, headers, False)

    def request(
        self, method: str, path: str, body: Object | None = None, query: Mapping[str, str] = {}
    ) -> Object:
        with self._errors():
            return dict(json.loads(self._send(method, path, body, query).data))

    def _send(self, method: str, path: str, body: Object | None, query: Mapping[str, str]) -> Any:
        return self._client.request(
            method,
            path,
            body=body,
            query_params=list(query.items()),
            serialize=False,
            _request_timeout=_CONNECT_AND_READ_SECS,
        )

    def _path(self, kind: str) -> str:
        root = "apis" if api_group(kind) else "api"
        return f"/{root}/{api_version(kind)}/namespaces/{self.namespace}/{plural(kind)}"

    @cached_property
    def _configuration(self) -> Any:
        configuration = kubernetes.client.Configuration()
        configuration.retries = False  # callers know which requests are safe to repeat
        with _kubeconfig_errors():
            if self._as_pod or (not _has_kubeconfig() and _OWN_NAMESPACE.exists()):
                kubernetes.config.load_incluster_config(configuration)
            else:
                kubernetes.config.load_kube_config(_kubeconfig(), self._context, configuration)
        return configuration

    @cached_property
    def _client(self) -> Any:
        # The kinds are all built in, so discovery would only cost requests.
        api = kubernetes.client.ApiClient(self._configuration)
        return kubernetes.dynamic.DynamicClient(api, discoverer=lambda *_: None)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except kubernetes.client.ApiException as error:
            raise _refusal(error.status or 0, error.body, str(error.reason)) from None
        except websocket.WebSocketBadStatusException as error:
            raise _refusal(error.status_code, error.resp_body, "exec was refused") from None
        except _NO_ANSWER as error:
            host, cause = self._configuration.host, error.__cause__ or error
            raise UnreachableError(f"no API server answers at {host}: {cause}") from None


@contextlib.contextmanager
def tolerating(status: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status != status:
            raise


def _refusal(status: int, body: str | bytes | None, reason: str) -> FtjobsError:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        reason = json.loads(body or "")["message"]
    return RejectedError(reason) if status in _INVALID else RefusedError(status, reason)


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _has_kubeconfig() -> bool:
    return any(os.path.isfile(os.path.expanduser(p)) for p in _kubeconfig().split(os.pathsep))


@contextlib.contextmanager
def _kubeconfig_errors() -> Iterator[None]:
    try:
        yield
    except kubernetes.config.ConfigException as error:
        raise UsageError(f"cannot use the kubeconfig {_kubeconfig()}: {error}") from None
    except (yaml.YAMLError, OSError, TypeError, AttributeError):
        # Not the error's words: they can quote a credential.
        raise UsageError(f"{_kubeconfig()} cannot be read as a kubeconfig") from None
