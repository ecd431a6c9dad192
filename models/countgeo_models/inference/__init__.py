"""Running a trained network fast, on a CPU or a GPU."""
