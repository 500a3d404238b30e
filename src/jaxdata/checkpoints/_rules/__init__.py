"""What users write: rules, their expressions, and the recipes that those stand for."""
