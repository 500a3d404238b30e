"""The rules and expressions that users write, and the recipes that they are turned into."""
