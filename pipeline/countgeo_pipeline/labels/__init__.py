"""Reading label files, checking them, and placing their dots and counts on scenes."""
