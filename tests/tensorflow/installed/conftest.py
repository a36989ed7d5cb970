import os

# TensorFlow turns oneDNN on by itself only on some processors, and several of its fused ops have no other kernel.
# It reads this when it is imported, here and in the processes that the tests start.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
