"""A PyTorch loop of your own over a store's tables, on generated clicks. Every run prints the same figures.

python examples/own_loop.py
"""

import torch

import sparseloom as sl


class Ranker(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        items = store.table("item", dim=8, optimizer=sl.optim.Adagrad(lr=0.1), init=sl.init.Normal(std=0.1))
        self.candidate = sl.nn.Embedding(items)
        self.history = sl.nn.SequenceEmbedding(items, max_length=5)
        self.norm = sl.nn.GlobalNorm(1)
        self.top = torch.nn.Sequential(torch.nn.Dropout(0.05), torch.nn.Linear(8 + 1, 1))

    def forward(self, item, history, offsets, price):
        rows, lengths = self.history(history, offsets)  # [batch, 5, 8] and [batch]
        taste = rows.sum(dim=1) / lengths.clamp(min=1)[:, None]
        return self.top(torch.cat([taste * self.candidate(item), self.norm(price)], dim=1))[:, 0]


def batch(size=256):
    """Users click on the kind of item that they have seen before, unless it is dear. Ids are any 64-bit numbers."""
    liked, offered, lengths = torch.randint(3, [size]), torch.randint(3, [size]), torch.randint(1, 9, [size])
    item, history = (
        (kinds << 60) + torch.randint(20, kinds.shape) for kinds in (offered, liked.repeat_interleave(lengths))
    )
    price = 1e6 + torch.randn(size, 1)
    clicks = torch.bernoulli(torch.sigmoid(4.0 * (liked == offered) - 2 - (price[:, 0] - 1e6)))
    return (item, history, lengths.cumsum(0) - lengths, price), clicks


def train(model, seeder):
    optimizers = [sl.nn.TableOptimizer(model), torch.optim.Adam(model.parameters(), lr=0.03)]
    for epoch in range(3):
        seeder.reseed("train", epoch)
        for _ in range(40):
            inputs, clicks = batch()
            for optimizer in optimizers:
                optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(*inputs), clicks).backward()
            for optimizer in optimizers:
                optimizer.step()


def report(model, store, seeder):
    seeder.reseed("test", shared=True)
    inputs, clicks = batch(5000)
    with torch.no_grad():
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model.eval()(*inputs), clicks)
    print(f"logloss {loss:.4f}  rows {len(store['item'])}  fingerprint {store.fingerprint()}", flush=True)


if __name__ == "__main__":
    sl.enable_determinism()
    seeder, store = sl.Seeder(0), sl.Store(seed=0)
    seeder.reseed("init")
    model = Ranker(store)
    train(model, seeder)
    report(model, store, seeder)
