"""Takes weights, activations and gradients from a Flax model, and stores them."""
