"""Speed, memory and accuracy, measured through the command line. See docs/benchmarks.md."""
