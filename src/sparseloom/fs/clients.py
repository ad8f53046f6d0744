"""Clients of S3 and HDFS, as Arrow file systems."""

import os
from functools import cache, lru_cache
from typing import Any
from urllib.parse import parse_qsl

from sparseloom.errors import InputError, StorageError, missing_extra

S3_OPTIONS = ("endpoint_override", "scheme", "region")
"""What an s3:// path's query may set."""

# For use without a cluster's own settings. The client's defaults wait minutes, in every call, for a NameNode that is
# down.
_HDFS_DEFAULTS = {"dfs.client.failover.max.attempts": "2"}


def file_system(scheme: str, host: str, query: str) -> Any:
    """Return the `pyarrow.fs.FileSystem` for a bucket or a NameNode, made on first use."""
    variables = tuple((name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "HADOOP_")))
    return _connect(scheme, host, query, variables, os.getpid())


def forget() -> None:
    """Drop the clients after a failure, as their connections may be to a server that has since restarted."""
    _connect.cache_clear()


@lru_cache(maxsize=16)
def _connect(scheme: str, host: str, query: str, variables: tuple[tuple[str, str], ...], pid: int) -> Any:
    """Make a client. The variables and the process are in the cache's key, so new credentials or a fork get another."""
    if scheme == "hdfs":
        return _connect_hdfs(host, dict(variables))
    return _connect_s3(host, query, dict(variables))


@cache
def _first_hdfs_pid() -> int:
    """Return the process that first called this. A forked child inherits the answer."""
    return os.getpid()


def _connect_hdfs(host: str, variables: dict[str, str]) -> Any:
    from pyarrow import fs

    client_class = _hdfs_client_class()
    if _first_hdfs_pid() != os.getpid():  # Every call would wait for threads that only the parent has.
        raise StorageError(
            "The HDFS client doesn't work in a process that was forked after its use. Start this process with "
            'multiprocessing\'s "spawn" method.'
        )
    has_cluster_settings = "HADOOP_CONF_DIR" in variables or "HADOOP_HOME" in variables
    options = {} if has_cluster_settings else _HDFS_DEFAULTS
    client = client_class(host or None, skip_instance_cache=True, **options)
    return fs.PyFileSystem(fs.FSSpecHandler(client))


def _hdfs_client_class() -> Any:
    """Return hdfs-native's fsspec client, made strict. It is an extra, so the class can't be at the module's top."""
    try:
        from hdfs_native.fsspec import HdfsFileSystem
    except ImportError:
        raise missing_extra("hdfs://", "hdfs") from None

    class StrictHdfsFileSystem(HdfsFileSystem):  # type: ignore[misc]
        """A client that takes paths literally, and lets failures through.

        Its base cuts a path short at a # or a ?, and takes a failure for a missing file or an empty folder.
        """

        _strip_protocol = staticmethod(str)

        def info(self, path: str, **_: Any) -> dict[str, Any]:
            status = super().info(path)
            return {**status, "mtime": status["modification_time"] / 1000}  # Arrow's name for it.

        def find(self, path: str, **_: Any) -> dict[str, Any]:
            """List one folder, which is all that Arrow is asked for."""
            return {status["name"]: status for status in self.ls(path)}

        def isfile(self, path: str) -> bool:
            return bool(self.exists(path) and self.info(path)["type"] == "file")

        def isdir(self, path: str) -> bool:
            return bool(self.exists(path) and self.info(path)["type"] == "directory")

    return StrictHdfsFileSystem


def _connect_s3(bucket: str, query: str, variables: dict[str, str]) -> Any:
    from pyarrow import fs

    options = _s3_options(query)
    endpoint = (
        options.get("endpoint_override") or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    )
    region = options.get("region") or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    if not region:
        # Resolving asks AWS, which knows nothing of a bucket on another endpoint.
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        scheme=options.get("scheme"),
        region=region,
        connect_timeout=10,
        request_timeout=60,
        allow_delayed_open=True,  # So a small file is one request.
    )


def _s3_options(query: str) -> dict[str, str]:
    options = dict(parse_qsl(query))
    unknown = options.keys() - S3_OPTIONS
    if unknown:
        raise InputError(f"An s3:// path takes the options {', '.join(S3_OPTIONS)}, not {unknown.pop()}.")
    if options.get("scheme", "https") not in ("http", "https"):
        raise InputError(f"An s3:// path's scheme must be http or https, not {options['scheme']}.")
    return options
