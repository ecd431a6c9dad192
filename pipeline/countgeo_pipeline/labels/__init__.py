"""Labels: from the files that users have to dots and counts on their scenes."""
