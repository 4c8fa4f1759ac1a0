"""ONNX Runtime as the engine behind probes, embeddings, reward models and log-probabilities."""
