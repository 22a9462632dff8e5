"""Finding subjects and copies, and splitting images into training, validation and test sets."""
