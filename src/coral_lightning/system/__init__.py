"""Tools that know nothing of models: writing files safely, using all cores, and showing progress."""
