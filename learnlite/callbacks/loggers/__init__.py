"""Callbacks that send a fit's record to TensorBoard, MLflow or Weights & Biases."""
