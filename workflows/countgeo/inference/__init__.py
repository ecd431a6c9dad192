"""A run of `infer`: checking the request, counting the missing tiles, and writing the output."""
