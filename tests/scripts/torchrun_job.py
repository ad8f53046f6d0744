"""Two ranks under DDP must train what one process trains on their batches together."""

import os
import subprocess
import sys

if "RANK" not in os.environ:
    from support.services import free_port

    place = ["--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *sys.argv]
    sys.exit(subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}).returncode)

import torch
import torch.distributed as dist

import sparseloom as sl

dist.init_process_group("gloo")
rank, store, reference = dist.get_rank(), sl.nn.connect_ranks(seed=5), sl.Store(seed=5)


def train(store, wrap, rows):
    torch.manual_seed(0)
    fields = sl.nn.EmbeddingFields([store.table(name, 4, sl.optim.Adagrad(0.1, 0.01)) for name in "ab"])
    model = wrap(torch.nn.Sequential(fields, torch.nn.Flatten(), torch.nn.Linear(8, 1)))
    optimizers = [sl.nn.TableOptimizer(model), torch.optim.SGD(model.parameters(), 0.1)]
    for _ in range(10):
        ids, targets = torch.randint(20, (16, 2)), torch.randn(16, 1)
        model.zero_grad()
        (model(ids[rows]) - targets[rows]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


train(store, torch.nn.parallel.DistributedDataParallel, slice(8 * rank, 8 * rank + 8))
train(reference, lambda model: model, slice(None))
for name in "ab":
    torch.testing.assert_close(store[name].pull(range(20)), reference[name].pull(range(20)))

# Gradients of 1 and 3 for one id have the mean 2; and a rank with nothing to push still completes the step.
layer = sl.nn.Embedding(store.table("t", 1, sl.optim.SGD(lr=0.5), sl.init.Constant(0)))
optimizer = sl.nn.TableOptimizer(layer)
(layer(torch.tensor([7])) * (1 + 2 * rank)).sum().backward()
optimizer.step()
if rank == 1:
    layer(torch.tensor([8])).sum().backward()
optimizer.step()
assert layer.table.pull([7, 8]).tolist() == [[-1], [-0.25]]

dist.destroy_process_group()
if rank == 0:  # Rank 1 has nothing left to do, but its shard must wait for this.
    store.save(sys.argv[1])
    reference = sl.Store()
    reference.restore(sys.argv[1])
    assert reference.fingerprint() == store.fingerprint()
print("rank agrees", flush=True)
