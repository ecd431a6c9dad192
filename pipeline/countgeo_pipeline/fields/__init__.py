"""Reading vector files and tables, and the fields that they hold."""
