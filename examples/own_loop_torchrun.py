"""The loop of own_loop.py on several ranks. Each holds a shard of the tables and draws batches of its own.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/own_loop_torchrun.py
"""

import torch
import torch.distributed as dist
from own_loop import Ranker, report, train

import sparseloom as sl

sl.enable_determinism()
dist.init_process_group("gloo")
seeder = sl.Seeder(0, worker=dist.get_rank())
store = sl.nn.connect_ranks(seed=0)
seeder.reseed("init", shared=True)
model = Ranker(store)
train(torch.nn.parallel.DistributedDataParallel(model), seeder)
report(model, store, seeder)  # The same on every rank: rows, dense weights and GlobalNorm's statistics are shared.
dist.destroy_process_group()
