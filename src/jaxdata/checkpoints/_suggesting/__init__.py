"""Finds the rules for a model: by shapes and names, or by running it against a trace.

- A *unit* is a part of the Flax model that takes one rule: a layer, or a lone parameter.
- A *family* is what one torch path can name: a module, a tensor, or a stack of them.
- A *form* is an expression of families, and an *option* is a form that fits a unit's shapes.
- Each option has a *cost*, which is lower the likelier it is. `by_names` and `by_trace` choose one
  option for each unit, and `folding` shortens the resulting table.
"""
