"""Opening and checking what a command is given: scenes, fields, labels, model, destinations."""
