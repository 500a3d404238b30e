"""Megatron-LM's order of rows: `epochs` is one data set's, `blend` joins several."""
