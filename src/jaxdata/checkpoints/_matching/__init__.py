"""Pairs the parameters of a model with the tensors of a checkpoint.

- A *target* is the model, seen as *leaves* (its arrays) that belong to layers of known types. A
  *place* is a path in it, as a tuple of names.
- An *offer* is the checkpoint's tensors, under every name by which a rule may ask for them.
- A *choice* is one layout that might apply to a parameter.
- A *link* is the outcome for one parameter: its recipe, or the reason why it has none.
- A *match* holds the links of all parameters, and a *mismatch* lists what is wrong with them.
"""
