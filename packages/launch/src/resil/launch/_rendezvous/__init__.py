"""How the nodes of a job agree. docs/design/architecture.md describes the protocol.

Each node keeps a `NodeReport` up to date. One node, the leader, reads the reports and publishes
numbered `Decision`s, which all nodes follow. The store lets only one decision have each number,
so any node can take the lead when the leader falls silent.
"""
