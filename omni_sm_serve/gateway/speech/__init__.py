"""Makes speech that the engine cannot make in one call: long texts, other formats, batches and sockets."""
