"""The msgpack files of `flax.serialization`, and the names of arrays in any Flax checkpoint."""
