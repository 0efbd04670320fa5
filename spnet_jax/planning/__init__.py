"""What a training step will cost, found by compiling it."""
