"""Weights as people publish them: quantized, reparametrized, or with a LoRA adapter."""
