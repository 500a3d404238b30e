"""Files on disks, in buckets and on the hub: finding, reading, mapping, writing and caching."""
