"""Translates the requests of TensorFlow's clients into eagerly's ops and plans, on a worker."""
