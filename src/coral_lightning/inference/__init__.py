"""Using a trained model to predict and to evaluate."""
