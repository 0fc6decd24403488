"""What workers do. `reference` runs where the case's model is, and `runtime` where a converted one is loaded."""
