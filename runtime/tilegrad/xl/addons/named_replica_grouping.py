"""Groups of replicas by dotted name."""

from tilegrad.xl.addons.tree import Tree
from tilegrad.xl.replicas import ReplicaGrouping


class NamedReplicaGrouping(Tree[ReplicaGrouping]):
    """One for each tensor of a tree."""
