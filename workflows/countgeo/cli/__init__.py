"""The commands. Each parses its options, calls the function of its name, and prints."""
