"""What a worker does besides computing: files, checkpoints, modules and timelines."""
