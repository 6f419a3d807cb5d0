"""Finding the cluster and the namespace, as kubectl does."""

from __future__ import annotations

import os
from pathlib import Path

from kubernetes import config
from kubernetes.client import ApiClient, Configuration

GROUP = ("sandpool.dev", "v1alpha1")
DEADLINE_SECONDS = 10
POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def connect(client: ApiClient | None) -> ApiClient:
    """Prefers the given client, then the configuration that the program has loaded, then the kubeconfig or the pod's."""
    if client is not None:
        return client
    configuration = Configuration.get_default_copy()
    if configuration.host == Configuration().host:
        if kubeconfig := _kubeconfig():
            config.load_kube_config(kubeconfig, client_configuration=configuration)
        elif "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            raise config.ConfigException("there is no kubeconfig, and this is no pod; set KUBECONFIG")
    return ApiClient(configuration)


def locate(client: ApiClient | None, namespace: str | None) -> tuple[ApiClient, str]:
    return connect(client), _own_namespace() if namespace is None else namespace


def _own_namespace() -> str:
    if kubeconfig := _kubeconfig():
        _, current = config.list_kube_config_contexts(kubeconfig)
        return str(current["context"].get("namespace") or "default")
    return POD_NAMESPACE.read_text().strip() if POD_NAMESPACE.exists() else "default"


def _kubeconfig() -> str | None:
    """The variable is read now and not on import, since Inspect and others set it from a .env file."""
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    return paths if any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep)) else None
