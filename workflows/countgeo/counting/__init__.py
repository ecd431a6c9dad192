"""Running a model on imagery in this process, and scoring it against labels."""
