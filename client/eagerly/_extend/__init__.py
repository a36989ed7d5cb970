"""What users add: their own ops, the modules that hold them, and custom devices."""
