"""Everything that is kept on disk: models, datasets, the engine cache and references."""
