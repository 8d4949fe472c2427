"""Prediction models: training by federated averaging, and evaluation."""
