"""Translates the ops of eagerly's client into requests to TensorFlow's servers."""
