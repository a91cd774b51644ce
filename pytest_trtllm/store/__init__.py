"""What is on disk: models, datasets, the engine cache and references."""
