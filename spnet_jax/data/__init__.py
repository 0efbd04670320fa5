"""From files to decoded examples to augmented batches."""
