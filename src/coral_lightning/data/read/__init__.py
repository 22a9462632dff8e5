"""Reading a user's folders and tables into rows of path and label."""
