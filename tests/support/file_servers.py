"""Real S3 and HDFS servers on loopback, which a test can kill and start again with their data."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pyarrow.fs
import pytest

from sparseloom.fs import files
from support.services import QUICK_JAVA, free_port, need, wait_until


class FileServer:
    def __init__(self, folder, root, commands):
        self.folder, self.root, self._commands, self._processes = folder, root, commands, []

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._processes = [
                subprocess.Popen(each, stdout=log, stderr=log, cwd=self.folder) for each in self._commands
            ]
        wait_until(self._works)

    def _works(self):
        assert all(each.poll() is None for each in self._processes), (self.folder / "log").read_text()[-3000:]
        with suppress(OSError):
            self.prepare()
            with files.replace(probe := files.locate(self.root) / "probe") as file:
                file.write(b"ready" * 1000)
            return probe.read_bytes()
        return False

    def prepare(self):
        pass

    def kill(self):
        for process in self._processes:
            process.kill()
            process.wait()


class S3(FileServer):
    def __init__(self, folder, monkeypatch):
        need("weed")
        kinds = ("s3", "master", "volume", "filer")
        ports = {f"{kind}.port{grpc}": free_port() for kind in kinds for grpc in ("", ".grpc")}
        self._endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        keys = {"accessKey": "tests", "secretKey": "tests"}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        variables = {"ENDPOINT_URL": self._endpoint, "REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
        for name, value in {**variables, "ACCESS_KEY_ID": "tests", "SECRET_ACCESS_KEY": "tests"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        options = {"dir": folder, "s3.config": "s3.json", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", **ports}
        options |= {
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(folder, "s3://bucket", [command])

    def prepare(self):
        system = pyarrow.fs.S3FileSystem(
            endpoint_override=self._endpoint, region="us-east-1", allow_bucket_creation=True
        )
        system.create_dir("bucket")


class Hdfs(FileServer):
    def __init__(self, folder, monkeypatch):
        need("java")
        if not (jars := os.environ.get("SPARSELOOM_HADOOP")):
            pytest.skip("SPARSELOOM_HADOOP doesn't name a folder of Hadoop's jars")
        root = f"hdfs://127.0.0.1:{free_port()}"
        addresses = ("namenode.http-address", "datanode.address", "datanode.http.address", "datanode.ipc.address")
        settings = {f"dfs.{name}": f"127.0.0.1:{free_port()}" for name in addresses}
        settings |= {"dfs.replication": 1, "dfs.datanode.hostname": "localhost", "dfs.namenode.safemode.extension": 0}
        settings |= {"dfs.heartbeat.interval": 1, "fs.defaultFS": root, "hadoop.tmp.dir": folder / "data"}
        properties = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
        for name in ("core-site.xml", "hdfs-site.xml"):
            (folder / name).write_text(f"<configuration>{properties}</configuration>")
        for name in ("hdfs", "datanode", "static"):
            (folder / "webapps" / name / "WEB-INF").mkdir(parents=True)
            (folder / "webapps" / name / "WEB-INF/web.xml").write_text("<web-app/>")
        debian = ("jersey1-core", "jersey1-server", "jersey1-servlet", "jsr311-api", "asm")
        path = [folder, *(f"/usr/share/java/{name}.jar" for name in debian), Path(jars).resolve() / "*"]
        opened = [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.lang", "java.nio", "sun.nio.ch")]
        java = ["java", "-Xmx512m", *QUICK_JAVA.split(), *opened, "-cp", os.pathsep.join(map(str, path))]
        nodes = [
            [*java, f"org.apache.hadoop.hdfs.server.{name}"] for name in ("namenode.NameNode", "datanode.DataNode")
        ]
        subprocess.run([*nodes[0], "-format"], check=True, capture_output=True)
        super().__init__(folder, root, nodes)
