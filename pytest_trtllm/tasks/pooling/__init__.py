"""The `embedding` and `rerank` suites, which compare vectors and scores with the oracle's."""
