"""One decoding step of a batch of sequences that share a cache: attention, linear recurrences and sampling."""
