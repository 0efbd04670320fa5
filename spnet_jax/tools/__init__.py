"""Things to do with a trained model, and the pictures that go with them."""
