"""The job with each process on a host of its own. One link is cut briefly, and then for longer than the timeout.

It runs inside a network namespace that holds nothing else, and the hosts are namespaces that it makes there.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path

from support.jobs import JOB, after_a_checkpoint
from support.services import wait_until

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.engines import local

data, out = map(Path, sys.argv[1:])
assert [
    name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6", "gre", "ers", "ip_"))
] == ["lo"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # Where `ip netns` keeps names; private to us.
for command in ("link add hub type bridge", "addr add 10.77.0.1/24 dev hub", "link set hub up"):
    ip(command)
for number, host in enumerate(["shard0", "shard1", "worker0", "worker1"], 2):
    ip(f"netns add {host}")
    ip(f"link add {host} master hub up type veth peer name eth0 netns {host}")
    ip(f"-n {host} addr add 10.77.0.{number}/24 dev eth0")
    for device in ("eth0", "lo"):
        ip(f"-n {host} link set {device} up")


class OnItsHost(subprocess.Popen):
    def __init__(self, command, *arguments, **options):
        prefix = ["ip", "netns", "exec", "".join(command[-2:])] if "sparseloom.engines.process" in command else []
        super().__init__([*prefix, *command], *arguments, **options)


subprocess.Popen, local.LocalEngine.host, local.LocalEngine.tls = OnItsHost, "10.77.0.1", True


def cut():
    for seconds in (1, 13):
        before = CheckpointDirectory(out).head().latest
        wait_until(lambda before=before: CheckpointDirectory(out).head().latest != before)
        ip("link set shard1 nomaster")
        time.sleep(seconds)
        ip("link set shard1 master hub")


with after_a_checkpoint(out, cut):
    sl.train(data, out=out, workers=2, shards=2, checkpoint_steps=5, timeout=10, **JOB)
