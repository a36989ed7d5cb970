"""What an op is, and the pieces that definitions share. The ops themselves are in `library`."""
