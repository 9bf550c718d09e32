"""Mirrors searches to TensorBoard, MLflow and Weights & Biases."""
