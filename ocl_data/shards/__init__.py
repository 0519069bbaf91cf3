"""The shard format: codecs, index, manifest, writer, reader and columns."""
