"""How the nodes of a job act as one. docs/architecture.md has the protocol.

Each node keeps a `Card` up to date. One node, the chair, reads the cards and publishes numbered
`Order`s, which all follow. The store lets only one order have each number, so any node can take
the chair when its holder falls silent.
"""
