"""Healthy engines and planted faults, on models of images, audio, embeddings and scores."""
