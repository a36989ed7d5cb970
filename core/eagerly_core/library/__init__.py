"""The ops, a folder to a family. `built_in` registers them all."""
