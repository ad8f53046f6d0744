"""Clients of S3 and HDFS, as Arrow file systems."""

import os
from functools import cache, lru_cache
from typing import Any
from urllib.parse import parse_qsl

from sparseloom.errors import InputError, StorageError, missing_extra

S3_OPTIONS = ("endpoint_override", "scheme", "region")

# Without a cluster's own settings. The client's defaults wait minutes for a NameNode that is down, in every call.
_HDFS = {"dfs.client.failover.max.attempts": "2"}


def file_system(scheme: str, host: str, query: str) -> Any:
    settings = tuple((name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "HADOOP_")))
    return _connect(scheme, host, query, settings, os.getpid())


def forget() -> None:
    """Drop the clients after a failure, as their connections may be to a server that has since restarted."""
    _connect.cache_clear()


@lru_cache(maxsize=16)
def _connect(scheme: str, host: str, query: str, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    return _connect_hdfs(host, dict(settings)) if scheme == "hdfs" else _connect_s3(host, query, dict(settings))


@cache
def _first_hdfs_process() -> int:
    return os.getpid()


def _connect_hdfs(host: str, variables: dict[str, str]) -> Any:
    from pyarrow import fs

    try:
        from hdfs_native.fsspec import HdfsFileSystem
    except ImportError:
        raise missing_extra("hdfs://", "hdfs") from None
    if _first_hdfs_process() != os.getpid():  # Every call would wait for threads that only the parent has.
        raise StorageError(
            "The HDFS client doesn't work in a process that was forked after its use. Start this process with "
            'multiprocessing\'s "spawn" method.'
        )

    class Literal(HdfsFileSystem):  # type: ignore[misc]
        """Its base cuts a path short at a # or a ?, and takes a failure for a missing file or an empty folder."""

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

    options = {} if variables.keys() & {"HADOOP_CONF_DIR", "HADOOP_HOME"} else _HDFS
    return fs.PyFileSystem(fs.FSSpecHandler(Literal(host or None, skip_instance_cache=True, **options)))


def _connect_s3(bucket: str, query: str, variables: dict[str, str]) -> Any:
    from pyarrow import fs

    options = dict(parse_qsl(query))
    if unknown := options.keys() - S3_OPTIONS:
        raise InputError(f"An s3:// path takes the options {', '.join(S3_OPTIONS)}, not {unknown.pop()}.")
    if options.get("scheme", "https") not in ("http", "https"):
        raise InputError(f"An s3:// path's scheme must be http or https, not {options['scheme']}.")
    endpoint = (
        options.get("endpoint_override") or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    )
    region = options.get("region") or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        scheme=options.get("scheme"),
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),  # The last asks AWS.
        connect_timeout=10,
        request_timeout=60,
        allow_delayed_open=True,  # So a small file is one request.
    )
