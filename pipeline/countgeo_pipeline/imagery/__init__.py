"""Finding, opening, reading and resampling scenes."""
