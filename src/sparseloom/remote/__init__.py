"""The store over shards.

A `Shard` holds one share of every table, and a `Server` puts it on the network. On the other side, `ShardedBackend`
cuts each call by owner, a `Cluster` keeps track of who the owners are, and a `Link` talks to one of them.
"""
