"""What a run directory and a checkpoint hold: the only code that reads or writes them."""
