"""Compares a model with a torch trace layer by layer, and names the cause of a difference.

`checks` lists the values to compare, `judging` measures each, `causes` and `hints` explain the
first failure, and `running` drives them all. *Ours* is the JAX model's value, and *theirs* is
torch's.
"""
