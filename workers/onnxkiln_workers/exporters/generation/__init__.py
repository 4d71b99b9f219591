"""The loader that travels with every artifact that generates, its check and its snippet."""
