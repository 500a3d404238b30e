"""Weights in the forms in which they are published: quantized, reparametrized, or with LoRA.

*Codes* are the stored low-bit values of a quantized weight. A *derived* or *plain* weight is the
ordinary float tensor that such a form stands for.
"""
