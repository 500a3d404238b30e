"""Makes the source's chunks, blocks and limits small, so that small inputs cross their borders.

This is the only place where tests know those constants' names.
"""

SIZES = {
    "batch_characters": "jaxdata.tokens._tokenize.batches.CHARACTERS",
    "box_bytes": "jaxdata._tensors.lazy.BOX_BYTES",
    "bucket_window": "jaxdata._loading.bucketing._WINDOW_ROWS",
    "cached_from": "jaxdata.tokens._corpora.corpus.CACHED_FROM",
    "document_chunk": "jaxdata.tokens._corpora.corpus.CHUNK",
    "free_bytes": "jaxdata._util.limits.FREE_BYTES",
    "free_repeats": "jaxdata._util.limits.FREE_REPEATS",
    "ids_scanned": "jaxdata.tokens._corpora.summary.SCANNED_UP_TO",
    "json_block": "jaxdata._text.records.formats.json_file._BLOCK",
    "line_block": "jaxdata._text.records.line_index._BLOCK",
    "line_stretch": "jaxdata._text.records.line_index._STRETCH",
    "lines_cached_from": "jaxdata._text.records.line_index._CACHED_FROM",
    "long_transfer": "jaxdata._util.progress.LONG_TRANSFER",
    "longest_record": "jaxdata._util.limits.LONGEST_RECORD",
    "most_growth": "jaxdata._util.limits.MOST_GROWTH",
    "parquet_memory": "jaxdata._sources.formats.parquet._MEMORY_BYTES",
    "pool_characters": "jaxdata.calibration._sampling.POOL_CHARACTERS",
    "read_ahead_bytes": "jaxdata._util.threads._READ_BYTES",
    "scan_chunk": "jaxdata.tokens._formats.shard.CHUNK",
    "small_remote_bytes": "jaxdata._files.columns.SMALL_BYTES",
    "table_window": "jaxdata._sources.tables._WINDOW_ROWS",
    "tar_cached_from": "jaxdata._sources.formats.webdataset._CACHED_FROM",
    "text_part": "jaxdata.tokens._tokenize.texts.PART",
    "trace_memory": "jaxdata.checkpoints._tracing.copies.MEMORY_BYTES",
    "weight_chunk": "jaxdata.weights._host.CHUNK",
    "weights_for_a_thread": "jaxdata.weights._host._VALUES_FOR_A_THREAD",
    "whole_answer_bytes": "jaxdata._files.remote.http._LARGEST_WHOLE_ANSWER",
}


def shrink(monkeypatch, **sizes):
    for name, size in sizes.items():
        monkeypatch.setattr(SIZES[name], size)
